"""Choosing experts."""

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from torch_bridge.ops import experts, routing
from torch_bridge.ops.limits import Version, first_broken
from torch_bridge.ops.operator import Operator
from torch_bridge.ops.paths import Dispatcher

_SIGMOID = 1  # A value of `norm_type`.


class RoutingOperators(Dispatcher):
    def gating(
        self, logits: Float[Tensor, "tokens experts"], k: int
    ) -> tuple[Float[Tensor, "tokens k"], Int[Tensor, "tokens k"]]:
        """The k largest values of a float32 softmax over all experts, and those experts.

        Dividing the values by their sum gives the softmax over the chosen experts alone.
        """
        return self._run(GATING, logits.float(), k)

    def sigmoid_top_k(
        self,
        logits: Float[Tensor, "tokens experts"],
        bias: Float[Tensor, " experts"] | None,
        k: int,
        groups: routing.Groups | None,
    ) -> Int[Tensor, "tokens k"]:
        """The k experts with the largest `sigmoid(logits) + bias`, within the best groups."""
        return self._run(SIGMOID_TOP_K, logits.float(), bias, k, groups)


def _fused_gating(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    gates, chosen, _ = torch.ops.npu.npu_moe_gating_top_k_softmax(logits, k=k)
    return gates, chosen.long()


def _gating_limits(version: Version, logits: Tensor, k: int) -> str | None:
    return first_broken(
        (logits.ndim in (2, 3), "the logits need 2 or 3 axes"), (k <= 1024, "k > 1024")
    )


def _gates_by_expert(result: tuple[Tensor, Tensor], logits: Tensor, k: int) -> Tensor:
    return torch.zeros_like(logits).scatter(-1, result[1], result[0])


GATING = Operator(
    "gating", experts.gating, _fused_gating, _gating_limits, canonical=_gates_by_expert
)


def _fused_sigmoid_top_k(
    logits: Tensor, bias: Tensor | None, k: int, groups: routing.Groups | None
) -> Tensor:
    """The kernel's gates go unused: it always normalises them, and they may underflow."""
    count, kept, ranked = groups or (1, 1, 1)
    return torch.ops.npu.npu_moe_gating_top_k(
        logits,
        k,
        bias=None if bias is None else bias.float(),
        k_group=kept,
        group_count=count,
        group_select_mode=ranked - 1,
        norm_type=_SIGMOID,
    )[1].long()


def _sigmoid_top_k_limits(
    version: Version, logits: Tensor, bias: Tensor | None, k: int, groups: routing.Groups | None
) -> str | None:
    count, _, ranked = groups or (1, 1, 1)
    size = logits.shape[-1] // count
    return first_broken(
        (logits.ndim == 2, "the logits need 2 axes"),
        (ranked <= 2, "a group is ranked by more than its best 2 experts"),
        (size > 2, "a group has fewer than 3 experts"),
        (-(-size // 32) * 32 * count <= 2048, "more than 2048 experts, in groups padded to 32"),
    )


def _chosen_scores(chosen: Tensor, logits: Tensor, bias: Tensor | None, *others: Any) -> Tensor:
    """Experts that tie may come in either order."""
    return routing.sigmoid_scores(logits, bias).gather(-1, chosen)


SIGMOID_TOP_K = Operator(
    "sigmoid_top_k",
    routing.sigmoid_top_k,
    _fused_sigmoid_top_k,
    _sigmoid_top_k_limits,
    unproven=True,
    canonical=_chosen_scores,
)
