"""The mixture of experts as a pure function, and its Flax module."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmodel.config import MoEConfig
from jaxmodel.layers.auxiliary import Aux
from jaxmodel.layers.branch import Branch
from jaxmodel.layers.context import Context, LayerOutput, State
from jaxmodel.layers.linear import linear
from jaxmodel.layers.mlp import mlp
from jaxmodel.moe.balance import update_expert_bias
from jaxmodel.moe.placement import apply_experts
from jaxmodel.moe.router import route
from jaxmodel.ops.matmul import Weights
from jaxmodel.ops.sums import materialize_gradient

_EXPERTS = "experts_"


def mixture(
    weights: Weights, x: Float[Array, "batch seq hidden"], config: MoEConfig, context: Context
) -> tuple[Float[Array, "batch seq hidden"], Aux]:
    """The gated sum of each token's experts plus the shared MLP, and the router's statistics."""
    mesh, router, jitter = context.mesh, config.router, config.router.jitter
    if router.capacity_factor and context.past and not context.train:
        # What a capacity drops would depend on the other rows, and on how calls split a text.
        router = router.replace(capacity_factor=None)
    with jax.named_scope("router"):
        inputs = x.astype(jnp.float32)
        if context.train and jitter:
            key = context.random_key("router jitter")
            inputs *= jax.random.uniform(key, x.shape, jnp.float32, 1 - jitter, 1 + jitter)
        samples = context.train and router.score == "sparsemixer"
        routing = route(
            materialize_gradient(linear(weights, "router", inputs, context), context.platform),
            router,
            expert_bias=weights.get("expert_bias"),
            mask=context.mask,
            train=context.train,
            key=context.fold(1).random_key("sparsemixer") if samples else None,
            mesh=mesh,
        )
    with jax.named_scope("experts"):
        own = {k.removeprefix(_EXPERTS): w for k, w in weights.items() if k.startswith(_EXPERTS)}
        served = jnp.where(routing.kept, routing.experts, config.experts)
        y = linear(weights, "latent_down", x, context) if config.latent else x
        y, rounds = apply_experts(own, y, served, routing.gates, config, mesh, context.platform)
        y = linear(weights, "latent_up", y, context) if config.latent else y
    if config.shared:
        with jax.named_scope("shared"):
            shared = mlp(weights, x, config.shared, context, "shared_")
            if config.shared_gate:
                shared *= jax.nn.sigmoid(linear(weights, "shared_router", x, context))
            y += shared
    aux = routing.aux | Aux(maxima={"rounds": rounds})
    if context.taps:
        aux |= Aux(taps={"experts": routing.experts, "scores": routing.scores})
    return y, aux


class MoE(Branch[MoEConfig]):
    """A mixture of experts, from (batch, seq, hidden) to the same shape:

        logits = x @ router                    (batch, seq, experts), in float32
        chosen, gates = top_k(score(logits))   (batch, seq, top_k)
        y = sum(gates[i] * mlp[chosen[i]](x) for i in range(top_k)) + shared(x)

    `RouterConfig` gives the scores and gates. Each expert is an `MLP`: `experts_gate` and
    `experts_up` are (experts, hidden, width), and `experts_down` is (experts, width, hidden). The
    shared MLP is optional, and `shared_gate` multiplies it by `sigmoid(x @ shared_router)`.
    With `latent`, the experts take `x @ latent_down`, and their sum is multiplied by `latent_up`.

    The `aux` of `run` holds "loss", the weighted router losses to add to your own; the unweighted
    "balance_loss" and "z_loss"; "load", the choices that each expert served; "dropped", those over
    a capacity; and the "rounds" of dispatch. Taps add the chosen "experts" and their "scores".
    """

    config_type = MoEConfig

    def forward(self, x: Array, context: Context, state: State | None) -> LayerOutput:
        y, aux = mixture(self.arrays(), x, self.config, context)
        return LayerOutput(y, aux=aux)

    def updated_buffers(self, sums: Mapping[str, Array]) -> dict[str, Array]:
        """The router's untrained bias, one step nearer to an even load."""
        router = self.config.router
        if not router.expert_bias or "load" not in sums:
            return {}
        bias = self.arrays()["expert_bias"]
        return {"expert_bias": update_expert_bias(bias, sums["load"], router.expert_bias_rate)}
