"""Every workaround for XLA's CPU backend. Together they save about 30% of a training step.

Each function computes something ordinary, in a form that this backend runs faster. Only
`ops.matmul` and `ops.sums` call them, and only for a CPU.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxmodel.ops.dots import dot, einsum, precision, tensordot, tensordot_with_tangent

# A weight's gradient.
#
# The backend transposes the left operand of that matmul. Autodiff puts the output's gradient there,
# and the work that fuses into the transpose runs some twenty times slower. So the weight's tangent
# is a primitive whose transpose puts `x` on the left. A `custom_vjp` would rule out `jax.jvp`.


# The checkpoint keeps `x` and `w` themselves for the gradient, in place of copies.
@functools.partial(jax.checkpoint, static_argnums=(2, 3), prevent_cse=False)
def matmul(x: Array, w: Array, axes: int, out: DTypeLike | None) -> Array:
    """`tensordot`, with a weight gradient that runs at the matmul's rate."""
    # Inside `shard_map`, `w` must vary where `x` does, or nothing would sum its gradient.
    w = jnp.where(jax.lax.full_like(x, True, bool, ()), w, w)
    # With more than two axes, the weight would be transposed for the gradient of `x`.
    rows, outputs = x.shape[:-axes], w.shape[axes:]
    x, w = x.reshape(math.prod(rows), -1), w.reshape(-1, math.prod(outputs))
    return tensordot_with_tangent(x, w, 1, out, _weight_tangent).reshape(rows + outputs)


def _weight_tangent(x: Array, dw: Array, axes: int) -> Array:
    return _tangent_p.bind(x, dw)


@jax.jit
def _tangent(x: Array, dw: Array) -> Array:
    return tensordot(x, dw, 1)


@jax.jit
def unfolded_dot(a: Float[Array, "*b k m"], b: Float[Array, "*b k n"]) -> Float[Array, "*b m n"]:
    """`a.mT @ b`. A transpose that is folded into it, before or after, would slow it by a third."""
    barrier = jax.lax.optimization_barrier
    return barrier(jnp.matmul(barrier(a.mT), b.astype(a.dtype), precision=precision(a.dtype)))


def _transpose(dy: Any, x: Array, dw: Any) -> tuple[None, Array | None]:
    return None, None if type(dy) is ad.Zero else unfolded_dot(x, dy)


def _batch(operands: tuple, batch_axes: tuple) -> tuple[Array, int]:
    return jax.vmap(_tangent, tuple(batch_axes))(*operands), 0


_tangent_p = Primitive("cpu_weight_tangent")
_tangent_p.def_impl(_tangent)
_tangent_p.def_abstract_eval(lambda x, dw: _tangent.trace(x, dw).jaxpr.out_avals[0])
mlir.register_lowering(_tangent_p, mlir.lower_fun(_tangent, multiple_results=False))
ad.defjvp(_tangent_p, lambda g, x, dw: _tangent(g, dw), lambda g, x, dw: _tangent(x, g))
ad.primitive_transposes[_tangent_p] = _transpose
batching.primitive_batchers[_tangent_p] = _batch


# Products of a few rows.
#
# The backend copies a slice for a matmul or a sum, but not for elementwise work. Decoding slices
# each layer's weights from a stack, and would spend most of its time on those copies.

STREAMED_FROM = 2**15  # A smaller weight is copied within the CPU's cache, which costs little.
_BLOCKS = 8  # The backend stops fusing at 16.


@functools.partial(jax.jit, static_argnums=2)
def stream_one_row(x: Float[Array, "..."], weight: Float[Array, "..."], axes: int) -> Array:
    """`tensordot` for an `x` of one row, with no copy of the weight."""
    # Only a dynamic slice merges with the stack's own into one that is read at full speed.
    zero = jax.lax.optimization_barrier(jnp.int32(0))

    def block(start: int, height: int) -> Array:
        part = jax.lax.dynamic_slice_in_dim(
            weight, zero + start, height, allow_negative_indices=False
        )
        return part.reshape(1, *part.shape[:axes], -1)

    y = _stream(x.reshape(1, *x.shape[-axes:]), block)
    return y.reshape(x.shape[:-axes] + weight.shape[axes:])


def stream_gathered(
    x: Float[Array, "rows inputs"],
    matrices: Float[Array, "matrices inputs outputs"],
    index: Int[Array, " rows"],
) -> Float[Array, "rows outputs"]:
    """`x[r] @ matrices[index[r]]` for each row, with no copy of a matrix."""

    def block(start: int, height: int) -> Array:
        shape = (1, height, matrices.shape[2])
        return jax.vmap(
            lambda i: jax.lax.dynamic_slice(
                matrices, (i, start, 0), shape, allow_negative_indices=False
            )
        )(index)[:, 0]

    return _stream(x, block)


def _stream(
    x: Float[Array, "rows inputs *more"],
    block: Callable[[int, int], Float[Array, "rows height *more outputs"]],
) -> Float[Array, "rows outputs"]:
    """Each row times its own weight, of which `block(start, height)` gives some inputs.

    An elementwise pass reduces the weights to an eighth, and a matmul with ones adds that up.
    """
    inputs = x.shape[1]
    height = -(-inputs // _BLOCKS)

    def term(first: int) -> Array:
        start = min(first, inputs - height)  # The last block may overlap the one before.
        overlap = [(first - start if axis == 1 else 0, 0) for axis in range(x.ndim)]
        factors = jnp.pad(x[:, first : start + height], overlap)
        return block(start, height).astype(x.dtype).astype(jnp.float32) * factors[..., None]

    terms = map(term, range(0, inputs, height))
    reduced = sum(terms, next(terms))
    reduced = reduced.reshape(len(x), -1, reduced.shape[-1])
    ones = jax.lax.optimization_barrier(jnp.ones(reduced.shape[:2], jnp.float32))
    return jnp.einsum("ri,rio->ro", ones, reduced, precision=precision(ones.dtype)).astype(x.dtype)


# Sums, each as described in `ops.sums`.
#
# The backend runs a matmul several times faster than a reduction.


def sum_over(x: Array, axis: int) -> Array:
    if axis == -1:
        return einsum("...i,i->...", x, jnp.ones(x.shape[-1]))
    return dot(jnp.ones((*x.shape[:-2], 1, x.shape[-2])), x)[..., 0, :]


def spread(x: Array, size: int) -> Array:
    return einsum("...,i->...i", x, jnp.ones(size))


def weighted_sum(x: Array, weights: Array, axis: int) -> Array:
    if axis == -1:
        return einsum("...mn,...n->...m", x, weights)
    return einsum("...m,...mn->...n", weights, x)


def cumsum(x: Array, axis: int, reverse: bool, exclusive: bool) -> Array:
    size = x.shape[axis]
    terms = 1 - jnp.tri(size, k=exclusive - 1) if reverse else jnp.tri(size, k=-exclusive)
    return einsum("...s,ts->...t" if axis == -1 else "...sh,ts->...th", x, terms)


def group_sums(x: Array, size: int) -> Array:
    # The matrix must be a constant: computed on a mesh, it gives wrong results in jaxlib 0.12.1.
    groups = np.arange(x.shape[-1]) // size
    return einsum("...i,ij->...j", x, groups[:, None] == groups)


def materialize(x: Array) -> Array:
    # A product with the identity is the cheapest thing that the backend fuses nothing into.
    identity = jax.lax.optimization_barrier(jnp.eye(len(x)))
    return dot(identity, x.reshape(len(x), -1)).reshape(x.shape)


@jax.custom_jvp
def materialize_gradient(x: Array) -> Array:
    return x


# The backend fuses through a barrier, but not into a conditional.
materialize_gradient.defjvps(
    lambda dx, *_: jax.lax.cond(jax.lax.optimization_barrier(True), jnp.positive, jnp.negative, dx)
)


def scale_channels(x: Array, weight: Array) -> Array:
    # Implicit broadcasting leaves out a batch of one, which makes the gradient 30 times slower.
    return x * jnp.broadcast_to(weight, x.shape)
