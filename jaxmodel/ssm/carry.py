"""Carrying a state along a sequence: over chunks on one device, and over `cp` between devices."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxmodel.ops.dots import dot, einsum


class Span(NamedTuple):
    """The affine map of a run of tokens on the state: `state * decay + added`."""

    decay: Array
    added: Array

    def apply(self, state: Array) -> Array:
        return state * self.decay + self.added

    def then(self, later: "Span") -> "Span":
        """Both runs, one after the other. This is associative."""
        return Span(self.decay * later.decay, later.apply(self.added))


class MatrixSpan(NamedTuple):
    """A map that also mixes the state's rows, as the delta rule's does: `mix @ state + added`."""

    mix: Array
    added: Array

    def apply(self, state: Array) -> Array:
        return einsum("...mn,...np->...mp", self.mix, state) + self.added

    def then(self, later: "MatrixSpan") -> "MatrixSpan":
        """Both runs, one after the other. This is associative."""
        return MatrixSpan(dot(later.mix, self.mix), later.apply(self.added))


AnySpan = Span | MatrixSpan


def states_after(spans: AnySpan, state: Array, reverse: bool = False) -> Array:
    """The state after each of the consecutive runs on the first axis."""
    return jax.lax.associative_scan(type(spans).then, spans, reverse).apply(state)


def states_around(spans: AnySpan, state: Array, reverse: bool = False) -> tuple[Array, Array]:
    """The state before each run, and the state after them all."""
    after = states_after(spans, state, reverse)
    if reverse:
        return jnp.concatenate([after[1:], state[None]]), after[0]
    return jnp.concatenate([state[None], after[:-1]]), after[-1]


def states_around_shard(span: AnySpan, state: Array, axis: tuple[str, ...]) -> tuple[Array, Array]:
    """Inside `shard_map`: the state before this shard, and the state after the last."""
    before, final = states_around(jax.lax.all_gather(span, axis), state)
    return before[jax.lax.axis_index(axis)], final
