"""Launching a kernel: its grid, its tiles and the layout of its operands."""

import functools
from contextlib import nullcontext
from typing import Any

import torch
import triton
import triton.backends
from torch import Tensor

_LEAST_SIDE = 16  # Of a matmul on a GPU.


def launch(kernel: Any, jobs: int, *args: Any, matmuls: bool = False, **constants: Any) -> None:
    """Run `kernel(*args, jobs, **constants)`. Its programs share the jobs among them."""
    device = args[0].device
    # Triton launches on the current device. Its interpreter's tensors are on none.
    with nullcontext() if device.index is None else torch.get_device_module(device).device(device):
        kernel[(_programs(jobs, device, matmuls),)](*args, jobs, **constants)


def _programs(jobs: int, device: torch.device, matmuls: bool) -> int:
    """An NPU gains nothing from more programs than it has cores, and takes at most 65535."""
    if device.type != "npu":
        return jobs
    return min(jobs, _properties(device)["num_aicore" if matmuls else "num_vectorcore"])


@functools.cache
def _properties(device: torch.device) -> dict[str, int]:
    return triton.runtime.driver.active.utils.get_device_properties(device.index)


def for_ascend(device: torch.device) -> bool:
    """Whether kernels take the NPU's tiles. They do in triton-ascend's interpreter too."""
    return device.type != "cuda" and "ascend" in triton.backends.backends


def side(size: int, most: int | None = None) -> int:
    """The side of a tile: a power of two that covers `size`, or else `most`."""
    covering = 1 << (size - 1).bit_length()
    return max(covering if most is None else min(covering, most), _LEAST_SIDE)


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def rows(x: Tensor, axes: int = 1) -> Tensor:
    """`x` as a matrix of its last `axes` axes, with dense rows. A slice of channels is not copied.

    The rows' stride is then a constant of the model, for which a kernel is compiled once.
    """
    x = x.flatten(-axes)
    if x.stride(-1) != 1:
        x = x.contiguous()
    return x.flatten(0, -2)


def dense(x: Tensor | None, dtype: torch.dtype | None = None) -> Tensor | None:
    return None if x is None else x.to(dtype or x.dtype).contiguous()
