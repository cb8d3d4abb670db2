"""Moving rows between tokens and buffers by gathers alone, in the backward pass too."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


class Seating(NamedTuple):
    """Which row of a buffer holds which choice, from both sides. Out of range means none.

    Choices are numbered `token * k + rank`.
    """

    rows: Int[Array, "tokens k"]
    choices: Int[Array, " rows"]


def sort_choices(experts: Int[Array, "tokens k"], count: int) -> tuple[Seating, Array]:
    """Seat the choices by expert, and count each expert's. The expert `count` means none."""
    flat = experts.ravel()
    numbers = jnp.arange(flat.size, dtype=jnp.int32)
    if (count + 1) * flat.size < 2**31:  # Sorting one array is several times faster than two.
        choices = jnp.sort(flat * flat.size + numbers, stable=False) % flat.size
    else:
        choices = jnp.argsort(flat, stable=True)
    rows = jnp.zeros_like(numbers).at[choices].set(numbers, unique_indices=True)
    sizes = (flat[:, None] == jnp.arange(count)).sum(0, dtype=jnp.int32)
    seating = Seating(
        jnp.where(flat < count, rows, flat.size).reshape(experts.shape),
        jnp.where(numbers < sizes.sum(), choices, flat.size),
    )
    return seating, sizes


def take(x: Array, index: Array, fill: int = 0) -> Array:
    """`x[index]`, with `fill` where the index is too large."""
    inside = (index < len(x)).reshape(index.shape + (1,) * (x.ndim - 1))
    return jnp.where(inside, jnp.take(x, index, axis=0, mode="clip"), fill)


def _sum_choices(buffer: Array, seating: Seating, gates: Array | None = None) -> Array:
    """A sum of k gathers, which fuses into one pass with no (tokens, k, hidden) array."""
    terms = (take(buffer, rows).astype(jnp.float32) for rows in seating.rows.T)
    if gates is not None:
        terms = (term * gate[:, None] for term, gate in zip(terms, gates.T, strict=True))
    return sum(terms, next(terms)).astype(buffer.dtype)


@jax.custom_vjp
def spread(x: Float[Array, "tokens hidden"], seating: Seating) -> Float[Array, "rows hidden"]:
    """Copy each token to the rows of its choices. Other rows are zero."""
    return take(x, seating.choices // seating.rows.shape[1])


spread.defvjp(
    lambda x, seating: (spread(x, seating), seating),
    lambda seating, cotangent: (_sum_choices(cotangent, seating), None),
)


@jax.custom_vjp
def combine(
    buffer: Float[Array, "rows hidden"], gates: Float[Array, "tokens k"], seating: Seating
) -> Float[Array, "tokens hidden"]:
    """Add up each token's rows, weighted by its gates."""
    return _sum_choices(buffer, seating, gates)


def _combine_backward(inputs: tuple[Array, Array, Seating], cotangent: Array) -> tuple:
    buffer, gates, seating = inputs
    by_row = spread(cotangent, seating).astype(jnp.float32)
    by_buffer = by_row * take(gates.ravel(), seating.choices)[:, None]
    by_gates = take((by_row * buffer).sum(-1), seating.rows)
    return by_buffer.astype(buffer.dtype), by_gates, None


combine.defvjp(lambda *inputs: (combine(*inputs), inputs), _combine_backward)
