"""The table from logical axes to mesh axes. An axis that it does not list is replicated."""

import math
from collections.abc import Mapping, Sequence

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Shaped

Rules = Mapping[str, tuple[str, ...]]

RULES: Rules = {
    # Activations. Between branches, tp cuts the sequence too (sequence parallelism).
    "batch": ("dp", "fsdp", "ep"),
    "seq": ("cp",),
    "residual_seq": ("cp", "tp"),
    # Weights, and the activations that share their axes.
    "embed": ("fsdp",),
    "vocab": ("tp",),
    "heads": ("tp",),
    "kv_heads": ("tp",),
    "groups": ("tp",),
    "channels": ("tp",),
    "mlp": ("tp",),
    "experts": ("ep", "tp"),
}
CUT_EXPERT_RULES: Rules = {**RULES, "experts": ("ep",), "expert_mlp": ("tp",)}

RESIDUAL = ("batch", "residual_seq", None)
"""The axes of the hidden states that go into and come out of every branch."""


def partition(
    mesh: Mesh, axes: Sequence[str | None], shape: Sequence[int], rules: Rules = RULES
) -> PartitionSpec:
    """How an array is cut. A mesh axis that does not divide the array's is left out."""
    parts = []
    for axis, size in zip(axes, shape, strict=True):
        used: list[str] = []
        for name in rules.get(axis or "", ()):
            count = mesh.shape.get(name, 1)
            if count > 1 and size % (count * math.prod(mesh.shape[n] for n in used)) == 0:
                used.append(name)
        parts.append(tuple(used) or None)
    return PartitionSpec(*parts)


def sharding(
    mesh: Mesh | None, axes: Sequence[str | None], shape: Sequence[int], rules: Rules = RULES
) -> NamedSharding | None:
    """`partition` as a sharding, or None without a mesh."""
    return NamedSharding(mesh, partition(mesh, axes, shape, rules)) if mesh else None


def constrain(
    x: Shaped[Array, "..."], mesh: Mesh | None, axes: Sequence[str | None]
) -> Shaped[Array, "..."]:
    """Pin an activation to its logical axes."""
    if mesh is None or mesh.size == 1:
        return x
    return jax.lax.with_sharding_constraint(x, sharding(mesh, axes, x.shape))
