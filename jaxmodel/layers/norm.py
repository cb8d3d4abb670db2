"""RMSNorm and LayerNorm."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmodel.config import NormConfig
from jaxmodel.layers.linear import Weights, times


def norm(
    weights: Weights, name: str, x: Float[Array, "... width"], config: NormConfig
) -> Float[Array, "... width"]:
    """Normalise the last axis in float32, with the weights of the norm `name`."""
    y = x.astype(jnp.float32)
    if config.type == "layer":
        y = y - y.mean(-1, keepdims=True)
    scale = weights[f"{name}_scale"].astype(jnp.float32)
    factor = jax.lax.rsqrt(jnp.square(y).mean(-1) + config.eps)
    y = y * jax.lax.broadcast_in_dim(factor, y.shape, range(factor.ndim))
    y = times(y, 1 + scale if config.zero_centered else scale)
    if config.type == "layer":
        y = y + weights[f"{name}_bias"]
    return y.astype(x.dtype)
