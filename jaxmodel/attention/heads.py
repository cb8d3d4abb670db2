"""From the projections of the input to the heads' output, for grouped and for latent attention.

Both functions also give what the cache should keep of these tokens.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmodel.attention.api import causal_attention
from jaxmodel.attention.cache import KVCache
from jaxmodel.config import AttentionConfig
from jaxmodel.layers.context import Context, State
from jaxmodel.layers.linear import linear, linears, scaled
from jaxmodel.layers.norm import norm
from jaxmodel.ops.dots import einsum
from jaxmodel.ops.matmul import Weights, as_array
from jaxmodel.rope import apply_rope
from jaxmodel.sharding import constrain, mesh_sizes

Heads = Float[Array, "batch seq heads width"]
_HEADS = ("batch", "seq", "heads", None)


def kv_copies(kv_heads: int, tp: int) -> int:
    """With fewer KV heads than `tp`, each shard holds a copy of the one that it reads."""
    return max(tp // kv_heads, 1)


def grouped_heads(
    weights: Weights,
    projected: dict[str, Array],
    config: AttentionConfig,
    context: Context,
    state: State | None,
) -> tuple[Heads, State]:
    def head(name: str, factor: float = 1.0) -> Array:
        y = constrain(scaled(projected[f"{name}_proj"], factor), context.mesh, _HEADS)
        if name != "v" and config.qk_norm:
            y = norm(weights, f"{name}_norm", y, config.qk_norm, context)
        return (y if name == "v" else _rotated(y, config, context)).swapaxes(1, 2)

    copies = kv_copies(config.kv_heads, mesh_sizes(context.mesh).tp)
    k, v = (jnp.repeat(y, copies, axis=1) for y in (head("k", config.key_scale), head("v")))
    return _attend(head("q"), k, v, config, context, state), {"k": k, "v": v}


def latent_heads(
    weights: Weights,
    projected: dict[str, Array],
    config: AttentionConfig,
    context: Context,
    state: State | None,
) -> tuple[Heads, State]:
    latent, mesh = config.latent, context.mesh
    assert latent

    def compressed(name: str, factor: float) -> Array:
        y = projected[f"{name}_down"]
        y = norm(weights, f"{name}_norm", y, latent.norm, context) if latent.norm else y
        # Gathered here, where it is narrow, the sequence crosses tp for less than `x` would.
        return constrain(scaled(y, factor), mesh, ("batch", "seq", None))

    if latent.q_rank:
        q = linear(weights, "q_proj", compressed("q", latent.q_scale), context)
    else:
        q = projected["q_proj"]
    q, q_shared = jnp.split(constrain(q, mesh, _HEADS), [config.head_dim - latent.rope_dim], -1)
    q_shared = _rotated(q_shared, config, context)
    c = compressed("kv", latent.kv_scale)
    shared = _rotated(projected["k_rope"][:, :, None], config, context)
    kept = jnp.repeat(_joined(c[:, :, None], shared), kv_copies(1, mesh_sizes(mesh).tp), axis=1)
    up = (as_array(weights["k_proj"]), as_array(weights["v_proj"])) if state else None
    if up and config.absorbs(q.shape[1]):
        # The queries take in the keys' matrix, and all heads attend to the latents themselves.
        q = _joined(einsum("bshd,rhd->bshr", q, up[0]), q_shared)
        mean = _attend(q, kept, kept, config, context, state)[..., : latent.kv_rank]
        return einsum("bshr,rhd->bshd", mean, up[1]), {"k": kept}
    k, v = linears(weights, ("k_proj", "v_proj"), c, context).values()
    k = _joined(k, jnp.broadcast_to(shared, (*k.shape[:3], latent.rope_dim)))
    return _attend(_joined(q, q_shared), k, v.swapaxes(1, 2), config, context, state, up), {
        "k": kept
    }


def _joined(own: Heads, shared: Heads) -> Float[Array, "batch heads seq width"]:
    return jnp.concatenate([own, shared], -1).swapaxes(1, 2)


def _rotated(x: Heads, config: AttentionConfig, context: Context) -> Heads:
    if config.rope is None:
        return x
    return apply_rope(x, context.positions, config.rope, seq_len=context.rope_seq_len)


def _attend(
    q: Array,
    k: Array,
    v: Array,
    config: AttentionConfig,
    context: Context,
    state: State | None,
    up: tuple[Array, Array] | None = None,
) -> Heads:
    def dropout(weights: Array, number: Array | int) -> Array:
        return context.fold(number).dropout(weights, config.dropout)

    cache = None
    if state and (past := context.past):
        cache = KVCache(state["k"], state.get("v"), past.start, past.length, up, context.repeat)
    return causal_attention(
        q * config.score_scale,
        k,
        v,
        context.segment_ids,
        window=config.window,
        cache=cache,
        dropout=dropout if context.train and config.dropout > 0 else None,
        implementation=config.implementation,
        mesh=context.mesh,
    ).swapaxes(1, 2)
