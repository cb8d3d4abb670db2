"""The gated delta rule's mixer."""

import functools

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

from jaxmodel.config import DeltaConfig
from jaxmodel.layers.branch import Branch
from jaxmodel.layers.context import Context, LayerOutput, State, StateSpec
from jaxmodel.layers.linear import linear, linears
from jaxmodel.ops.matmul import Weights
from jaxmodel.ssm.arguments import step_sizes
from jaxmodel.ssm.delta.api import gated_delta_rule
from jaxmodel.ssm.gated_norm import normalize
from jaxmodel.ssm.mixer import convolved, skip_padding

_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "z_proj", "beta_proj", "dt_proj")
_SCANNED = "delta rule output"


def _mix(
    config: DeltaConfig,
    context: Context,
    weights: Weights,
    projected: dict[str, Array],
    state: State | None,
) -> tuple[Array, State | None]:
    """All that follows the input projections: conv, rule, norm, gate and the output projection."""
    parts, after = {}, {}
    for name in "qkv":
        conv = f"{name}_conv"
        parts[name], after[conv] = convolved(
            weights, conv, projected[f"{name}_proj"], context, state
        )
    step = skip_padding(step_sizes(projected["dt_proj"], weights["dt_bias"], True), context)
    y, after["scan"] = gated_delta_rule(
        parts["q"],
        parts["k"],
        parts["v"],
        log_decay=-jnp.exp(weights["A_log"].astype(jnp.float32)) * step,
        beta=skip_padding(jax.nn.sigmoid(projected["beta_proj"].astype(jnp.float32)), context),
        initial_state=state["scan"] if state else None,
        segment_ids=context.segment_ids,
        implementation=config.implementation,
        chunk_size=config.chunk_size,
        mesh=context.mesh,
    )
    y, options = checkpoint_name(y, _SCANNED), (config.head_dim, config.norm_eps, True)
    y = normalize(y, weights["norm_scale"], projected["z_proj"], *options, context.platform)
    return linear(weights, "out_proj", y, context), after if state else None


class GatedDelta(Branch[DeltaConfig]):
    """Gated DeltaNet (arXiv 2412.06464), from `h` of (batch, seq, hidden) to the same shape:

        q, k = silu(conv(h @ q_proj)), silu(conv(h @ k_proj))   (batch, seq, key_heads, key_dim)
        v, z = silu(conv(h @ v_proj)), h @ z_proj               (batch, seq, heads, head_dim)
        beta = sigmoid(h @ beta_proj)                           (batch, seq, heads)
        g = -exp(A_log) * softplus(h @ dt_proj + dt_bias)       (batch, seq, heads)
        y = (rms_norm(gated_delta_rule(q, k, v, g, beta)) * silu(z)) @ out_proj

    The norm is over each head. The cache holds the rule's state and the convs' last `d_conv - 1`
    inputs, so it has one size whatever the length.
    """

    config_type = DeltaConfig

    def forward(self, x: Array, context: Context, state: State | None) -> LayerOutput:
        weights = self.arrays()
        # As in Mamba2, the gradient keeps only the projections and the rule's output.
        policy = jax.checkpoint_policies.save_only_these_names(_SCANNED)
        mix = jax.checkpoint(functools.partial(_mix, self.config, context), policy=policy)
        return LayerOutput(*mix(weights, linears(weights, _PROJECTIONS, x, context), state))

    def state_specs(self, max_length: int) -> dict[str, StateSpec]:
        config, history = self.config, self.config.d_conv - 1
        keys = (history, config.key_heads, config.key_dim)
        values, state = (history, config.heads, config.head_dim), (config.key_dim, config.head_dim)
        return {
            "q_conv": StateSpec(keys, (None, "groups", None), self.dtype),
            "k_conv": StateSpec(keys, (None, "groups", None), self.dtype),
            "v_conv": StateSpec(values, (None, "heads", None), self.dtype),
            "scan": StateSpec((config.heads, *state), ("heads", None, None), jnp.float32),
        }
