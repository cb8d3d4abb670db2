"""The attention branch: its projections and its cache."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxmodel.attention.cache import written
from jaxmodel.attention.heads import grouped_heads, kv_copies, latent_heads
from jaxmodel.config import AttentionConfig
from jaxmodel.layers.branch import Branch
from jaxmodel.layers.context import Context, LayerOutput, State, StateSpec
from jaxmodel.layers.linear import linear, linears
from jaxmodel.sharding import mesh_sizes


class Attention(Branch[AttentionConfig]):
    """Causal grouped-query attention (arXiv 2305.13245), from (batch, seq, hidden) to the same:

        q = rope(norm(x @ q_proj))                 (batch, seq, heads, head_dim)
        k = rope(norm(key_scale * (x @ k_proj)))   (batch, seq, kv_heads, head_dim)
        v = x @ v_proj                             (batch, seq, kv_heads, head_dim)
        y = (softmax(scale * q @ k.T + mask) @ v) @ out_proj

    The norms, the rotation and the biases are optional. Each run of `heads / kv_heads` query heads
    shares a key and value head. The mask hides later tokens, those of other documents, and those
    before the `window`. With `gate`, `sigmoid(x @ gate_proj)` multiplies the heads' output.

    With `latent` (arXiv 2405.04434), only the last `rope_dim` channels of a head rotate, and:

        c = norm(x @ kv_down)                      (batch, seq, kv_rank)
        q = norm(x @ q_down) @ q_proj              or x @ q_proj, without a q_rank
        k, v = [c @ k_proj, rope(x @ k_rope)], c @ v_proj

    The cache holds `k` and `v`, or only `c` and the rotated `k_rope`, of at most `window` tokens.
    """

    config_type = AttentionConfig

    def forward(self, x: Array, context: Context, state: State | None) -> LayerOutput:
        weights, config = self.arrays(), self.config
        names = [
            name
            for name, spec in context.weight_specs.items()
            if spec.role == "matrix" and spec.inputs == ("embed",)
        ]
        projected = linears(weights, names, x, context)
        heads = latent_heads if config.latent else grouped_heads
        out, update = heads(weights, projected, config, context, state)
        if config.gate:
            out *= jax.nn.sigmoid(projected["gate_proj"])
        return LayerOutput(linear(weights, "out_proj", out, context), state and update)

    def state_specs(self, max_length: int) -> dict[str, StateSpec]:
        config, latent = self.config, self.config.latent
        heads, width = (
            (1, latent.kv_rank + latent.rope_dim) if latent else (config.kv_heads, config.head_dim)
        )
        heads *= kv_copies(heads, mesh_sizes(self.mesh).tp)
        shape = (heads, config.cached_tokens(max_length), width)
        spec = StateSpec(shape, ("kv_heads", None, None), self.dtype, unsliced=True)
        return dict.fromkeys("k" if latent else "kv", spec)

    def reset_rows(self, state: State, rows: Bool[Array, " batch"]) -> State:
        return state  # `Past.start` already hides the earlier documents.

    def commit(self, states: State, update: State, context: Context) -> State:
        """Write after the scan over layers, so that the stacked cache is updated in place."""
        assert context.past is not None
        start, counts = context.past.length, None
        if self.config.window:
            whole = jnp.full_like(start, context.positions.shape[1])
            counts = whole if context.lengths is None else context.lengths
        return {name: written(x, update[name], start, counts) for name, x in states.items()}
