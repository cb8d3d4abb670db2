"""Matmuls of floats with int8 weights."""

import torch
from jaxtyping import Bool, Float, Int, Integer
from torch import Tensor

from torch_bridge.ops import backends, int8
from torch_bridge.ops.families.experts import fused_grouped_matmul, matrix_limits
from torch_bridge.ops.limits import HALVES, Version, first_broken
from torch_bridge.ops.operator import Operator
from torch_bridge.ops.paths import Dispatcher

_MAX_SIDE = 65_535
_OUTPUTS_AT_ONCE = 65_024  # The most that keep the next part's scales aligned to 512 bytes.


def to_int8_layout(values: Integer[Tensor, "*each inputs outputs"]) -> Tensor:
    """A matrix as these operators take it: packed for a CPU, and else int8 and column-major."""
    if values.is_cpu and backends.find_ascend(values.device) is None:
        return int8.packed(values)
    return int8.signed(values).mT.contiguous().mT


class Int8Operators(Dispatcher):
    def int8_matmul(
        self,
        x: Float[Tensor, "*rows inputs"],
        weight: Integer[Tensor, "inputs width"],
        scales: Float[Tensor, " outputs"],
    ) -> Float[Tensor, "*rows outputs"]:
        """`x @ (weight * scales)`. The weight is from `to_int8_layout`."""
        return self._run(INT8_MATMUL, x, weight, scales)

    def int8_grouped_matmul(
        self,
        x: Float[Tensor, "rows inputs"],
        weights: Integer[Tensor, "experts inputs width"],
        scales: Float[Tensor, "experts outputs"],
        counts: Int[Tensor, " experts"],
        foreign: Bool[Tensor, "rows 1"] | None = None,
    ) -> Float[Tensor, "rows outputs"]:
        """`grouped_matmul` with such weights."""
        return self._run(INT8_GROUPED_MATMUL, x, weights, scales, counts, foreign)


def _type_limits(x: Tensor, weight: Tensor, scales: Tensor) -> str | None:
    return first_broken(
        (x.dtype in HALVES, "the kernel takes only bfloat16 and float16"),
        (weight.dtype == torch.int8, "the weight is packed for a CPU"),
        (scales.dtype == x.dtype, "the scales have another type than the input"),
    )


def _fused_matmul(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    rows, multiply = (
        x.reshape(-1, len(weight)).contiguous(),
        torch.ops.npu.npu_weight_quant_batchmatmul,
    )
    if len(scales) <= _MAX_SIDE:
        y = multiply(rows, weight, scales)
    else:
        parts = zip(weight.split(_OUTPUTS_AT_ONCE, 1), scales.split(_OUTPUTS_AT_ONCE), strict=True)
        y = torch.cat([multiply(rows, *part) for part in parts], 1)
    return y.view(*x.shape[:-1], -1)


def _matmul_limits(version: Version, x: Tensor, weight: Tensor, scales: Tensor) -> str | None:
    return _type_limits(x, weight, scales) or first_broken(
        (len(weight) <= _MAX_SIDE, "the matrix has 65536 inputs or more")
    )


INT8_MATMUL = Operator("int8_matmul", int8.matmul, _fused_matmul, _matmul_limits, unproven=True)


def _fused_grouped_matmul(
    x: Tensor, weights: Tensor, scales: Tensor, counts: Tensor, foreign: Tensor | None = None
) -> Tensor:
    offsets = torch.zeros_like(scales)  # The kernel needs them, even for symmetric weights.
    return fused_grouped_matmul(
        x, weights, counts, foreign, antiquant_scale=[scales], antiquant_offset=[offsets]
    )


def _grouped_matmul_limits(
    version: Version, x: Tensor, weights: Tensor, scales: Tensor, *rows: Tensor | None
) -> str | None:
    return _type_limits(x, weights, scales) or matrix_limits(weights)


INT8_GROUPED_MATMUL = Operator(
    "int8_grouped_matmul",
    int8.grouped_matmul,
    _fused_grouped_matmul,
    _grouped_matmul_limits,
    unproven=True,
)
