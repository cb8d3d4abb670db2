"""Sorting rows by expert, and the grouped matmul."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from torch_bridge.ops import experts
from torch_bridge.ops.limits import Version, first_broken
from torch_bridge.ops.operator import Operator
from torch_bridge.ops.paths import Dispatcher


class ExpertOperators(Dispatcher):
    count_rows = staticmethod(experts.count_rows)

    def permute(
        self, x: Float[Tensor, "tokens width"], chosen: Int[Tensor, "tokens k"]
    ) -> tuple[Float[Tensor, "tokens*k width"], Int[Tensor, " tokens*k"]]:
        """A row for each choice, sorted by expert, and the indices that `unpermute` needs.

        Choice j of token t is row `row_indices[t * k + j]`. Within an expert, any order may occur.
        """
        return self._run(PERMUTE, x, chosen)

    def unpermute(
        self,
        rows: Float[Tensor, "tokens*k width"],
        row_indices: Int[Tensor, " tokens*k"],
        gates: Float[Tensor, "tokens k"],
    ) -> Float[Tensor, "tokens width"]:
        """Each token's rows, weighted by its gates and summed."""
        return self._run(UNPERMUTE, rows, row_indices, gates)

    def grouped_matmul(
        self,
        x: Float[Tensor, "rows inputs"],
        weights: Float[Tensor, "experts inputs outputs"],
        counts: Int[Tensor, " experts"],
        foreign: Bool[Tensor, "rows 1"] | None = None,
    ) -> Float[Tensor, "rows outputs"]:
        """Each expert's rows times its matrix.

        `counts` sum to the number of rows, unless `foreign` marks the rows after them. Those are
        other ranks': they are not computed, and give zeros.
        """
        return self._run(GROUPED_MATMUL, x, weights, counts, foreign)


def _permutation_limits(version: Version, x: Tensor, choices: Tensor) -> str | None:
    return first_broken(
        (
            x.dtype == torch.bfloat16 or version >= (2, 13),
            "before torch_npu 2.13, only bfloat16 is known to work",
        ),
        (choices.shape[1] <= 512, "k > 512"),
        (choices.numel() < 16_777_215, "16777215 rows or more"),
    )


def _fused_permute(x: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    return torch.ops.npu.npu_moe_token_permute(x, chosen)


def _permute_limits(version: Version, x: Tensor, chosen: Tensor) -> str | None:
    return _permutation_limits(version, x, chosen)


def _rows_by_choice(
    result: tuple[Tensor, Tensor], x: Tensor, chosen: Tensor
) -> tuple[Tensor, Tensor]:
    """Each choice's row and each row's expert, which the order within an expert leaves alone."""
    rows, indices, flat = result[0], result[1].long(), chosen.flatten()
    return rows.index_select(0, indices), torch.scatter(flat, 0, indices, flat)


PERMUTE = Operator(
    "permute", experts.permute, _fused_permute, _permute_limits, canonical=_rows_by_choice
)


def _fused_unpermute(rows: Tensor, row_indices: Tensor, gates: Tensor) -> Tensor:
    return torch.ops.npu.npu_moe_token_unpermute(
        rows, row_indices.int(), probs=gates.to(rows.dtype)
    )


def _unpermute_limits(
    version: Version, rows: Tensor, row_indices: Tensor, gates: Tensor
) -> str | None:
    return _permutation_limits(version, rows, gates)


UNPERMUTE = Operator("unpermute", experts.unpermute, _fused_unpermute, _unpermute_limits)


def fused_grouped_matmul(
    x: Tensor,
    weights: Tensor,
    counts: Tensor,
    foreign: Tensor | None = None,
    **quantization: list[Tensor],
) -> Tensor:
    # group_list_type 1 means rows for each expert; the default means running totals.
    (y,) = torch.ops.npu.npu_grouped_matmul(
        [x.contiguous()],
        [weights],
        group_list=counts.long(),
        split_item=2,
        group_type=0,
        group_list_type=1,
        **quantization,
    )
    return experts.zeroed(y, foreign)


def matrix_limits(weights: Tensor) -> str | None:
    """What the grouped matmul asks of the experts' matrices, of any type."""
    return first_broken(
        (1 < len(weights) <= 1024, "the kernel takes from 2 to 1024 experts"),
        (max(weights.shape[1:]) < 65_536, "a matrix has a side of 65536 or more"),
    )


def _grouped_matmul_limits(
    version: Version, x: Tensor, weights: Tensor, counts: Tensor, foreign: Tensor | None = None
) -> str | None:
    same = x.dtype == weights.dtype
    return matrix_limits(weights) if same else "rows and weights differ in type"


GROUPED_MATMUL = Operator(
    "grouped_matmul", experts.grouped_matmul, fused_grouped_matmul, _grouped_matmul_limits
)
