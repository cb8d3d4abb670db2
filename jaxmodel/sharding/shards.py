"""Running a function on each device's shard of its arguments."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jaxmodel.sharding.axes import partition
from jaxmodel.sharding.explicit import as_auto

ShardAxes = str | tuple[str, ...] | None
"""One entry of a `PartitionSpec`: the mesh axes that shard one axis of an array."""


def shard_axes(mesh: Mesh | None, **sizes: int) -> PartitionSpec:
    """The mesh axes that shard each of these logical axes, or None for a replicated one."""
    if mesh is None:
        return PartitionSpec(*[None] * len(sizes))
    return partition(mesh, tuple(sizes), tuple(sizes.values()))


def axis_names(axes: ShardAxes) -> tuple[str, ...]:
    return (axes,) if isinstance(axes, str) else axes or ()


def spec_axes(spec: Iterable[ShardAxes]) -> tuple[str, ...]:
    """The mesh axes in all the entries of a `PartitionSpec`."""
    return tuple(name for part in spec for name in axis_names(part))


def shard_count(mesh: Mesh | AbstractMesh | None, axes: ShardAxes) -> int:
    """How many shards these mesh axes make."""
    return math.prod(mesh.shape[axis] for axis in axis_names(axes)) if mesh else 1


def with_unit_axes(mesh: Mesh, specs: Any) -> Any:
    """The same specs, naming the axes of size 1: a gradient is all-reduced over any omitted."""
    units = tuple(axis for axis, size in mesh.shape.items() if size == 1)
    return jax.tree.map(lambda spec: PartitionSpec(axis_names(spec[0]) + units, *spec[1:]), specs)


def on_shards(body: Callable, mesh: Mesh | None, inputs: tuple, outputs: Any) -> Callable:
    """`shard_map`, or `body` itself on one device."""
    if mesh is None or mesh.size == 1:
        return body
    mesh, inputs = as_auto(mesh), with_unit_axes(mesh, inputs)
    # The check of varying axes rejects Pallas kernels and loops whose carry starts replicated.
    return jax.shard_map(body, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
