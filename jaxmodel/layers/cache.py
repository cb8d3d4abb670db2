"""The decoding cache."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int

from jaxmodel.layers.context import StateSpec
from jaxmodel.layers.parameters import require_room
from jaxmodel.sharding import sharding
from jaxmodel.support.errors import InputError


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


def empty_cache(specs: Any, batch_size: int, max_length: int, mesh: Mesh | None) -> Cache:
    """A cache of zeros, from a tree of `StateSpec`s."""
    if batch_size < 1 or max_length < 1:
        raise InputError(
            f"batch_size ({batch_size}) and max_length ({max_length}) must be at least 1"
        )

    def zeros(spec: StateSpec) -> Array:
        shape = _shape(spec, batch_size)
        placement = sharding(mesh, (None,) * (spec.repeats > 1) + ("batch", *spec.axes), shape)
        return jnp.zeros(shape, spec.dtype, device=placement)

    leaves = jax.tree.leaves(specs)
    row = sum(s.repeats * math.prod(s.shape) * jnp.dtype(s.dtype).itemsize for s in leaves)
    require_room(batch_size * row, mesh, f"a cache of {batch_size} x {max_length} tokens")
    length, start, segment = (zeros(StateSpec((), (), jnp.int32)) for _ in range(3))
    overflowed = jnp.zeros((), bool, device=sharding(mesh, (), ()))
    return Cache(jax.tree.map(zeros, specs), length, start, segment, overflowed, max_length)


def require_match(cache: Cache, specs: Any) -> None:
    """Refuse a cache that was not made from this tree of `StateSpec`s."""
    wanted = jax.tree.map(lambda spec: _shape(spec, len(cache.length)), specs)
    if jax.tree.map(jnp.shape, cache.states) != wanted:
        raise InputError(
            "the cache is another module's; make one with this module's init_cache or, for draft, "
            "init_draft_cache"
        )


def _shape(spec: StateSpec, batch_size: int) -> tuple[int, ...]:
    return (spec.repeats,) * (spec.repeats > 1) + (batch_size, *spec.shape)
