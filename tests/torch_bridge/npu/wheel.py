"""The real torch_npu wheel, unpacked into a cache folder, and a null runtime for it to load.

The wheel is never installed: without CANN, that would break `import torch` for everything else.
The runtime's libraries export every name that the wheel looks up, and launch nothing.
`python -m tests.torch_bridge.npu.wheel FILE` runs one of the `on_null_runtime*.py` files over it.
"""

import functools
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

VERSION = "2.13.0"

# Without these, torch_npu takes its older and simpler paths.
LEFT_OUT = {
    "aclrtMemcpyAsyncWithCondition",
    "aclrtMallocHostWithCfg",
    "aclrtPointerGetAttributes",
}
COMPILER = """
#include <string.h>
int aclSetCompileopt() { return 0; }
long aclGetCompileoptSize() { return 16; }
int aclGetCompileopt(int option, char *value) { strcpy(value, "disable"); return 0; }
"""
CONTAINERS = "Tensor Scalar IntArray FloatArray BoolArray TensorList ScalarList"


def unpacked(version=VERSION):
    """The folder that holds the package `torch_npu`. The first call downloads it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxmodel"
    folder = cache / f"torch_npu-{version}-{sys.implementation.cache_tag}"
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
            subprocess.run([*pip, "--dest", scratch, f"torch-npu=={version}"], check=True)
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                wheel.extractall(Path(scratch, "unpacked"))
            Path(scratch, "unpacked").rename(folder)
    return folder


@functools.cache
def strings(version=VERSION):
    """The C strings of the main library that name a function or hold an operator's schema."""
    binary = (unpacked(version) / "torch_npu/lib/libtorch_npu.so").read_bytes()
    return {found.decode() for found in re.findall(rb"\0((?:acl|npu_)[ -~]+)(?=\0)", binary)}


def schemas(kernels, version=VERSION):
    """Every overload of these kernels."""
    found = (text for text in strings(version) if ") -> " in text)
    return {text for text in found if re.split(r"[.(]", text)[0] in kernels}


def build_runtime(folder):
    """Compile the stand-ins for CANN's libraries into `folder`."""

    def library(name, source="", *links):
        flags = ["-shared", "-fPIC", "-w", f"-L{folder}", "-Wl,--no-as-needed", *links]
        command = ["cc", "-x", "c", "-", "-o", folder / f"lib{name}.so", *flags]
        subprocess.run(command, input=source, text=True, check=True)

    def named(pattern):
        return {text for text in strings() if re.fullmatch(pattern, text)}

    def succeeding(names):
        return "".join(f"long {name}() {{ return 0; }}\n" for name in sorted(names))

    bodies = (Path(__file__).parent / "runtime.c").read_text()
    binaries = (unpacked() / "torch_npu").rglob("*.so")
    undefined = subprocess.check_output(["nm", "-D", "-u", *binaries], text=True)
    names = set(re.findall(r" U ((?:acl|rt|Msprof)\w+)", undefined))
    names |= named(r"acl(rt|op|Get|Set)\w+")
    names -= {*LEFT_OUT, *re.findall(r"\b(acl\w+)\(", bodies + COMPILER)}
    library("ascendcl", bodies + succeeding(names))
    library("acl_op_compiler", COMPILER, "-lascendcl")

    kernels = {name.removesuffix("GetWorkspaceSize") for name in named(r"aclnn\w+")}
    source = "void null_log(const char *);\n"
    source += "".join(f'int {name}() {{ null_log("{name}"); return 0; }}\n' for name in kernels)
    source += succeeding(f"{name}GetWorkspaceSize" for name in kernels)
    for container in CONTAINERS.split():
        source += f"long aclCreate{container}() {{ return 8; }}\n"
        source += succeeding([f"aclDestroy{container}"])
    library("opapi", source, "-lascendcl")
    for name in ("hccl", "ge_runner", "graph", "acl_tdt_channel"):
        library(name)


def environment(runtime=None):
    """For a process that sees the wheel and, if it is given, the runtime's folder."""
    changes = {"PYTHONPATH": str(unpacked()), "LD_LIBRARY_PATH": str(runtime or "")}
    return os.environ | changes | {"TASK_QUEUE_ENABLE": "0"}  # Launch on the calling thread.


def run_tests(*words):
    """In a process of its own, since torch_npu claims PyTorch's one slot for a backend."""
    options = ["-q", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider"]
    with tempfile.TemporaryDirectory() as folder:
        build_runtime(Path(folder))
        command = [sys.executable, "-m", "pytest", *options, *words]
        return subprocess.run(command, env=environment(folder)).returncode


if __name__ == "__main__":
    sys.exit(run_tests(*sys.argv[1:]))
