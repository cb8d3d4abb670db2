"""Rounding a weight to int8."""

from collections.abc import Callable

import torch
from torch import Tensor

from jaxmodel.config.specs import ONES, WeightSpec

_LARGEST = 127
_PIECE_SIZE = 2**20  # So that no temporary is as large as the weight.


def takes_int8(spec: WeightSpec) -> bool:
    """Matrices and the vocabulary do. Routers do not, nor what a branch multiplies by itself."""
    if spec.role == "embedding":
        return "vocab" in spec.axes
    return spec.role == "matrix" and not (spec.routes or spec.float32 or spec.absorbed)


def scales_name(name: str) -> str:
    return f"{name}_int8_scale"


def scaled_together(spec: WeightSpec) -> tuple[str, ...]:
    """The axes that share a scale. An embedding has one for each row, so it can be a head too."""
    return spec.axes[1:] if spec.role == "embedding" else spec.inputs


def scales_spec(spec: WeightSpec) -> WeightSpec:
    sizes = dict(zip(spec.axes, spec.shape, strict=True))
    axes = tuple(axis for axis in spec.axes if axis not in scaled_together(spec))
    shape, outputs = tuple(sizes[axis] for axis in axes), axes[spec.per_expert :]
    return WeightSpec(shape, axes, ONES, "vector", (), outputs, top_k=spec.top_k)


def quantize(
    weight: Tensor,
    spec: WeightSpec,
    dtype: torch.dtype,
    over_ranks: Callable[[Tensor], Tensor],
    out: Tensor,
) -> Tensor:
    """Write int8 values to `out`, and return their scales: the largest magnitude over 127.

    The scales are rounded to `dtype` first, so that the values make up for that.

    Args:
        over_ranks: From this rank's largest magnitudes to those of the whole weight.
    """
    dims = [spec.axes.index(axis) for axis in scaled_together(spec)]
    along = next(dim for dim in range(weight.ndim) if dim not in dims)
    step = max(_PIECE_SIZE * weight.shape[along] // weight.numel(), 1)
    pieces = weight.split(step, along)
    largest = torch.cat([piece.abs().amax(dims, keepdim=True).float() for piece in pieces], along)
    largest.masked_fill_(largest.isnan(), torch.inf)  # The ranks' maximum may drop a NaN.
    limits = torch.finfo(dtype)
    scales = (over_ranks(largest) / _LARGEST).clamp(min=limits.tiny * limits.eps).to(dtype)
    divisors = scales.float().split(step, along)
    for piece, divisor, values in zip(pieces, divisors, out.split(step, along), strict=True):
        values.copy_(
            piece.to(torch.float32, copy=True).div_(divisor).round_().clamp_(-_LARGEST, _LARGEST)
        )
    return scales.squeeze(dims).contiguous()
