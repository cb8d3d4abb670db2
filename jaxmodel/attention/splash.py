"""Splash attention, JAX's TPU kernel, over a mesh."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxmodel.attention.cache import NEVER, Partial
from jaxmodel.attention.reference import Keys, Queries, SegmentIds
from jaxmodel.ops.padding import pad_to_multiple
from jaxmodel.sharding import mesh_sizes
from jaxmodel.sharding.collectives import gather
from jaxmodel.sharding.explicit import as_auto
from jaxmodel.sharding.shards import shard_axes, with_unit_axes

_LANES = 128
_BLOCK = 512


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
    return _causal(q, k, v, ids, mesh, block or _BLOCK, window, save_residuals=False)


def partial_attention(
    q: Queries,
    k: Keys,
    v: Keys,
    ids: SegmentIds,
    mesh: Mesh | None,
    block: int | None = None,
    window: int | None = None,
) -> Partial:
    """`attention` in a form that cached keys can be merged into. It has no gradient."""
    out, (logsumexp,) = _causal(q, k, v, ids, mesh, block or _BLOCK, window, save_residuals=True)
    return Partial(out, logsumexp[..., None])


def attend_cached(q: Queries, k: Array, v: Array, order: Array, reach: Array) -> Partial:
    """One block of the cache, with no window and on one device; see `cache.add_cached`."""
    length = q.shape[2]
    q, k, v = (pad_to_multiple(x, 2, _LANES) for x in (q, k, v))
    # Only a continuing query and a visible slot have the same id, 1. Padding has 0, then 2.
    continues, visible = (
        pad_to_multiple(x, 1, _LANES).astype(jnp.int32) for x in (order < NEVER, reach > 0)
    )
    mask = splash.FullMask((q.shape[2], k.shape[2]))
    kernel = _kernel(mask, q.shape[1], 1, _BLOCK, save_residuals=True)
    out, (logsumexp,) = jax.vmap(kernel)(q, k, v, splash.SegmentIds(continues, 2 - visible))
    return Partial(out[:, :, :length], logsumexp[:, :, :length, None])


def _kernel(mask: splash.Mask, heads: int, shards: int, block: int, save_residuals: bool) -> Any:
    """The kernel for one row of one device, which has one of the `shards` of the queries."""
    runs = 2 * shards if shards > 1 else 1  # A block must lie within one run of `zigzag`.
    q_block, kv_block = math.gcd(block, mask.shape[0] // runs), math.gcd(block, mask.shape[1])
    blocks: dict[str, Any] = dict.fromkeys(("block_q", "block_kv", "block_kv_compute"), kv_block)
    blocks["block_q"] = q_block
    if not save_residuals:  # Only then is there a backward pass.
        blocks |= dict.fromkeys(("block_q_dkv", "block_q_dq"), q_block)
        blocks |= dict.fromkeys(("block_kv_dkv", "block_kv_dkv_compute", "block_kv_dq"), kv_block)
    with jax.ensure_compile_time_eval():
        return splash.make_splash_mha(
            splash.MultiHeadMask([mask] * heads),
            block_sizes=splash.BlockSizes(**blocks),
            head_shards=1,
            q_seq_shards=shards,
            save_residuals=save_residuals,
        )


def zigzag(length: int, shards: int) -> np.ndarray:
    """The queries in the order in which the shards of `cp` take them, so that all work equally.

    A late query sees more keys. So a shard keeps the first half of its own, and takes the second
    half of its mirror image's: the last shard's for the first, and so on.
    """
    order = np.arange(length, dtype=np.int32).reshape(shards, 2, -1)
    return np.stack([order[:, 0], order[::-1, 1]], 1).ravel()


def _swap_halves(x: Array, axis: int, over: Any) -> Array:
    """Inside `shard_map`, into the order of `zigzag` or back."""
    if not over:
        return x
    count, (kept, sent) = jax.lax.axis_size(over), jnp.split(x, 2, axis)
    mirrored = jax.lax.ppermute(sent, over, [(i, count - 1 - i) for i in range(count)])
    return jnp.concatenate([kept, mirrored], axis)


def causal_kernel(
    length: int,
    heads: int,
    shards: int,
    block: int,
    save_residuals: bool,
    window: int | None = None,
) -> Any:
    """The kernel for causal queries in the order of `zigzag`. It skips masked blocks."""
    shape = (length, length)
    mask = splash.LocalMask(shape, (window - 1, 0), 0) if window else splash.CausalMask(shape)
    mask.q_sequence = zigzag(length, shards)
    return _kernel(mask, heads, shards, block, save_residuals)


def _causal(
    q: Array,
    k: Array,
    v: Array,
    ids: Array | None,
    mesh: Mesh | None,
    block: int,
    window: int | None,
    save_residuals: bool,
) -> Any:
    sizes, length = mesh_sizes(mesh), q.shape[2]
    multiple = _LANES * (2 * sizes.cp if sizes.cp > 1 else 1)
    # Padding at the end is invisible to causal queries.
    q, k, v = (pad_to_multiple(x, 2, multiple) for x in (q, k, v))
    ids = None if ids is None else pad_to_multiple(ids, 1, multiple, mode="edge")
    kernel = causal_kernel(
        q.shape[2], q.shape[1] // sizes.tp, sizes.cp, block, save_residuals, window
    )
    batch, _, seq = spec = shard_axes(mesh, batch=len(q), heads=q.shape[1], seq=q.shape[2])

    def on_shard(kernel: Callable, q: Array, k: Array, v: Array, ids: Any) -> Any:
        if ids is not None:
            ids = splash.SegmentIds(_swap_halves(ids, 1, seq), gather(ids, seq, 1))
        out = jax.vmap(kernel)(_swap_halves(q, 2, seq), gather(k, seq, 2), gather(v, seq, 2), ids)
        return jax.tree.map(lambda x: _swap_halves(x, 2, seq), out)

    run: Callable = on_shard
    if mesh:
        mesh = as_auto(mesh)
        masks = kernel.manual_sharding_spec(NamedSharding(mesh, PartitionSpec(None, seq)))
        inputs = (masks, *with_unit_axes(mesh, (spec, spec, spec, PartitionSpec(batch, seq))))
        run = jax.shard_map(on_shard, mesh=mesh, in_specs=inputs, out_specs=spec, check_vma=False)
    return jax.tree.map(lambda x: x[:, :, :length], run(kernel, q, k, v, ids))
