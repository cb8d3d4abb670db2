"""Compiles every kernel at the shapes of real models, with no device.

    python -m tests.torch_bridge.kernels.compiling CHIP [--all] [OPERATOR ...]

CHIP is like Ascend910B3 or sm_90, and its Triton must be on the path. `--all` takes every model in
every type, with and without padding and documents.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend

from tests.torch_bridge.kernels.shapes import calls

TYPES = {
    **{torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.float16: "*fp16"},
    **{torch.int8: "*i8", torch.int32: "*i32", torch.int64: "*i64"},
    **{int: "i32", float: "fp32"},
}
GPU_SHARED_BYTES = 99 * 1024  # The least that a block may have on a GPU since Ampere.


def launches(call):
    """Each launch of a call: its kernel, the types of its arguments, and its constants."""
    found = []

    def record(kernel, *args, grid, warmup, **constants):
        given = dict(zip(kernel.arg_names, args, strict=False))
        constants |= {name: None for name, x in given.items() if x is None}
        kinds = {name: getattr(x, "dtype", type(x)) for name, x in given.items() if x is not None}
        found.append((kernel, {name: TYPES[kind] for name, kind in kinds.items()}, constants))

    triton.JITFunction.run = record
    call()
    return found


def for_ascend(kernel, types, constants, chip):
    """Lowers it, and returns a job that runs the compiler up to `hivmc`, which only CANN has."""
    import ascendnpuir
    from triton._C.libtriton import ir

    backend = make_backend(GPUTarget("npu", chip, 0))
    options, context, stages = backend.parse_options({}), ir.context(), {}
    ir.load_dialects(context)
    backend.add_stages(stages, options)
    # As in a launch, an absent tensor is a constant that also has a type.
    names = (name for name in kernel.arg_names if name in types or constants[name] is None)
    source = ASTSource(kernel, {name: types.get(name, "*i8") for name in names}, constants)
    module = source.make_ir(options, backend.get_codegen_implementation(), {}, context)
    metadata = dict(vars(options))
    text = stages["ttadapter"](stages["ttir"](module, metadata), metadata)
    compiler = Path(ascendnpuir.__file__).parent / "bin" / "bishengir-compile"
    passes = (
        "auto-multi-buffer auto-bind-sub-block hfusion-compile hivm-compile triton-kernel-compile"
    )

    def job():
        if "ExtractedLoadOrStore" in text or "DiscreteMemAccess" in text:
            return "a load or store goes element by element"
        flags = [f"--target={chip}", *(f"--enable-{name}=true" for name in passes.split())]
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "kernel.mlir").write_text(text)
            command = [compiler, "kernel.mlir", *flags, "-o", "kernel"]
            done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
        log = done.stdout + done.stderr
        # After an overflow it tries again without multi-buffering, and may then get through.
        if overflow := re.search(r".*overflow.*", log, re.IGNORECASE):
            return overflow[0]
        return None if done.returncode == 0 or "External hivmc run fails" in log else log[:1000]

    return job


def for_cuda(kernel, types, constants, chip):
    """Returns a job that compiles it to machine code."""
    signature = {name: types.get(name, "constexpr") for name in kernel.arg_names}
    options = {name: constants[name] for name in constants.keys() - signature}
    source = ASTSource(kernel, signature, {n: x for n, x in constants.items() if n in signature})

    def job():
        compiled = triton.compile(
            source, target=GPUTarget("cuda", int(chip[3:]), 32), options=options
        )
        assert compiled.asm["cubin"]
        shared = compiled.metadata.shared
        return f"{shared} bytes of shared memory" if shared > GPU_SHARED_BYTES else None

    return job


def main(chip, *words):
    """Prints JSON: for each kernel that was compiled, what is wrong with it, or null."""
    prepare = for_cuda if chip.startswith("sm_") else for_ascend
    names, jobs, seen = set(words) - {"--all"}, {}, set()
    with ThreadPoolExecutor(os.cpu_count() if prepare is for_ascend else 1) as pool:
        for name, label, call in calls("--all" in words):
            for kernel, types, constants in launches(call) if name in (names or [name]) else ():
                if (key := repr((kernel.fn, types, constants))) not in seen:
                    seen.add(key)
                    job = prepare(kernel, types, constants, chip)
                    jobs[f"{name} {kernel.__name__} {label}"] = pool.submit(job)
    print(json.dumps({key: job.result() for key, job in jobs.items()}, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
