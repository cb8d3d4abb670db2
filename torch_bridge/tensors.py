"""Between NumPy and PyTorch, bfloat16 included."""

from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from jaxmodel.support.errors import InputError

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def compute_dtype(dtype: str | torch.dtype) -> torch.dtype:
    """The type that a caller asked to compute in."""
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise InputError(f"dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}")
    return _DTYPES[name]


def to_tensor(value: Any) -> Tensor:
    """A tensor as it is, or a copy of an array or of nested lists."""
    if isinstance(value, Tensor):
        return value
    try:
        array = np.array(value)
        if array.dtype == ml_dtypes.bfloat16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        # PyTorch has few kernels for wide unsigned types, in which token files come.
        return torch.from_numpy(array.astype(np.int64) if array.dtype.kind == "u" else array)
    except (TypeError, ValueError):
        raise InputError(
            "expected a rectangular array of numbers; pad unequal rows and pass a mask"
        ) from None


def view_as_tensor(array: np.ndarray) -> Tensor:
    """An array of floats as a tensor on the same memory, where PyTorch allows that."""
    if not (array.flags.writeable and array.flags.aligned) or min(array.strides) < 0:
        array = np.array(array)
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_array(tensor: Tensor) -> np.ndarray:
    """A row-major copy on the host."""
    tensor = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()
