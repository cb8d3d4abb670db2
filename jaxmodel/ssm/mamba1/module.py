"""The Mamba-1 mixer."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmodel.config import Mamba1Config, NormConfig
from jaxmodel.layers.branch import Branch
from jaxmodel.layers.context import Context, LayerOutput, State, StateSpec
from jaxmodel.layers.linear import linear, linears
from jaxmodel.layers.norm import norm
from jaxmodel.ops.matmul import Weights
from jaxmodel.ssm.arguments import gate, step_sizes
from jaxmodel.ssm.mamba1.api import scan_steps
from jaxmodel.ssm.mixer import convolved, skip_padding


def mamba1(
    weights: Weights,
    hidden: Float[Array, "batch seq hidden"],
    config: Mamba1Config,
    context: Context,
    state: State | None,
) -> tuple[Float[Array, "batch seq hidden"], State | None]:
    """The mixer's output, and its state after these tokens if it was given one."""
    x, z = linears(weights, ("x_proj", "z_proj"), hidden, context).values()
    x, history = convolved(weights, "x_conv", x, context, state)
    dt, B, C = linears(weights, ("dt_down", "B_proj", "C_proj"), x, context).values()
    if config.inner_norm_eps:
        inner = NormConfig(eps=config.inner_norm_eps)
        if not config.inner_norm_scales:
            weights = {f"{name}_norm_scale": jnp.ones(1) for name in ("dt", "B", "C")} | {**weights}
        dt, B, C = (
            norm(weights, name, part, inner, context)
            for name, part in (("dt_norm", dt), ("B_norm", B), ("C_norm", C))
        )
    dt = linear(weights, "dt_proj", dt, context)
    y, scanned = scan_steps(
        x,
        skip_padding(step_sizes(dt, weights["dt_bias"], True), context),
        -jnp.exp(weights["A_log"].astype(jnp.float32)),
        B,
        C,
        D=weights["D"],
        state=state["scan"] if state else None,
        segment_ids=context.segment_ids,
        implementation=config.implementation,
        chunk_size=config.chunk_size,
        mesh=context.mesh,
    )
    out = linear(weights, "out_proj", gate(y, z).astype(hidden.dtype), context)
    return out, {"x_conv": history, "scan": scanned} if state else None


class Mamba1(Branch[Mamba1Config]):
    """The Mamba-1 mixer (arXiv 2312.00752), from `h` of (batch, seq, hidden) to the same shape:

        x, z = silu(conv(h @ x_proj)), h @ z_proj        (batch, seq, d_inner)
        B, C = x @ B_proj, x @ C_proj                    (batch, seq, d_state)
        d = softplus(x @ dt_down @ dt_proj + dt_bias)    (batch, seq, d_inner)
        S = exp(-d * exp(A_log)) * S + outer(d * x, B)   (batch, d_inner, d_state), at each token
        y = ((S @ C + D * x) * silu(z)) @ out_proj

    With `inner_norm_eps`, RMSNorms follow `dt_down`, `B_proj` and `C_proj`. The cache holds `S`
    and the conv's last `d_conv - 1` inputs, so it has one size whatever the length.
    """

    config_type = Mamba1Config

    def forward(self, x: Array, context: Context, state: State | None) -> LayerOutput:
        return LayerOutput(*mamba1(self.arrays(), x, self.config, context, state))

    def state_specs(self, max_length: int) -> dict[str, StateSpec]:
        config, axes = self.config, (None, "channels")
        return {
            "x_conv": StateSpec((config.d_conv - 1, config.d_inner), axes, self.dtype),
            "scan": StateSpec((config.d_state, config.d_inner), axes, jnp.float32),
        }
