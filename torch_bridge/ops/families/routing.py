"""Choosing experts."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from torch_bridge.ops import experts
from torch_bridge.ops.limits import Version, first_broken
from torch_bridge.ops.paths import Dispatcher, Operator


class RoutingOperators(Dispatcher):
    def gating(
        self, logits: Float[Tensor, "tokens experts"], k: int
    ) -> tuple[Float[Tensor, "tokens k"], Int[Tensor, "tokens k"]]:
        """The k largest values of a float32 softmax over all experts, and those experts.

        Dividing the values by their sum gives the softmax over the chosen experts alone.
        """
        return self._run(GATING, logits.float(), k)


def _fused_gating(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    gates, chosen, _ = torch.ops.npu.npu_moe_gating_top_k_softmax(logits, k=k)
    return gates, chosen.long()


def _gating_limits(version: Version, logits: Tensor, k: int) -> str | None:
    return first_broken(
        (logits.ndim in (2, 3), "the logits need 2 or 3 axes"), (k <= 1024, "k > 1024")
    )


GATING = Operator("gating", experts.gating, _fused_gating, _gating_limits)
