"""The definition of attention, over the whole score matrix and in float32."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmodel.attention.cache import KVCache, query_order
from jaxmodel.ops.dots import einsum

Queries = Float[Array, "batch heads seq head_dim"]
Keys = Float[Array, "batch kv_heads seq head_dim"]
SegmentIds = Int[Array, "batch seq"] | None
Dropout = Callable[[Array, Array | int], Array]
"""`dropout(weights, number)`, where each number draws different bits."""


def attention(
    q: Float[Array, "batch heads seq head_dim"],
    k: Float[Array, "batch kv_heads seq head_dim"],
    v: Float[Array, "batch kv_heads seq head_dim"],
    segment_ids: Int[Array, "batch seq"] | None,
    cache: KVCache | None,
    dropout: Dropout | None,
    window: int | None = None,
) -> Float[Array, "batch heads seq head_dim"]:
    """`softmax(q @ k.T + mask) @ v`, with the cache's keys and values before the call's own."""
    batch, heads, length, _ = q.shape
    ids = jnp.zeros((batch, length), int) if segment_ids is None else segment_ids
    mask = jnp.tri(length, dtype=bool) & (ids[:, :, None] == ids[:, None])
    if window:
        mask &= ~jnp.tri(length, k=-window, dtype=bool)
    if cache:
        keys, values, reach = cache.read(0, cache.slots, window)
        k, v = jnp.concatenate([keys, k], 2), jnp.concatenate([values, v], 2)
        mask = jnp.concatenate([query_order(ids, ids.shape)[..., None] < reach[:, None], mask], 2)
    k, v = (jnp.repeat(x, heads // x.shape[1], 1) for x in (k, v))
    scores = einsum("bhqd,bhkd->bhqk", q.astype(jnp.float32), k)
    weights = jax.nn.softmax(jnp.where(mask[:, None], scores, -jnp.inf))
    weights = dropout(weights, 0) if dropout else weights
    return einsum("bhqk,bhkd->bhqd", weights, v).astype(q.dtype)
