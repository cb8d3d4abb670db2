"""What a device offers: torch_npu's kernels, Triton, or neither."""

import dataclasses
import functools
import importlib
import importlib.metadata
import re

import torch

from jaxmodel.support.version import __version__
from torch_bridge.device import first_line
from torch_bridge.ops.limits import Version
from torch_bridge.switches import KERNELS

# For each kind of device, the package to install, and Triton's name for its backend.
_TRITONS = {"npu": ("triton-ascend", "ascend"), "cuda": ("triton", "nvidia")}


@dataclasses.dataclass(frozen=True)
class Ascend:
    """What the choice needs to know of an NPU: its chip, and torch_npu's version and kernels."""

    soc: int
    version: Version
    kernels: frozenset[str]


def _numbers(version: str) -> Version:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:3])


@functools.cache
def find_ascend(device: torch.device) -> Ascend | None:
    if device.type != "npu":
        return None
    torch_npu = importlib.import_module("torch_npu")
    return Ascend(
        soc=torch_npu.npu.get_soc_version(),
        version=_numbers(torch_npu.__version__),
        kernels=frozenset(name for name in KERNELS.values() if hasattr(torch.ops.npu, name)),
    )


@functools.cache
def find_triton(device: torch.device) -> Version | str:
    """The version of a Triton that compiles for this device, or else why there is none."""
    if device.type not in _TRITONS:
        return "the device is not an NPU or a GPU"
    package, backend = _TRITONS[device.type]
    try:
        triton = importlib.import_module("triton")
        installed = importlib.import_module("triton.backends").backends
    except Exception as error:  # Its backends load vendors' libraries, which fail in any way.
        if isinstance(error, ModuleNotFoundError) and error.name == "triton":
            return f"{package} is not installed"
        return f"{package} does not load ({first_line(error)})"
    if backend not in installed:
        return f"this Triton has no backend for the device; install {package}"
    return _numbers(triton.__version__)


def is_capturing(device: torch.device) -> bool:
    """Whether launches are being recorded in a graph."""
    return device.type != "cpu" and torch.get_device_module(device).is_current_stream_capturing()


def versions(device: torch.device) -> dict[str, str]:
    """The chip, and the software that decides what its kernels compute and how fast."""
    found = {"jaxmodel": __version__, "torch": str(torch.__version__)}
    if device.type in _TRITONS:
        found["chip"] = torch.get_device_module(device).get_device_name(device)
    if device.type == "npu":
        torch_npu = importlib.import_module("torch_npu")
        found["torch_npu"] = torch_npu.__version__
        found["CANN"] = torch_npu.npu.utils.get_cann_version() or "unknown"
    if not isinstance(find_triton(device), str):
        # Releases of triton-ascend share the `__version__` of the Triton that they extend.
        for package in importlib.metadata.packages_distributions().get("triton", ()):
            found[package] = importlib.metadata.version(package)
    return found
