"""Attention in plain XLA, a block of queries at a time, so that memory is linear in the length."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmodel.layers.linear import einsum

_BLOCK = 128
# A band of blocks reads only the keys up to its own end. More bands skip more of the masked
# half, and take longer to compile.
_BANDS = 4
# Up to this many keys, keeping the weights for the backward pass beats recomputing them.
_KEPT = 512
_HIDDEN = -1e30


class Earlier(NamedTuple):
    """Cached keys and values, which the first document of each row may see."""

    keys: Float[Array, "batch kv_heads slots head_dim"]
    values: Float[Array, "batch kv_heads slots head_dim"]
    visible: Bool[Array, "batch slots"]


def blocked_attention(
    q: Float[Array, "batch heads queries head_dim"],
    k: Float[Array, "batch kv_heads keys head_dim"],
    v: Float[Array, "batch kv_heads keys head_dim"],
    segment_ids: Int[Array, "batch keys"] | None,
    *,
    offset: Int[Array, ""] | None = None,
    earlier: Earlier | None = None,
    dropout: Callable[[Array, Array], Array] | None = None,
) -> Float[Array, "batch heads queries head_dim"]:
    """Causal attention of scaled queries.

    `offset` is the place of the first query among the keys, where the queries are one shard of
    the sequence. `dropout(weights, number)` gets a different number at every call.
    """
    batch, heads, length, width = q.shape
    size = min(_BLOCK, length)
    count = -(-length // size)
    q = jnp.pad(q, ((0, 0), (0, 0), (0, count * size - length), (0, 0)))
    blocks = jnp.moveaxis(q.reshape(batch, k.shape[1], -1, count, size, width), 3, 0)
    starts = jnp.arange(count) * size + (0 if offset is None else offset)
    per_band = -(-count // (_BANDS if offset is None else 1))

    def band(first: int) -> Array:
        last = min(first + per_band, count)
        reach = last * size if offset is None else None
        ids = None if segment_ids is None else segment_ids[:, :reach]
        keys, values = k[:, :, :reach], v[:, :, :reach]

        def attend(block: tuple[Array, Array]) -> Array:
            return _attend(*block, keys, values, ids, earlier, dropout)

        if k.shape[2] > _KEPT:
            attend = jax.checkpoint(attend)
        if last - first == 1:
            return attend((blocks[first], starts[first]))[None]
        return jax.lax.map(attend, (blocks[first:last], starts[first:last]))

    out = jnp.concatenate([band(first) for first in range(0, count, per_band)])
    return jnp.moveaxis(out, 0, 3).reshape(batch, heads, -1, width)[:, :, :length]


def _attend(
    q: Float[Array, "batch kv_heads group block head_dim"],
    start: Array,
    k: Array,
    v: Array,
    segment_ids: Array | None,
    earlier: Earlier | None,
    dropout: Callable[[Array, Array], Array] | None,
) -> Array:
    rows = start + jnp.arange(q.shape[3])
    visible = (jnp.arange(k.shape[2]) <= rows[:, None])[None]
    continues = jnp.ones((1, 1, 1), bool)
    if segment_ids is not None:
        own = jnp.take(segment_ids, rows, axis=1, mode="clip")[..., None]
        visible &= own == segment_ids[:, None]
        continues = own == segment_ids[:, :1, None]
    parts = [(k, v, visible)]
    if earlier:
        parts.append((earlier.keys, earlier.values, earlier.visible[:, None] & continues))

    # One softmax over both parts, which are never joined: that would copy the cache.
    scores = [
        jnp.where(seen[:, None, None], einsum("bhgqd,bhkd->bhgqk", q, keys, jnp.float32), _HIDDEN)
        for keys, _, seen in parts
    ]
    peak = jnp.stack([jax.lax.stop_gradient(s).max(-1, keepdims=True) for s in scores]).max(0)
    out, total = jnp.zeros(()), jnp.zeros(())
    for number, (score, (_, values, _)) in enumerate(zip(scores, parts, strict=True)):
        weights = jnp.exp(score - peak)
        total += weights.sum(-1, keepdims=True)
        if dropout:
            weights = dropout(weights, 2 * start + number)
        out += einsum("bhgqk,bhkd->bhgqd", weights.astype(q.dtype), values, jnp.float32)
    return (out / total).astype(q.dtype)
