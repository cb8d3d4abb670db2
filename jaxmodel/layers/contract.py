"""The product of rows and a weight, with a gradient that a CPU computes at the matmul's rate.

For the weight's gradient, XLA's CPU backend transposes the left operand. Autodiff puts the output's
gradient there, and the work that fuses into that transpose runs some twenty times slower.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float


def precision(dtype: DTypeLike) -> jax.lax.Precision | None:
    """The matmul precision for operands of this type."""
    return jax.lax.Precision.HIGHEST if jnp.dtype(dtype).itemsize >= 4 else None


def contract(
    x: Float[Array, "..."], w: Float[Array, "..."], axes: int = 1, out: DTypeLike | None = None
) -> Float[Array, "..."]:
    """The last `axes` of `x` times the first of `w`, in the type of `x`. Returns that or `out`."""
    # Inside `shard_map`, `w` must vary where `x` does, or nothing would sum its gradient.
    return _contract(x, jnp.where(jax.lax.full_like(x, True, bool, ()), w, w), axes, out)


def _product(a: Array, b: Array, axes: Any, out: DTypeLike | None = None) -> Array:
    return jnp.tensordot(
        a, b.astype(a.dtype), axes, precision=precision(a.dtype), preferred_element_type=out
    )


def _forward(x: Array, w: Array, axes: int, out: DTypeLike | None) -> tuple[Array, tuple]:
    return _product(x, w, axes, out), (x, w)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _backward(axes: int, out: DTypeLike | None, inputs: tuple, dy: Array) -> tuple[Array, Array]:
    x, w = inputs
    rows, dy = x.ndim - axes, dy.astype(x.dtype)
    dx = _product(dy, w, (tuple(range(rows, dy.ndim)), tuple(range(axes, w.ndim))))
    # Folded back into the matmul, the transpose would send it to a slower CPU kernel.
    columns = jax.lax.platform_dependent(
        x.transpose(*range(rows, x.ndim), *range(rows)),
        cpu=jax.lax.optimization_barrier,
        default=lambda x: x,
    )
    return dx, _product(columns, dy, rows, w.dtype)


_contract = jax.custom_vjp(_product, nondiff_argnums=(2, 3))
_contract.defvjp(_forward, _backward)
