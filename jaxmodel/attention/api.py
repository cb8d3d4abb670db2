"""Causal attention: the choice of a kernel, and a cached call's place on a mesh."""

import functools
from types import ModuleType
from typing import NamedTuple

import jax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from jaxmodel.attention import cudnn, reference, xla
from jaxmodel.attention.cache import KVCache, Partial, add_cached, query_order
from jaxmodel.attention.reference import Dropout
from jaxmodel.config.branches.attention import AttentionImplementation
from jaxmodel.ops.kernels import choose, tuning
from jaxmodel.sharding import mesh_sizes, target_platform
from jaxmodel.sharding.shards import on_shards, shard_axes


def causal_attention(
    q: Float[Array, "batch heads seq head_dim"],
    k: Float[Array, "batch kv_heads seq head_dim"],
    v: Float[Array, "batch kv_heads seq value_dim"],
    segment_ids: Int[Array, "batch seq"] | None = None,
    *,
    window: int | None = None,
    cache: KVCache | None = None,
    dropout: Dropout | None = None,
    implementation: AttentionImplementation = "auto",
    mesh: Mesh | None = None,
) -> Float[Array, "batch heads seq value_dim"]:
    """`softmax(q @ k.T + mask) @ v`, for queries that are already scaled.

    A query attends to the keys of its own document up to itself, or to the last `window` of them.
    A row's first document also attends to the `cache`. The mesh's `tp` must divide `kv_heads`.
    """
    platform, length = target_platform(mesh), q.shape[2]
    if window and window >= length and not cache:
        window = None
    limits = {"splash": None, "cudnn": cudnn.limit(q, mesh) if platform == "gpu" else None}
    if window or v.shape[3] != q.shape[3]:
        limits["cudnn"] = "takes neither a window nor latent attention"
    if segment_ids is not None or cache:
        limits["cudnn"] = "takes neither packed documents (data.reset_attention) nor a cache"
    if dropout:
        limits = dict.fromkeys(
            limits, "has no dropout on the attention weights (attention.dropout)"
        )
    slow = ("splash",) if length == 1 else ()  # It would pad the one query to 128.
    tp = mesh_sizes(mesh).tp
    shape = {"heads": q.shape[1] // tp, "kv_heads": k.shape[1] // tp, "head_dim": q.shape[3]}
    shape |= {"packed": int(segment_ids is not None), "cached": int(cache is not None)}
    shape |= {"value_dim": v.shape[3]} if v.shape[3] != q.shape[3] else {}
    shape |= {"window": window} if window else {}
    name, block = choose(
        "attention", platform, q.dtype, implementation, shape=shape, limits=limits, slow=slow
    )
    if name == "reference":
        return reference.attention(q, k, v, segment_ids, cache, dropout, window)
    if name == "cudnn":
        return cudnn.attention(q, k, v, mesh)
    if dropout:
        return xla.general_attention(q, k, v, segment_ids, cache, dropout, mesh, window)
    kernel: ModuleType = xla
    if name == "splash":
        from jaxmodel.attention import splash  # Importing Pallas is slow.

        kernel = splash
    if cache:
        plan = _Plan(kernel, block, tuning(platform).kv_block, window, mesh)
        return _cached(plan, q, k, v, segment_ids, cache)
    return kernel.attention(q, k, v, segment_ids, mesh, block, window)


class _Plan(NamedTuple):
    """How a cached call runs. `block` is for its own keys, and `cache_block` for the cache's."""

    kernel: ModuleType
    block: int | None
    cache_block: int
    window: int | None
    mesh: Mesh | None


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _cached(plan: _Plan, q: Array, k: Array, v: Array, ids: Array | None, cache: KVCache) -> Array:
    batch, heads, length, _ = q.shape
    # Splash masks a cached block by segment ids, which cannot say where a window ends.
    attend = (xla if plan.window else plan.kernel).attend_cached

    def on_shard(own: Partial, q: Array, order: Array, arrays: tuple) -> Array:
        shard = KVCache._make((*arrays, cache.layer))
        return add_cached(attend, plan.cache_block, plan.window, own, q, order, shard)

    rows, head_axes, seq = shard_axes(plan.mesh, batch=batch, heads=heads, seq=length)
    queries, stored = P(rows, head_axes, seq), P(*[None] * (cache.keys.ndim - 4), rows, head_axes)
    specs = (queries, queries, P(rows, seq), (stored, stored, P(rows), P(rows), P(None, head_axes)))
    own = plan.kernel.partial_attention(q, k, v, ids, plan.mesh, plan.block, plan.window)
    order = query_order(ids, (batch, length))
    return on_shards(on_shard, plan.mesh, specs, queries)(own, q, order, cache[:-1])


@_cached.defjvp
def _cached_jvp(plan: _Plan, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """A loop of dynamic length has no gradient, so derivatives score every slot, in XLA."""
    general = functools.partial(
        xla.general_attention, dropout=None, mesh=plan.mesh, window=plan.window
    )
    return _cached(plan, *primals), jax.jvp(general, primals, tangents)[1]
