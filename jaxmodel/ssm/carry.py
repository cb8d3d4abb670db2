"""Carrying a state along a sequence: over chunks on one device, and over `cp` between devices."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float

from jaxmodel.sharding import partition

Tree = TypeVar("Tree")


class Span(NamedTuple):
    """What a run of tokens does to a state: `state * decay + added`."""

    decay: Array
    added: Array

    def apply(self, state: Array) -> Array:
        return state * self.decay + self.added

    def then(self, later: "Span") -> "Span":
        """Both runs, one after the other. This is associative."""
        return Span(self.decay * later.decay, later.apply(self.added))


def states_after(spans: Span, state: Float[Array, "*state"]) -> Float[Array, "runs *state"]:
    """The state after each of the consecutive runs on the first axis."""
    return jax.lax.associative_scan(Span.then, spans).apply(state)


def states_around(spans: Span, state: Float[Array, "*state"]) -> tuple[Array, Array]:
    """The state that enters each run, and the one that leaves the last."""
    after = states_after(spans, state)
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


def on_shards(body: Callable, mesh: Mesh | None, inputs: tuple, outputs: tuple) -> Callable:
    """Run `body` on each device's part of its arguments."""
    if mesh is None or mesh.size == 1:
        return body
    # The check of varying axes rejects Pallas kernels and loops whose carry starts replicated.
    return jax.shard_map(body, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


def to_chunks(tree: Tree, size: int) -> Tree:
    """Arrays of (batch, seq, ...) as (chunks, batch, size, ...), filled up with zeros."""

    def cut(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % size), *[(0, 0)] * (x.ndim - 2)])
        return x.reshape(len(x), -1, size, *x.shape[2:]).swapaxes(0, 1)

    return jax.tree.map(cut, tree)


def from_chunks(tree: Tree, length: int) -> Tree:
    """The inverse of `to_chunks`."""
    return jax.tree.map(
        lambda x: x.swapaxes(0, 1).reshape(x.shape[1], -1, *x.shape[3:])[:, :length], tree
    )
