"""Compiles every kernel at the shapes of real models, with no device.

Its arguments are CHIP, like Ascend910B3 or sm_90, and the operators to compile, all by default.
`--all` takes every model in every type, with and without padding and documents. Start it through
`tools.py`, which keeps the unfinished kernels out of the user's Triton cache.
"""

import functools
import json
import os
import re
import subprocess
import sys
import tempfile
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import triton
from triton.backends import backends
from triton.backends.compiler import GPUTarget

from tests.torch_bridge.kernels.shapes import calls

GPU_SHARED_BYTES = 99 * 1024  # The least that a block may have on a GPU since Ampere.
PASSES = "auto-multi-buffer auto-bind-sub-block hfusion-compile hivm-compile triton-kernel-compile"


def compile_in_place_of_launching(target):
    """Returns the list to which each launch then adds its compiled kernel."""
    driver = types.SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)
    compiled, run = [], triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **options):
        compiled.append((kernel.__name__, run(kernel, *args, warmup=True, **options)))

    triton.JITFunction.run = compile_only
    return compiled


def stop_before_ascends_compiler():
    """Triton would run it, and give up at its last stage, `hivmc`, which only CANN has."""
    backend = backends["ascend"].compiler
    add_stages = backend.add_stages
    read_metadata = add_stages.__globals__["_parse_linalg_metadata"]

    def without_the_last(self, stages, options):
        add_stages(self, stages, options)
        stages["npubin"] = lambda text, metadata: read_metadata(text, metadata)[0].encode()

    backend.add_stages = without_the_last


def problem_on_ascend(chip, kernel):
    import ascendnpuir

    text = kernel.asm["npubin"].decode()
    if "ExtractedLoadOrStore" in text or "DiscreteMemAccess" in text:
        return "a load or store goes element by element"
    compiler = Path(ascendnpuir.__file__).parent / "bin" / "bishengir-compile"
    flags = [f"--target={chip}", *(f"--enable-{name}=true" for name in PASSES.split())]
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "kernel.mlir").write_text(text)
        command = [compiler, "kernel.mlir", *flags, "-o", "kernel"]
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
    log = done.stdout + done.stderr
    # After an overflow it tries again with fewer optimisations, and may then get through.
    if overflow := re.search(r".*overflow.*", log, re.IGNORECASE):
        return overflow[0]
    return None if done.returncode == 0 or "External hivmc run fails" in log else log[:1000]


def problem_on_a_gpu(kernel):
    assert kernel.asm["cubin"]
    shared = kernel.metadata.shared
    return f"{shared} bytes of shared memory" if shared > GPU_SHARED_BYTES else None


def main(chip, *words):
    """Prints JSON: for each kernel that was compiled, what is wrong with it, or null."""
    if chip.startswith("sm_"):
        target, problem = GPUTarget("cuda", int(chip[3:]), 32), problem_on_a_gpu
    else:
        target, problem = GPUTarget("npu", chip, 0), functools.partial(problem_on_ascend, chip)
        stop_before_ascends_compiler()
    compiled, names, jobs = compile_in_place_of_launching(target), set(words) - {"--all"}, {}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for name, label, call in calls("--all" in words):
            if not names or name in names:
                call()
            while compiled:
                function, kernel = compiled.pop()
                if kernel not in jobs:
                    jobs[kernel] = f"{name} {function} {label}", pool.submit(problem, kernel)
    print(json.dumps({label: job.result() for label, job in jobs.values()}, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
