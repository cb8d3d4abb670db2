"""Meshes whose axes are Explicit, as `jax.make_mesh` makes them.

There an array's type holds its sharding. Weights and results have such types, and the computation
between them runs with Auto axes.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxmodel.sharding.adopted import jax_mesh
from jaxmodel.support.errors import InputError

Out = TypeVar("Out")

REPLICATED = PartitionSpec()


def as_auto(mesh: Mesh) -> Mesh:
    """The same devices and axes, all of type Auto."""
    mesh, types = jax_mesh(mesh), (AxisType.Auto,) * len(mesh.axis_names)
    return mesh if mesh.axis_types == types else mesh.update(axis_types=types)


def with_auto_axes(
    function: Callable[..., Out], mesh: Mesh | AbstractMesh | None, outputs: Any = REPLICATED
) -> Callable[..., Out]:
    """`function`, to be called inside `jit`. `outputs` has its results' specs on Explicit axes."""

    def call(*args: Any) -> Out:
        current = jax.sharding.get_abstract_mesh()
        if mesh and not current.empty and current.shape != mesh.shape:
            raise InputError(
                f"the weights lie on a mesh of {dict(mesh.shape)}, and jax.set_mesh has "
                f"{dict(current.shape)}; call them under their own mesh, or under none"
            )
        if current.empty:
            meshes = [mesh.abstract_mesh] if mesh else map(_typed_mesh, jax.tree.leaves(args))
            current = next((one for one in meshes if one.explicit_axes), current)
        if current.explicit_axes:
            with jax.sharding.use_abstract_mesh(current):
                specs = _on_explicit_axes(outputs)
                return jax.sharding.auto_axes(function, out_sharding=specs)(*args)
        return function(*(args if current.empty else jax.tree.map(_untyped, args)))

    return call


def _typed_mesh(x: Array) -> AbstractMesh:
    return jax.typeof(x).sharding.mesh


def _untyped(x: Array) -> Array:
    """A model that a loss closes over is still Explicit, though the step's axes are Auto."""
    return jax.sharding.reshard(x, REPLICATED) if _typed_mesh(x).explicit_axes else x


def _on_explicit_axes(specs: Any) -> Any:
    """A mesh may have Auto axes too, which a type leaves out."""
    explicit = jax.sharding.get_abstract_mesh().explicit_axes

    def kept(part: Any) -> Any:
        names = part if isinstance(part, tuple) else (part,)
        return tuple(name for name in names if name in explicit) or None

    return jax.tree.map(lambda spec: PartitionSpec(*map(kept, spec)), specs)


def typed_specs(tree: Any) -> Any:
    """The spec in each array's type."""
    return jax.tree.map(lambda x: jax.typeof(x).sharding.spec, tree)


def typed_rows(x: Array) -> PartitionSpec:
    """The spec of a result whose rows lie where those of `x` do."""
    return PartitionSpec(*typed_specs(x)[:1])


def constrain_to(tree: Any, shardings: Any) -> Any:
    """Constrain a tree's shardings, inside `with_auto_axes`. Without a mesh there are none."""
    if not jax.tree.leaves(shardings):
        return tree
    auto = jax.tree.map(lambda s: NamedSharding(as_auto(s.mesh), s.spec), shardings)
    return jax.lax.with_sharding_constraint(tree, auto)


def place_like(x: Array, like: Array) -> Array:
    """`x`, sharded as the last axes of `like` are."""
    traced = isinstance(like, jax.core.Tracer) or isinstance(x, jax.core.Tracer)
    layout = jax.typeof(like).sharding if traced else like.sharding
    if not isinstance(layout, NamedSharding) or (traced and not layout.mesh.explicit_axes):
        return x
    layout = layout.update(spec=PartitionSpec(*layout.spec[like.ndim - x.ndim :]))
    return jax.sharding.reshard(x, layout) if traced else jax.device_put(x, layout)
