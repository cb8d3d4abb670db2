"""Matmuls. In float32 they run at full precision on every backend."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxmodel.layers.contract import contract, precision
from jaxmodel.layers.streaming import contract_row
from jaxmodel.sharding import constrain, mesh_sizes

Weights = Mapping[str, Array]

_STREAMED_FROM = 2**15  # Fewer weights are copied within the cache, which costs little.


def einsum(
    subscripts: str, a: Float[Array, "..."], b: Float[Array, "..."], out: DTypeLike | None = None
) -> Float[Array, "..."]:
    """Multiply in the type of `a`, and return that type or `out`."""
    return jnp.einsum(
        subscripts, a, b.astype(a.dtype), precision=precision(a.dtype), preferred_element_type=out
    )


def matmul(a: Float[Array, "*b m k"], b: Float[Array, "*b k n"]) -> Float[Array, "*b m n"]:
    """`a @ b` in the type of `a`, summed in float32. Unlike `einsum`, it never swaps the two."""
    return _dot(a, b, b.ndim - 2)


def inner(a: Float[Array, "*b m k"], b: Float[Array, "*b n k"]) -> Float[Array, "*b m n"]:
    """`matmul(a, b.mT)`, without making the transpose."""
    return _dot(a, b, b.ndim - 1)


def _dot(a: Array, b: Array, b_axis: int) -> Array:
    rows = tuple(range(a.ndim - 2))
    axes = ((a.ndim - 1,), (b_axis,)), (rows, rows)
    return jax.lax.dot_general(a, b.astype(a.dtype), axes, precision(a.dtype), jnp.float32)


def linear(
    weights: Weights, name: str, x: Float[Array, "..."], *, axes: int = 1
) -> Float[Array, "..."]:
    """Contract the last `axes` of `x` with the weight `name`, and add its bias if it has one."""
    weight = weights[name]
    if math.prod(x.shape[:-axes]) == 1 and weight.size >= _STREAMED_FROM:
        y = contract_row(x, weight, axes)
    else:
        y = contract(x, weight.astype(x.dtype), axes)
    bias = weights.get(f"{name}_bias")
    return y if bias is None else y + bias.astype(y.dtype)


def scaled(x: Float[Array, "..."], factor: float) -> Float[Array, "..."]:
    return x if factor == 1 else x * factor


def times(x: Float[Array, "*shape"], weight: Float[Array, "..."]) -> Float[Array, "*shape"]:
    """`x * weight`, whose gradient sums over all the rows at once.

    Implicit broadcasting leaves out a batch of one, which makes a CPU's sum 30 times slower.
    """
    return x * jnp.broadcast_to(weight, x.shape)


def linear_out(
    weights: Weights, name: str, x: Float[Array, "batch seq ..."], mesh: Mesh | None
) -> Float[Array, "batch seq hidden"]:
    """A branch's last `linear`, over all channels of `x`, which tp may cut."""
    y = linear(weights, name, x, axes=x.ndim - 2)
    # Asked to go straight to the residual's cut over (cp, tp), XLA gathers the whole sequence.
    return constrain(y, mesh, ("batch", "seq", None)) if mesh_sizes(mesh).cp > 1 else y
