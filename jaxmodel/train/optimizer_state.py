"""What any optimiser sees in a training step, and how its state is sharded."""

import inspect
import math
from typing import Any

import jax
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxmodel.config import RunConfig
from jaxmodel.layers.named import arrays_of, specs_of
from jaxmodel.layers.parameters import ArraySpec
from jaxmodel.model import Model
from jaxmodel.sharding import sharding
from jaxmodel.sharding.adopted import mesh_axes
from jaxmodel.sharding.shards import axis_names
from jaxmodel.support.errors import require
from jaxmodel.train.optimizer import Arrays, configured

_DATA_AXES = ("dp", "fsdp", "cp", "ep")


def own_or_configured(
    optimizer: Any, config: RunConfig, model: Model
) -> optax.GradientTransformationExtraArgs:
    if optimizer is None:
        return configured(config.optimizer, specs_of(model))
    return as_transformation(optimizer)


def as_transformation(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    """A user's `optimizer=`. Some of optax's, such as `MultiSteps`, only have the same methods."""
    require(
        all(callable(getattr(optimizer, name, None)) for name in ("init", "update")),
        "optimizer= takes an optax transformation such as optax.sgd(0.1), "
        f"not a {type(optimizer).__name__}",
    )
    parameters = inspect.signature(optimizer.update).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    return optax.with_extra_args_support(
        optax.GradientTransformation(optimizer.init, optimizer.update)
    )


def require_matching_state(
    optimizer: optax.GradientTransformation, state: optax.OptState, weights: Arrays
) -> None:
    """Raise unless `state` has the structure and the shapes that `optimizer.init` gives."""
    expected = jax.eval_shape(optimizer.init, weights)
    wanted, given = (
        (jax.tree.structure(tree), [leaf.shape for leaf in jax.tree.leaves(tree)])
        for tree in (expected, state)
    )
    require(
        wanted == given,
        "the state was made for another optimiser; give init_state and make_train_step the same "
        "optimizer=",
    )


def trained_arrays(model: Model) -> Arrays:
    """What an optimiser sees: a dict of the trained arrays, with repeated layers stacked."""
    arrays = arrays_of(model)
    return {name: arrays[name] for name, spec in specs_of(model).items() if spec.weight.trains}


def state_shardings(state: optax.OptState, model: Model) -> Any:
    """`moment_sharding` for each leaf that has a weight's name and shape. Others are replicated."""
    specs, replicated = specs_of(model), sharding(model.mesh, (), ())

    def of_leaf(path: jax.tree_util.KeyPath, leaf: Array) -> NamedSharding | None:
        spec = specs.get(getattr(path[-1], "key", "")) if path else None
        return (
            moment_sharding(spec, model.mesh) if spec and spec.shape == leaf.shape else replicated
        )

    return jax.tree.map_with_path(of_leaf, state)


def moment_sharding(spec: ArraySpec, mesh: Mesh | None) -> NamedSharding | None:
    """The weight's sharding, extended by each data axis that replicates the weight (ZeRO-1)."""
    if spec.sharding is None or mesh is None:
        return None
    given = [*spec.sharding.spec, *[None] * (len(spec.shape) - len(spec.sharding.spec))]
    parts = [axis_names(part) for part in given]
    for axis in mesh_axes(mesh, _DATA_AXES):
        count = mesh.shape[axis]
        if count == 1 or any(axis in part for part in parts):
            continue
        local = {
            index: spec.shape[index] // math.prod(mesh.shape[name] for name in parts[index])
            for index in range(spec.stacked, len(parts))  # The scan slices the stacked axis.
        }
        if fitting := [index for index, size in local.items() if size % count == 0]:
            parts[max(fitting, key=local.__getitem__)] += (axis,)
    return NamedSharding(spec.sharding.mesh, PartitionSpec(*(part or None for part in parts)))
