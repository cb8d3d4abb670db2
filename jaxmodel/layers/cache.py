"""The decoding cache."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int

from jaxmodel.layers.context import StateSpec
from jaxmodel.sharding import sharding


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    """What a module remembers of earlier tokens. A call returns a new one.

    Attributes:
        states: Keys, values, conv inputs and scan states. Their layout is private.
        length: How many real tokens each row has seen.
        start: Where each row's current document began.
        segment: The segment id of that document.
        overflowed: True once any row has passed `max_length`. Results are then NaN.
        rope_lengths: The length that selects each row's rotary table, in place of `max_length`.
    """

    states: Any
    length: Int[Array, " batch"]
    start: Int[Array, " batch"]
    segment: Int[Array, " batch"]
    overflowed: Bool[Array, ""]
    max_length: int = dataclasses.field(metadata={"static": True})
    rope_lengths: Int[Array, " batch"] | None = None


def zero_state(spec: StateSpec, batch_size: int, mesh: Mesh | None, repeats: int = 1) -> Array:
    """One array of an empty cache, stacked if its layer repeats."""
    stacked = repeats > 1
    shape = (repeats,) * stacked + (batch_size, *spec.shape)
    placement = sharding(mesh, (None,) * stacked + ("batch", *spec.axes), shape)
    return jnp.zeros(shape, spec.dtype, device=placement)


def empty_cache(states: Any, batch_size: int, max_length: int, mesh: Mesh | None) -> Cache:
    length, start, segment = (
        zero_state(StateSpec((), (), jnp.int32), batch_size, mesh) for _ in range(3)
    )
    overflowed = jnp.zeros((), bool, device=sharding(mesh, (), ()))
    return Cache(states, length, start, segment, overflowed, max_length)
