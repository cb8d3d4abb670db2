"""Memory for weights."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_CACHE_LINE = 64


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`torch.empty` on the host, but from NumPy, which asks Linux for huge pages.

    Those fill four times as fast: with small pages, most of a load is page faults.
    """
    size = math.prod(shape) * dtype.itemsize
    block = np.empty(size + _CACHE_LINE, np.uint8)
    start = -block.ctypes.data % _CACHE_LINE
    return torch.from_numpy(block[start : start + size]).view(dtype).view(*shape)
