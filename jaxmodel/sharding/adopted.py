"""A caller's mesh, whose axes have names of their own."""

from collections.abc import Sequence
from typing import Any, Self

import jax
from jax.sharding import Mesh

from jaxmodel.config.mesh import MESH_AXES
from jaxmodel.support.errors import InputError, notice, require, suggestion

Roles = tuple[tuple[str, tuple[str, ...]], ...]


class AdoptedMesh(Mesh):
    """A mesh, and which of its axes serve as each of `MESH_AXES`. In all else it is that mesh."""

    original: Mesh
    roles: Roles

    def __new__(cls, original: Mesh, roles: Roles) -> Self:
        adopted = object.__new__(cls)
        vars(adopted).update(original=original, roles=roles)
        return adopted

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def __getnewargs_ex__(self) -> Any:
        return (self.original, self.roles), {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AdoptedMesh) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return f"adopt_mesh({self.original}, {', '.join(f'{r}={a}' for r, a in self.roles)})"

    def _key(self) -> tuple[Mesh, Roles]:
        return self.original, self.roles


def adopt_mesh(
    mesh: Mesh,
    *,
    dp: str | Sequence[str] = (),
    fsdp: str | Sequence[str] = (),
    cp: str | None = None,
    ep: str | None = None,
    tp: str | None = None,
) -> Mesh:
    """Say which of a mesh's axes is which, for any `mesh=`: `adopt_mesh(m, dp="data", tp="model")`.

    The weights then lie on that very mesh, under its names and types. An axis that has one of these
    five names keeps that role, unless it is given another. Any other axis only holds copies.
    """
    require(isinstance(mesh, Mesh), f"adopt_mesh takes a jax.sharding.Mesh, not {mesh!r}")
    mesh, given = jax_mesh(mesh), dict(zip(MESH_AXES, (dp, fsdp, cp, ep, tp), strict=True))
    role_of: dict[str, str] = {}
    for role, axes in given.items():
        names = (axes,) if isinstance(axes, str) else axes or ()
        require(isinstance(names, Sequence), f"{role}= takes the name of an axis, not {axes!r}")
        require(len(names) < 2 or role in ("dp", "fsdp"), f"{role}= takes one axis, not {axes!r}")
        for name in names:
            if name not in mesh.axis_names:
                hint = suggestion(str(name), mesh.axis_names)
                raise InputError(f"{role}={name!r} is not an axis of the mesh; {hint}")
            if name in role_of:
                raise InputError(f"the axis {name!r} cannot be both {role_of[name]} and {role}")
            role_of[name] = role
    role_of = {
        name: name for name in mesh.axis_names if name in given and not given[name]
    } | role_of
    for name, size in mesh.shape.items():
        if size > 1 and name not in role_of:
            notice(f"the mesh's axis {name!r} has no role, so its {size} devices do the same work")
    roles = ((role, tuple(a for a, r in role_of.items() if r == role)) for role in MESH_AXES)
    return AdoptedMesh(mesh, tuple((role, axes) for role, axes in roles if axes))


def jax_mesh(mesh: Mesh) -> Mesh:
    """The mesh that shardings name."""
    return mesh.original if isinstance(mesh, AdoptedMesh) else mesh


def mesh_axes(mesh: Mesh, roles: Sequence[str]) -> tuple[str, ...]:
    """The mesh's names for some of `MESH_AXES`. It may lack any of them."""
    if isinstance(mesh, AdoptedMesh):
        return tuple(name for role in roles for name in dict(mesh.roles).get(role, ()))
    return tuple(role for role in roles if role in mesh.axis_names)


def require_roles(mesh: Mesh | None) -> None:
    if mesh is not None and (problem := _without_roles(mesh)):
        raise InputError(f"{problem}; pass {_example(mesh)}")


def given_or_current(mesh: Mesh | None) -> Mesh | None:
    """The mesh that was given or, with none, that of `jax.set_mesh`."""
    if mesh is not None:
        return mesh
    with jax.core.eval_context():  # JAX gives it only outside a trace.
        current = jax.sharding.get_mesh()
    if current.size <= 1 or jax.sharding.get_abstract_mesh().manual_axes:
        return None
    if problem := _without_roles(current):
        notice(
            f"{problem}, so each device holds all the weights; to shard them, pass "
            f"{_example(current)}"
        )
        return None
    return current


def _without_roles(mesh: Mesh) -> str | None:
    if isinstance(mesh, AdoptedMesh) or set(mesh.axis_names) <= set(MESH_AXES):
        return None
    return f"the mesh's axes {mesh.axis_names} are not among {MESH_AXES}"


def _example(mesh: Mesh) -> str:
    first, *others = mesh.axis_names
    roles = f"dp={first!r}" + "".join(f", tp={name!r}" for name in others[-1:])
    return f"mesh=jaxmodel.adopt_mesh(mesh, {roles}) or the like"
