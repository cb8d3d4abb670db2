"""Attention in plain XLA, a block of queries at a time, so that memory is linear in the length."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmodel.layers.linear import einsum, inner, matmul

_BLOCK = 128
# A band of blocks reads only the keys up to its own end. More bands skip more of the masked
# half, and take longer to compile.
_BANDS = 4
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
            if dropout or earlier:
                general = functools.partial(_attend, earlier=earlier, dropout=dropout)
                return jax.checkpoint(general)(*block, keys, values, ids)[0]
            return _attend_plainly(*block, keys, values, ids)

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
) -> tuple[Array, Array]:
    """A block's output, and the logarithm of each query's softmax denominator."""
    rows = start + jnp.arange(q.shape[3])
    parts = [(k, v, _sees(rows[:, None], jnp.arange(k.shape[2])[None], segment_ids))]
    if earlier:
        continues = _sees(rows[:, None], jnp.zeros((1, 1), int), segment_ids)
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
    return (out / total).astype(q.dtype), peak + jnp.log(total)


def _sees(queries: Array, keys: Array, segment_ids: Array | None) -> Bool[Array, "batch _ _"]:
    """Whether the queries at some places see the keys at others. The two broadcast."""
    if segment_ids is None:
        return (keys <= queries)[None]
    own, other = (jnp.take(segment_ids, at, axis=1, mode="clip") for at in (queries, keys))
    return (keys <= queries) & (own == other)


@jax.custom_vjp
def _attend_plainly(q: Array, start: Array, k: Array, v: Array, ids: Array | None) -> Array:
    """`_attend` with no cache or dropout, whose gradient repeats only the scores."""
    return _forward(q, start, k, v, ids)[0]


def _forward(*inputs: Any) -> tuple[Array, tuple]:
    q, start, k, v, ids = inputs
    out, log_total = _attend(q, start, k, v, ids, None, None)
    return out, (inputs, out, log_total)


def _backward(kept: tuple, dout: Array) -> tuple:
    """The scores are (keys, queries) here, so that no matmul needs them transposed."""
    (q, start, k, v, ids), out, log_total = kept
    shape, rows = q.shape, start + jnp.tile(jnp.arange(q.shape[3]), q.shape[2])
    shared = (out.astype(jnp.float32) * dout).sum(-1, keepdims=True)
    q, dout, log_total, shared = (
        x.reshape(*shape[:2], len(rows), -1) for x in (q, dout, log_total, shared)
    )
    seen = _sees(rows[None], jnp.arange(k.shape[2])[:, None], ids)[:, None]
    weights = jnp.exp(jnp.where(seen, inner(k, q) - log_total.mT, _HIDDEN))
    dscores = (weights * (inner(v, dout) - shared.mT)).astype(q.dtype)
    dq = matmul(k.mT, dscores).mT.reshape(shape)
    dk, dv = matmul(dscores, q), matmul(weights.astype(v.dtype), dout)
    return dq.astype(q.dtype), None, dk.astype(k.dtype), dv.astype(v.dtype), None


_attend_plainly.defvjp(_forward, _backward)
