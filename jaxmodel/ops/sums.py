"""Sums, which a CPU runs in the forms of `ops.cpu`, and every other platform as reductions."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmodel.ops import cpu
from jaxmodel.ops.dots import dot
from jaxmodel.ops.kernels import choose

Axis = Literal[-1, -2]


def _on_cpu(x: Array, platform: str) -> bool:
    return choose("sum", platform, x.dtype).name == "cpu"


def sum_over(x: Float[Array, "..."], axis: Axis, platform: str) -> Float[Array, "..."]:
    """`x.sum(axis)`."""
    return cpu.sum_over(x, axis) if _on_cpu(x, platform) else x.sum(axis)


def spread(x: Float[Array, "*b"], size: int, platform: str) -> Float[Array, "*b size"]:
    """`x` repeated along a new last axis, with `sum_over` as its gradient."""
    return (
        cpu.spread(x, size)
        if _on_cpu(x, platform)
        else jnp.broadcast_to(x[..., None], (*x.shape, size))
    )


def weighted_sum(
    x: Float[Array, "*b m n"], weights: Float[Array, "*b _"], axis: Axis, platform: str
) -> Float[Array, "*b _"]:
    """The sum over one of the last two axes, with a weight for each of its entries."""
    if _on_cpu(x, platform):
        return cpu.weighted_sum(x, weights, axis)
    return (x * jnp.expand_dims(weights, -2 if axis == -1 else -1)).sum(axis)


def sum_of_outers(
    a: Float[Array, "*b k m"], b: Float[Array, "*b k n"], platform: str
) -> Float[Array, "*b m n"]:
    """`a.mT @ b`, in the type of `a`."""
    return cpu.unfolded_dot(a, b) if _on_cpu(a, platform) else dot(a.mT, b).astype(a.dtype)


def cumsum(
    x: Float[Array, "..."],
    axis: Axis,
    platform: str,
    *,
    reverse: bool = False,
    exclusive: bool = False,
) -> Float[Array, "..."]:
    """The running sum along a short axis. An `exclusive` one leaves each entry out of its own."""
    if _on_cpu(x, platform):
        return cpu.cumsum(x, axis, reverse, exclusive)
    if exclusive:
        shift = [(0, 0, 0)] * x.ndim
        shift[axis] = (-1, 1, 0) if reverse else (1, -1, 0)
        x = jax.lax.pad(x, jnp.zeros((), x.dtype), shift)
    return jax.lax.cumsum(x, x.ndim + axis, reverse)


def group_sums(x: Float[Array, "*b n"], size: int, platform: str) -> Float[Array, "*b n"]:
    """Each entry replaced by the sum of its group of `size` neighbours."""
    if _on_cpu(x, platform):
        return cpu.group_sums(x, size)
    return jnp.repeat(x.reshape(*x.shape[:-1], -1, size).sum(-1), size, axis=-1)


def materialize(x: Float[Array, "few ..."], platform: str) -> Float[Array, "few ..."]:
    """A small float32 `x`, in memory of its own.

    On a CPU, a loop that slices several weights from their stacks is not vectorised.
    """
    return cpu.materialize(x) if _on_cpu(x, platform) else x


def materialize_gradient(x: Float[Array, "*shape"], platform: str) -> Float[Array, "*shape"]:
    """`x`, whose gradient is computed once, into memory of its own.

    Where a frozen weight leaves that gradient one reader, a CPU computes it again at each read.
    """
    return cpu.materialize_gradient(x) if _on_cpu(x, platform) else x


def scale_channels(
    x: Float[Array, "*shape"], weight: Float[Array, "..."], platform: str
) -> Float[Array, "*shape"]:
    """`x * weight`, where the weight's gradient is a sum over the rows."""
    return cpu.scale_channels(x, weight) if _on_cpu(x, platform) else x * weight
