"""The rotation of queries and keys."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmodel.config import RopeConfig
from jaxmodel.errors import InputError
from jaxmodel.layers.linear import scaled


def apply_rope(
    x: Float[Array, "batch seq heads head_dim"],
    positions: Int[Array, "#batch seq"],
    rope: RopeConfig,
    *,
    seq_len: int = 0,
) -> Float[Array, "batch seq heads head_dim"]:
    """Turn pair i of each head by `position * frequency[i]`, in float32.

    `seq_len` selects longrope's factors and the dynamic base. It is never read from `positions`,
    so that a cached key stays valid; by default it is within the original length.
    """
    if x.ndim != 4 or positions.shape not in (x.shape[:2], (1, x.shape[1]), x.shape[1:2]):
        raise InputError(
            "x must be (batch, seq, heads, head_dim) and positions (batch, seq), "
            f"not {x.shape} and {positions.shape}"
        )
    frequencies, magnitude = rope.table(x.shape[-1], seq_len)
    width = 2 * len(frequencies)
    angles = jnp.asarray(positions, jnp.float32)[..., None, None] * frequencies
    cos, sin = scaled(jnp.cos(angles), magnitude), scaled(jnp.sin(angles), magnitude)
    pairs = jnp.asarray(x[..., :width], jnp.float32)
    a, b = (pairs[..., 0::2], pairs[..., 1::2]) if rope.interleaved else jnp.split(pairs, 2, -1)
    turned = jnp.stack([a * cos - b * sin, b * cos + a * sin], -1 if rope.interleaved else -2)
    turned = turned.reshape(pairs.shape).astype(x.dtype)
    return turned if width == x.shape[-1] else jnp.concatenate([turned, x[..., width:]], -1)
