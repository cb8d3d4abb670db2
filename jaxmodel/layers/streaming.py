"""Products for a few rows on a CPU, which read the weights where they lie.

XLA's CPU backend copies a slice for a matmul or a sum, but not for elementwise work. Decoding
slices each layer's weights from a stack, and would spend most of its time on those copies.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmodel.layers.contract import contract, precision

_BLOCKS = 8  # XLA's CPU backend stops fusing at 16.


def streamed_rows(
    x: Float[Array, "rows inputs *more"],
    block: Callable[[int, int], Float[Array, "rows height *more outputs"]],
) -> Float[Array, "rows outputs"]:
    """Each row times its own weight, of which `block(start, height)` gives some inputs.

    An elementwise pass folds the weights to an eighth, and a matmul with ones adds that up.
    """
    inputs = x.shape[1]
    height = -(-inputs // _BLOCKS)

    def term(first: int) -> Array:
        start = min(first, inputs - height)  # The last block may overlap the one before.
        overlap = [(first - start if axis == 1 else 0, 0) for axis in range(x.ndim)]
        factors = jnp.pad(x[:, first : start + height], overlap)
        return block(start, height).astype(x.dtype).astype(jnp.float32) * factors[..., None]

    terms = map(term, range(0, inputs, height))
    folded = sum(terms, next(terms))
    folded = folded.reshape(len(x), -1, folded.shape[-1])
    ones = jax.lax.optimization_barrier(jnp.ones(folded.shape[:2], jnp.float32))
    return jnp.einsum("ri,rio->ro", ones, folded, precision=precision(ones.dtype)).astype(x.dtype)


@functools.partial(jax.jit, static_argnums=2)
def contract_row(x: Float[Array, "..."], weight: Float[Array, "..."], axes: int) -> Array:
    """`contract` for an `x` of one row."""

    def streamed() -> Array:
        # Only a dynamic slice merges with the stack's own into one that is read at full speed.
        zero = jax.lax.optimization_barrier(jnp.int32(0))

        def block(start: int, height: int) -> Array:
            part = jax.lax.dynamic_slice_in_dim(
                weight, zero + start, height, allow_negative_indices=False
            )
            return part.reshape(1, *part.shape[:axes], -1)

        y = streamed_rows(x.reshape(1, *x.shape[-axes:]), block)
        return y.reshape(x.shape[:-axes] + weight.shape[axes:])

    return jax.lax.platform_dependent(
        cpu=streamed, default=lambda: contract(x, weight.astype(x.dtype), axes)
    )
