"""Splash attention, JAX's TPU kernel, over a mesh."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from jaxmodel.sharding import mesh_sizes, partition

_LANES = 128
_BLOCK = 512


def splash_attention(
    q: Float[Array, "batch heads seq head_dim"],
    k: Float[Array, "batch kv_heads seq head_dim"],
    v: Float[Array, "batch kv_heads seq head_dim"],
    segment_ids: Int[Array, "batch seq"] | None,
    mesh: Mesh | None,
) -> Float[Array, "batch heads seq head_dim"]:
    """Causal attention of scaled queries. Under `cp`, each shard gathers the keys and values."""
    sizes, length = mesh_sizes(mesh), q.shape[2]
    # Padding at the end is invisible to causal queries.
    extra = -length % (_LANES * sizes.cp)
    q, k, v = (jnp.pad(x, ((0, 0), (0, 0), (0, extra), (0, 0))) for x in (q, k, v))
    ids = None
    if segment_ids is not None:
        ids = splash.SegmentIds(*[jnp.pad(segment_ids, ((0, 0), (0, extra)), mode="edge")] * 2)
    padded = length + extra
    block = math.gcd(_BLOCK, padded // sizes.cp)
    names = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
    blocks: dict[str, Any] = {f"block_{name}": block for name in names}
    with jax.ensure_compile_time_eval():
        kernel = splash.make_splash_mha(
            splash.MultiHeadMask([splash.CausalMask((padded, padded))] * (q.shape[1] // sizes.tp)),
            block_sizes=splash.BlockSizes(**blocks),
            head_shards=1,
            q_seq_shards=sizes.cp,
        )

    def local(kernel: Callable, *arrays: Any) -> Array:
        return jax.vmap(kernel)(*arrays)

    if mesh is None:
        return local(kernel, q, k, v, ids)[:, :, :length]
    batch, heads, seq, _ = queries = partition(mesh, ("batch", "heads", "seq", None), q.shape)
    keys = PartitionSpec(batch, heads)
    specs = (
        kernel.manual_sharding_spec(NamedSharding(mesh, PartitionSpec(None, seq))),
        queries,
        keys,
        keys,
        ids and splash.SegmentIds._make((PartitionSpec(batch, seq), PartitionSpec(batch))),
    )
    sharded = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=queries, check_vma=False)
    return sharded(kernel, q, k, v, ids)[:, :, :length]
