"""The choice of an attention kernel for the platform being compiled for."""

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from jaxmodel.attention.blocked import blocked_attention
from jaxmodel.sharding import partition, target_platform


def causal_attention(
    q: Float[Array, "batch heads seq head_dim"],
    k: Float[Array, "batch kv_heads seq head_dim"],
    v: Float[Array, "batch kv_heads seq head_dim"],
    segment_ids: Int[Array, "batch seq"] | None,
    mesh: Mesh | None,
) -> Float[Array, "batch heads seq head_dim"]:
    """Attention of scaled queries over a whole sequence. `tp` must divide `kv_heads`."""
    # The fused kernels multiply in 16 bits, which float32 promises not to do.
    platform = target_platform(mesh) if q.dtype.itemsize == 2 else "other"
    if platform == "tpu" and q.dtype == jnp.bfloat16:
        from jaxmodel.attention.splash import splash_attention

        return splash_attention(q, k, v, segment_ids, mesh)

    def local(q: Array, k: Array, v: Array, ids: Array | None) -> Array:
        if q.shape[2] < k.shape[2]:
            return blocked_attention(q, k, v, ids, offset=jax.lax.axis_index("cp") * q.shape[2])
        if platform == "gpu" and ids is None and _suits_cudnn(q, mesh):
            q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
            fused = jax.nn.dot_product_attention
            return fused(q, k, v, scale=1.0, is_causal=True, implementation="cudnn").swapaxes(1, 2)
        return blocked_attention(q, k, v, ids)

    if mesh is None:
        return local(q, k, v, segment_ids)
    batch, heads, _, _ = queries = partition(mesh, ("batch", "heads", "seq", None), q.shape)
    keys = PartitionSpec(batch, heads)
    specs = (queries, keys, keys, PartitionSpec(batch))
    sharded = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=queries, check_vma=False)
    return sharded(q, k, v, segment_ids)


def _suits_cudnn(q: Array, mesh: Mesh | None) -> bool:
    """cuDNN's flash attention needs Ampere or later, and heads of 8 to 128 in steps of 8."""
    device = mesh.devices.flat[0] if mesh else jax.devices()[0]
    if "nvidia" not in device.device_kind.lower():
        return False
    length, width = q.shape[2:]
    return float(device.compute_capability) >= 8 and width in range(8, 129, 8) and length % 2 == 0
