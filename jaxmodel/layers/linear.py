"""Matmuls. In float32 they run at full precision on every backend."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxmodel.sharding import constrain, mesh_sizes

Weights = Mapping[str, Array]


def precision(dtype: DTypeLike) -> jax.lax.Precision | None:
    """The matmul precision for operands of this type."""
    return jax.lax.Precision.HIGHEST if jnp.dtype(dtype).itemsize >= 4 else None


def einsum(
    subscripts: str, a: Float[Array, "..."], b: Float[Array, "..."], out: DTypeLike | None = None
) -> Float[Array, "..."]:
    """Multiply in the type of `a`, and return that type or `out`."""
    return jnp.einsum(
        subscripts, a, b.astype(a.dtype), precision=precision(a.dtype), preferred_element_type=out
    )


def linear(
    weights: Weights, name: str, x: Float[Array, "..."], *, axes: int = 1
) -> Float[Array, "..."]:
    """Contract the last `axes` of `x` with the weight `name`, and add its bias if it has one."""
    y = jnp.tensordot(x, weights[name].astype(x.dtype), axes, precision=precision(x.dtype))
    bias = weights.get(f"{name}_bias")
    return y if bias is None else y + bias.astype(y.dtype)


def scaled(x: Float[Array, "..."], factor: float) -> Float[Array, "..."]:
    return x if factor == 1 else x * factor


def linear_out(
    weights: Weights, name: str, x: Float[Array, "batch seq ..."], mesh: Mesh | None
) -> Float[Array, "batch seq hidden"]:
    """A branch's last `linear`, over all channels of `x`, which tp may cut."""
    y = linear(weights, name, x, axes=x.ndim - 2)
    # Asked to go straight to the residual's cut over (cp, tp), XLA gathers the whole sequence.
    return constrain(y, mesh, ("batch", "seq", None)) if mesh_sizes(mesh).cp > 1 else y
