"""The experts for a few tokens, as in decoding: each choice reads its expert's weights in place.

There is no loop or kernel here on purpose. Inside a scan over layers, XLA would copy all of a
layer's experts to make the operand of one. Slices fuse with the scan's own slice instead.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmodel.config import MLPConfig
from jaxmodel.layers.linear import Weights, einsum
from jaxmodel.layers.mlp import activate
from jaxmodel.layers.streaming import streamed_rows


def are_few(choices: int, experts: int, platform: str) -> bool:
    """Whether reading an expert for each choice beats reading each expert once."""
    return choices <= (min(experts, 16) if platform == "tpu" else 3 * experts)


def apply_directly(
    weights: Weights,
    x: Float[Array, "tokens hidden"],
    experts: Int[Array, "tokens k"],
    gates: Float[Array, "tokens k"],
    config: MLPConfig,
    platform: str,
) -> Float[Array, "tokens hidden"]:
    """The gated sum of each token's experts. The expert after the last means none."""
    count = len(weights["up"])
    chosen = jnp.minimum(experts, count - 1).ravel()
    product = _row_by_row if platform == "tpu" else _in_blocks

    def project(name: str, rows: Array) -> Array:
        y = product(rows, weights[name], chosen)
        return y + weights[f"{name}_bias"][chosen].astype(y.dtype) if config.bias else y

    rows = jnp.repeat(x, experts.shape[1], axis=0)
    y = project("down", activate(lambda name: project(name, rows), config))
    terms = y.reshape(*experts.shape, -1) * gates[..., None]
    return jnp.where(experts[..., None] < count, terms, 0).sum(1).astype(x.dtype)


def _row_by_row(x: Array, weights: Array, chosen: Array) -> Array:
    """A TPU fuses a slice into the matmul that reads it."""
    return jnp.stack([einsum("i,io->o", r, weights[e]) for r, e in zip(x, chosen, strict=True)])


def _in_blocks(x: Array, weights: Array, chosen: Array) -> Array:
    def block(start: int, height: int) -> Array:
        shape = (1, height, weights.shape[2])
        return jax.vmap(
            lambda expert: jax.lax.dynamic_slice(
                weights, (expert, start, 0), shape, allow_negative_indices=False
            )
        )(chosen)[:, 0]

    return streamed_rows(x, block)
