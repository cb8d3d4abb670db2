"""Importing torch safely beside torch_npu, choosing a device, and explaining its errors.

This module loads torch only when asked. Call `import_torch` before any `import torch`.
"""

import contextlib
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from jaxmodel.support.errors import InputError, import_extra, notice

if TYPE_CHECKING:
    import torch

_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"


class DeviceChoice(NamedTuple):
    """A device, and one line on why it was taken."""

    device: "torch.device"
    reason: str


def import_torch() -> ModuleType:
    """Import torch, even where torch_npu is installed and CANN is not.

    There, torch's own attempt to load torch_npu makes `import torch` fail. So that attempt is
    switched off, and `choose_device` loads torch_npu when an NPU is wanted.
    """
    guard = "torch" not in sys.modules and _AUTOLOAD not in os.environ and _has_torch_npu()
    if guard:
        os.environ[_AUTOLOAD] = "0"
    try:
        return import_extra("torch", "torch", "torch_bridge")
    except RuntimeError as error:
        if "torch_npu" not in str(error):
            raise
        raise InputError(f"{_load_failure(error)}, or set {_AUTOLOAD}=0 for the CPU") from None
    finally:
        if guard:
            del os.environ[_AUTOLOAD]


def choose_device(name: "str | torch.device" = "auto") -> DeviceChoice:
    """Get a device ready: "cpu", "npu", "cuda", "npu:1", or "auto" for the first of NPU, CUDA, CPU.

    Without an index, a process started by torchrun takes the device of its local rank.
    """
    parsed = re.fullmatch(r"auto|cpu(?::0)?|(npu|cuda)(?::([0-9]{1,4}))?", str(name))
    if not parsed:
        raise InputError(f"device must be auto, cpu, npu, cuda, npu:N or cuda:N, not {name!r}")
    torch = import_torch()
    kind, index = parsed.groups()
    if kind:
        if problem := _problem(torch, kind):
            raise InputError(f"device {name} is not available: {problem}")
        return DeviceChoice(_prepare(torch, kind, index), "asked for")
    if name != "auto":
        return DeviceChoice(torch.device("cpu"), "asked for")
    problems: list[str] = []
    for kind in ("npu", "cuda"):
        if not (problem := _problem(torch, kind)):
            reason = "; ".join([*problems, f"found {getattr(torch, kind).device_count()} {kind}"])
            return DeviceChoice(_prepare(torch, kind, None), f"{reason} device(s)")
        problems.append(problem)
    return DeviceChoice(torch.device("cpu"), "; ".join(problems))


def usable_device(name: "str | torch.device") -> "torch.device":
    """`choose_device` for callers that print no reason: it warns if an NPU goes unused."""
    device, reason = choose_device(name)
    if name == "auto" and device.type != "npu" and _has_torch_npu():
        notice(f"running on {device}, because {reason}")
    return device


@contextlib.contextmanager
def memory_errors(device: "torch.device", what: str, fix: str) -> Iterator[None]:
    """Turn a failed allocation into one line."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(f"{device} has no memory for {what}; {fix}") from None


def is_out_of_memory(error: Exception) -> bool:
    """Only on CUDA does a failed allocation always have its own class."""
    return bool(re.search("(out of|allocate|not enough) memory", str(error)))


def _has_torch_npu() -> bool:
    return "torch_npu" in sys.modules or importlib.util.find_spec("torch_npu") is not None


def _problem(torch: ModuleType, kind: str) -> str | None:
    """Why there is no device of this kind, or None if there is one."""
    if kind == "cuda":
        return None if torch.cuda.is_available() else "torch sees no CUDA device"
    if not _has_torch_npu():
        return "torch_npu is not installed (it comes with the 'npu' extra)"
    try:
        importlib.import_module("torch_npu")
    except (ImportError, OSError, RuntimeError) as error:
        return _load_failure(error)
    if not torch.npu.is_available():
        return "torch_npu sees no NPU (check npu-smi info and ASCEND_RT_VISIBLE_DEVICES)"
    return None


def first_line(error: BaseException) -> str:
    """A device's errors run to many lines, of which the first names the cause."""
    return str(error).strip().partition("\n")[0]


def _load_failure(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    cause = first_line(error)
    if "cannot open shared object" in cause:
        fix = "install CANN and run `source /usr/local/Ascend/ascend-toolkit/set_env.sh`"
    else:
        fix = "install the CPU build of torch and the torch_npu of the same version"
    return f"torch_npu is installed but does not load ({cause}): {fix}"


def _prepare(torch: ModuleType, kind: str, index: str | None) -> "torch.device":
    backend = getattr(torch, kind)
    index, count = index or os.environ.get("LOCAL_RANK"), backend.device_count()
    if index and not (index.isdecimal() and int(index) < count):
        raise InputError(f"there is no device {kind}:{index}; the last one is {kind}:{count - 1}")
    try:
        device = torch.device(kind, int(index) if index else backend.current_device())
        backend.set_device(device)
    except RuntimeError as error:
        raise InputError(
            f"the {kind} device does not start ({first_line(error)}): check its driver, "
            "or ask for the device cpu"
        ) from None
    if kind == "npu":
        # Compiling would start again for every new shape, and narrows what rotary accepts.
        backend.set_compile_mode(jit_compile=False)
    return device
