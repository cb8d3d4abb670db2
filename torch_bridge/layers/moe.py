"""The mixture of experts."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from jaxmodel.config import MoEConfig
from torch_bridge.cache import State
from torch_bridge.layers import routing
from torch_bridge.layers.call import Call
from torch_bridge.layers.dense import Aux, Branch, Hidden
from torch_bridge.layers.weights import Linear, Source


class MoE(Branch[MoEConfig]):
    """See `MoEConfig`. Over several ranks, each holds a run of the experts, and all else."""

    def __init__(self, source: Source, config: MoEConfig) -> None:
        super().__init__(source, config)
        self._ranks, self._held = source.ranks, source.ranks.experts(config.experts)
        self._router = self._linear(["router"], self.hidden_size)
        self._experts = self._mlp(config.expert, "experts_", len(self._held))
        self._shared = config.shared and self._mlp(config.shared, "shared_")

    def forward(self, x: Hidden, call: Call, state: State | None, aux: Aux) -> Hidden:
        tokens = x.flatten(0, 1)
        gates, chosen = self._route(tokens, call, aux)
        if self._ranks.count == 1:
            y = self._mix(tokens, gates, chosen)
        else:
            y = self._ranks.sum(self._mix_held(tokens, gates, chosen))
        if self._shared:
            shared = self._shared(tokens)
            if self.config.shared_gate:
                shared = shared * (tokens @ self._own["shared_router"]).sigmoid()
            y = y + shared
        return y.view(x.shape)

    def _route(self, tokens: Tensor, call: Call, aux: Aux) -> tuple[Tensor, Tensor]:
        router, bias = self.config.router, self._own.get("expert_bias")
        logits = self._router(tokens.float())
        gates, chosen = routing.route(self.ops, logits, router, bias)
        shape = (call.batch, call.seq, -1)
        if call.taps:
            aux["moe.experts"] = chosen.reshape(shape)
            aux["moe.scores"] = routing.ranking(logits, router, bias).reshape(shape)
        if router.capacity_factor and call.cache is not None:
            # Drops would depend on the other rows, and on how a text is cut into calls.
            aux["moe.dropped"] = torch.zeros((), dtype=torch.int64, device=call.device)
        elif router.capacity_factor:
            kept = routing.within_capacity(
                gates.reshape(shape), chosen.reshape(shape), call.mask, self.config.experts, router
            )
            dropped = ~kept if call.mask is None else ~kept & call.mask.unsqueeze(-1)
            aux["moe.dropped"] = dropped.sum()
            gates = gates * kept.flatten(0, 1)
        return gates, chosen

    def _mix_held(self, tokens: Tensor, gates: Tensor, chosen: Tensor) -> Tensor:
        """This rank's part of the sum.

        Choices of other ranks' experts get a gate of zero. Leaving their rows out would give a
        size that depends on the data, for which the host would have to wait.
        """
        local = (chosen - self._held.start).clamp(0, len(self._held) - 1)
        return self._mix(tokens, gates * (local + self._held.start == chosen), local)

    def _mix(
        self,
        tokens: Float[Tensor, "tokens hidden"],
        gates: Float[Tensor, "tokens k"],
        chosen: Int[Tensor, "tokens k"],
    ) -> Float[Tensor, "tokens hidden"]:
        rows, places = self.ops.permute(tokens, chosen)
        counts = self.ops.count_rows(chosen, len(self._held))

        def project(linear: Linear, x: Tensor) -> Tensor:
            y = self.ops.grouped_matmul(x, linear.weight(), counts)
            if linear.bias is None:
                return y
            flat = chosen.flatten()
            return y + linear.bias().index_select(0, torch.scatter(flat, 0, places.long(), flat))

        wide = self._experts.activate(project(self._experts.widen, rows))
        return self.ops.unpermute(project(self._experts.narrow, wide), places, gates)
