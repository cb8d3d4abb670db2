"""From an array's logical axes to its sharding, by the table in `config.mesh`."""

import math
from collections.abc import Sequence

from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Shaped

from jaxmodel.config.mesh import RULES, Rules
from jaxmodel.sharding.adopted import jax_mesh, mesh_axes
from jaxmodel.sharding.explicit import constrain_to

RESIDUAL = ("batch", "residual_seq", None)
"""The axes of the hidden states that go into and come out of every branch."""


def partition(
    mesh: Mesh, axes: Sequence[str | None], shape: Sequence[int], rules: Rules = RULES
) -> PartitionSpec:
    """How an array is sharded. A mesh axis that does not divide the array's is left out."""
    parts = []
    for axis, size in zip(axes, shape, strict=True):
        used: list[str] = []
        for name in mesh_axes(mesh, rules.get(axis or "", ())):
            count = mesh.shape[name]
            if count > 1 and size % (count * math.prod(mesh.shape[n] for n in used)) == 0:
                used.append(name)
        parts.append(tuple(used) or None)
    return PartitionSpec(*parts)


def sharding(
    mesh: Mesh | None, axes: Sequence[str | None], shape: Sequence[int], rules: Rules = RULES
) -> NamedSharding | None:
    """`partition` as a sharding, or None without a mesh."""
    return NamedSharding(jax_mesh(mesh), partition(mesh, axes, shape, rules)) if mesh else None


def constrain(
    x: Shaped[Array, "..."], mesh: Mesh | None, axes: Sequence[str | None]
) -> Shaped[Array, "..."]:
    """Pin an activation to its logical axes."""
    if mesh is None or mesh.size == 1:
        return x
    return constrain_to(x, sharding(mesh, axes, x.shape))
