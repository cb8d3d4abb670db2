"""The mixture of experts."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from jaxmodel.config import MoEConfig
from torch_bridge.cache import State
from torch_bridge.layers import routing
from torch_bridge.layers.base import Aux, Branch, Hidden
from torch_bridge.layers.call import Call
from torch_bridge.layers.linear import ExpertRows, Linear
from torch_bridge.layers.mlp import activate, mlp_linears
from torch_bridge.layers.source import WeightSource


class MoE(Branch[MoEConfig]):
    """`sum(gate[e] * expert[e](x))` over each token's `top_k` experts, plus `shared(x)`.

    (batch, seq, hidden) in and out. Experts and gates come from the router's float32 logits, in
    `routing.route`. With `shared_gate`, `shared(x)` is multiplied by `sigmoid(shared_router(x))`.
    With `latent`, the experts work between `latent_down` and `latent_up`.
    Over several ranks, each holds a range of the experts, or a part of every expert's width.
    """

    def __init__(self, source: WeightSource, config: MoEConfig) -> None:
        super().__init__(source, config)
        self._held = self.shard.held.get("experts")
        self._is_cut = self.shard.cuts("experts", "expert_mlp")
        # One all-reduce then serves the experts and the shared MLP.
        self._one_sum = self._is_cut and self.shard.cuts("mlp") and not config.latent
        self.router_linear = Linear(self, "router")
        self.up_linear, self.down_linear = mlp_linears(
            self, config.expert, "experts_", reduce=False
        )
        if config.shared:
            linears = mlp_linears(self, config.shared, "shared_", reduce=not self._one_sum)
            self.shared_up_linear, self.shared_down_linear = linears
        if config.latent:
            self.latent_down_linear = Linear(self, "latent_down")
            self.latent_up_linear = Linear(self, "latent_up")
        if config.shared_gate:
            self.shared_router_linear = Linear(self, "shared_router")

    def forward(self, x: Hidden, call: Call, state: State | None, aux: Aux) -> Hidden:
        tokens = x.flatten(0, 1)
        gates, chosen = self._route(tokens, call, aux)
        y = self.latent_down_linear(tokens) if self.config.latent else tokens
        y = self._mix(y, gates, chosen)
        if self._is_cut and not self._one_sum:
            y = self.ranks.all_reduce(y)
        y = self.latent_up_linear(y) if self.config.latent else y
        if self.config.shared:
            inner = activate(self.ops, self.config.shared, self.shared_up_linear(tokens))
            shared = self.shared_down_linear(inner)
            if self.config.shared_gate:
                shared = shared * self.shared_router_linear(tokens).sigmoid()
            y = y + shared
        return (self.ranks.all_reduce(y) if self._one_sum else y).view(x.shape)

    def _route(self, tokens: Tensor, call: Call, aux: Aux) -> tuple[Tensor, Tensor]:
        router, bias = self.config.router, self.params.get("expert_bias")
        logits = self.router_linear(tokens.float())
        gates, chosen = routing.route(self.ops, logits, router, bias)
        shape = (call.batch, call.seq, -1)
        if call.taps:
            aux["experts"] = chosen.reshape(shape)
            aux["scores"] = routing.selection_scores(logits, router, bias).reshape(shape)
        if router.capacity_factor and call.cache is not None:
            # Drops would depend on the other rows, and on how a text is cut into calls.
            aux["dropped"] = torch.zeros((), dtype=torch.int64, device=call.device)
        elif router.capacity_factor:
            kept = routing.within_capacity(
                gates.reshape(shape), chosen.reshape(shape), call.mask, self.config.experts, router
            )
            dropped = ~kept if call.mask is None else ~kept & call.mask.unsqueeze(-1)
            aux["dropped"] = dropped.sum()
            gates = gates * kept.flatten(0, 1)
        return gates, chosen

    def _mix(
        self,
        tokens: Float[Tensor, "tokens hidden"],
        gates: Float[Tensor, "tokens k"],
        chosen: Int[Tensor, "tokens k"],
    ) -> Float[Tensor, "tokens hidden"]:
        """This rank's term of the sum.

        Choices of other ranks' experts are sorted last, and no matmul reads them. Leaving their
        rows out would give a size that depends on the data, for which the host would have to wait.
        """
        counts, held = self.ops.count_rows(chosen, self.config.experts), self._held
        if held is not None:
            counts = counts[held.start : held.stop]
            chosen = chosen.masked_fill(chosen < held.start, held.stop)
        x, row_indices = self.ops.permute(tokens, chosen)
        rows = ExpertRows(counts, len(x), has_foreign=held is not None)
        inner = activate(self.ops, self.config.expert, self.up_linear(x, rows))
        return self.ops.unpermute(self.down_linear(inner, rows), row_indices, gates)
