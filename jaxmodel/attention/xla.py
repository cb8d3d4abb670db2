"""Attention in plain XLA, a block of queries at a time, so that memory is linear in the length."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float

from jaxmodel.attention.blocks import keys_before, over_blocks
from jaxmodel.attention.cache import KVCache, Partial, query_order
from jaxmodel.attention.reference import Dropout, Keys, Queries, SegmentIds
from jaxmodel.ops.dots import dot, einsum, inner
from jaxmodel.ops.sums import sum_of_outers, sum_over
from jaxmodel.sharding import constrain, target_platform
from jaxmodel.sharding.collectives import gather
from jaxmodel.sharding.shards import on_shards, shard_axes

_BLOCK = 128
_MASKED = -1e30

QueryBlock = Float[Array, "batch kv_heads group block head_dim"]


def attention(
    q: Queries,
    k: Keys,
    v: Keys,
    ids: SegmentIds,
    mesh: Mesh | None,
    block: int | None = None,
    window: int | None = None,
) -> Queries:
    """Causal attention of scaled queries. Under `cp`, each shard gathers the keys and values."""
    attend = functools.partial(_attend_block, target_platform(mesh), window)
    return _sharded(attend, block or _BLOCK, window, q, k, v, ids, mesh)


def partial_attention(
    q: Queries,
    k: Keys,
    v: Keys,
    ids: SegmentIds,
    mesh: Mesh | None,
    block: int | None = None,
    window: int | None = None,
) -> Partial:
    """`attention` in a form that cached keys can be merged into."""
    attend = functools.partial(_causal_softmax, window)
    return _sharded(attend, block or _BLOCK, window, q, k, v, ids, mesh)


def attend_cached(q: Queries, k: Array, v: Array, order: Array, reach: Array) -> Partial:
    """One block of the cache; see `cache.add_cached`."""
    grouped = q.reshape(*k.shape[:2], -1, *q.shape[2:])
    partial = _softmax(grouped, k, v, order[:, :, None] < reach[:, None])
    return jax.tree.map(lambda x: x.reshape(*q.shape[:3], -1), partial)


def general_attention(
    q: Queries,
    k: Keys,
    v: Keys,
    ids: SegmentIds,
    cache: KVCache | None,
    dropout: Dropout | None,
    mesh: Mesh | None,
    window: int | None = None,
) -> Queries:
    """`attention` with dropout, or with a cache that gradients reach. It scores every slot."""
    cached, order = (
        cache and cache.read(0, cache.slots, window),
        query_order(ids, (len(q), q.shape[2])),
    )

    @jax.checkpoint
    def attend(q: QueryBlock, start: Array, first: Array, k: Array, v: Array, ids: Any) -> Array:
        def drop(part: int) -> Callable[[Array], Array] | None:
            return (lambda weights: dropout(weights, 2 * start + part)) if dropout else None

        total = _causal_softmax(window, q, start, first, k, v, ids, drop(0))
        if cached:
            keys, values, reach = cached
            own = jnp.take(order, start + jnp.arange(q.shape[3]), axis=1, mode="clip")
            total = total.merge(_softmax(q, keys, values, own[..., None] < reach[:, None], drop(1)))
        return total.out.astype(q.dtype)

    # Outside shard_map, so that dropout draws the same bits on every mesh.
    q, k, v = (constrain(x, mesh, ("batch", "heads", None, None)) for x in (q, k, v))
    return over_blocks(attend, _BLOCK, window, q, k, v, ids)


def _sharded(
    attend: Callable,
    block: int,
    window: int | None,
    q: Queries,
    k: Keys,
    v: Keys,
    ids: SegmentIds,
    mesh: Mesh | None,
) -> Any:
    rows, heads, seq = shard_axes(mesh, batch=len(q), heads=q.shape[1], seq=q.shape[2])

    def on_shard(q: Array, k: Array, v: Array, ids: Array | None) -> Any:
        offset = jax.lax.axis_index(seq) * q.shape[2] if seq else None
        k, v = gather(k, seq, 2), gather(v, seq, 2)
        return over_blocks(attend, block, window, q, k, v, ids, offset)

    spec = P(rows, heads, seq)
    return on_shards(on_shard, mesh, (spec, spec, spec, P(rows)), spec)(q, k, v, ids)


def _softmax(
    q: QueryBlock,
    k: Array,
    v: Array,
    mask: Bool[Array, "#batch block keys"],
    drop: Callable[[Array], Array] | None = None,
) -> Partial:
    scores = jnp.where(mask[:, None, None], einsum("bhgqd,bhkd->bhgqk", q, k, jnp.float32), _MASKED)
    peak = jax.lax.stop_gradient(scores).max(-1, keepdims=True)
    weights = jnp.exp(scores - peak)
    total = weights.sum(-1, keepdims=True)
    weights = drop(weights) if drop else weights
    out = einsum("bhgqk,bhkd->bhgqd", weights.astype(q.dtype), v, jnp.float32)
    return Partial(out / total, peak + jnp.log(total))


def _causal_softmax(
    window: int | None,
    q: QueryBlock,
    start: Array,
    first: Array | int,
    k: Array,
    v: Array,
    ids: Array | None,
    drop: Callable[[Array], Array] | None = None,
) -> Partial:
    size, start = q.shape[3], start - first
    first, k, v, ids = keys_before(start + size, window and window + size, k, v, ids)
    rows = start - first + jnp.arange(size)
    return _softmax(q, k, v, _mask(rows[:, None], jnp.arange(k.shape[2])[None], ids, window), drop)


def _mask(
    queries: Array, keys: Array, ids: Array | None, window: int | None
) -> Bool[Array, "#batch _ _"]:
    """Whether the queries at some indices attend to the keys at others. The two broadcast."""
    near = (keys <= queries) & (queries - keys < window) if window else keys <= queries
    if ids is None:
        return near[None]
    own, other = (jnp.take(ids, at, axis=1, mode="clip") for at in (queries, keys))
    return near & (own == other)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend_block(platform: str, window: int | None, *inputs: Any) -> Array:
    """As in flash attention, the backward pass recomputes the scores from the logsumexp."""
    return _forward(platform, window, *inputs)[0]


def _forward(platform: str, window: int | None, *inputs: Any) -> tuple[Array, tuple]:
    out, logsumexp = _causal_softmax(window, *inputs)
    out = out.astype(inputs[0].dtype)
    return out, (inputs, out, logsumexp)


def _backward(platform: str, window: int | None, residuals: tuple, dout: Array) -> tuple:
    """The scores are (keys, queries) here, so that no matmul needs them transposed."""
    (q, start, first, *given), out, logsumexp = residuals
    size, start = q.shape[3], start - first
    first, k, v, ids = keys_before(start + size, window and window + size, *given)
    shape, rows = q.shape, start - first + jnp.tile(jnp.arange(q.shape[3]), q.shape[2])
    delta = sum_over(out.astype(jnp.float32) * dout, -1, platform)
    q, dout, logsumexp, delta = (
        x.reshape(*shape[:2], len(rows), -1) for x in (q, dout, logsumexp, delta)
    )
    mask = _mask(rows[None], jnp.arange(k.shape[2])[:, None], ids, window)[:, None]
    weights = jnp.exp(jnp.where(mask, inner(k, q) - logsumexp.mT, _MASKED))
    dscores = (weights * (inner(v, dout) - delta.mT)).astype(q.dtype)
    dq = sum_of_outers(k, dscores, platform).mT.reshape(shape)
    dk, dv = dot(dscores, q), dot(weights.astype(v.dtype), dout)
    dk, dv = (
        jax.lax.dynamic_update_slice_in_dim(jnp.zeros_like(x), dx.astype(x.dtype), first, 2)
        for x, dx in zip(given[:2], (dk, dv), strict=True)
    )
    return dq.astype(q.dtype), None, None, dk, dv, None


_attend_block.defvjp(_forward, _backward)
