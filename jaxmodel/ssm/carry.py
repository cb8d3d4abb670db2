"""Carrying a state along a sequence: over chunks on one device, and over `cp` between devices."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array

from jaxmodel.sharding import partition


class Span(NamedTuple):
    """What a run of tokens does to a state: `state * decay + added`."""

    decay: Array
    added: Array

    def apply(self, state: Array) -> Array:
        return state * self.decay + self.added

    def then(self, later: "Span") -> "Span":
        """Both runs, one after the other. This is associative."""
        return Span(self.decay * later.decay, later.apply(self.added))


def states_after(spans: Span, state: Array, reverse: bool = False) -> Array:
    """The state after each of the consecutive runs on the first axis."""
    return jax.lax.associative_scan(Span.then, spans, reverse).apply(state)


def states_around(spans: Span, state: Array, reverse: bool = False) -> tuple[Array, Array]:
    """The state that enters each run, and the one that leaves them all."""
    after = states_after(spans, state, reverse)
    if reverse:
        return jnp.concatenate([after[1:], state[None]]), after[0]
    return jnp.concatenate([state[None], after[:-1]]), after[-1]


def states_around_shard(span: Span, state: Array, axis: tuple[str, ...]) -> tuple[Array, Array]:
    """Inside `shard_map`: the state that enters this shard, and the one that leaves the last."""
    entering, final = states_around(jax.lax.all_gather(span, axis), state)
    return entering[jax.lax.axis_index(axis)], final


def cuts(mesh: Mesh | None, **sizes: int) -> PartitionSpec:
    """The mesh axes that cut each of these logical axes, or None for one that stays whole."""
    if mesh is None:
        return PartitionSpec(*[None] * len(sizes))
    return partition(mesh, tuple(sizes), tuple(sizes.values()))


def shard_count(mesh: Mesh | None, cut: str | tuple[str, ...] | None) -> int:
    """Into how many parts one entry of `cuts` divides its axis."""
    return math.prod(mesh.shape[axis] for axis in _axes(cut)) if mesh else 1


def _axes(cut: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (cut,) if isinstance(cut, str) else cut or ()


def on_shards(body: Callable, mesh: Mesh | None, inputs: tuple, outputs: tuple) -> Callable:
    """Run `body` on each device's part of its arguments."""
    if mesh is None or mesh.size == 1:
        return body
    # A gradient is summed over every axis that its spec leaves out, even an axis of one device.
    idle = tuple(axis for axis, size in mesh.shape.items() if size == 1)
    inputs = jax.tree.map(lambda spec: PartitionSpec(_axes(spec[0]) + idle, *spec[1:]), inputs)
    # The check of varying axes rejects Pallas kernels and loops whose carry starts replicated.
    return jax.shard_map(body, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
