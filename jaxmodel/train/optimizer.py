"""AdamW as Megatron runs it, Muon, and how any optimiser's state is sharded."""

import itertools
import math
from typing import Any, cast

import jax
import optax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxmodel.config import OptimizerConfig
from jaxmodel.layers.named import arrays_of, specs_of
from jaxmodel.layers.parameters import ArraySpec
from jaxmodel.model import Model
from jaxmodel.sharding import sharding
from jaxmodel.sharding.shards import axis_names
from jaxmodel.support.errors import require

_DATA_AXES = ("dp", "fsdp", "cp", "ep")
_POLYNOMIALS = {
    "simple": [(3.4445, -4.775, 2.0315)],
    "quintic": [
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
}

Arrays = dict[str, Array]


def configured(config: OptimizerConfig, model: Model) -> optax.GradientTransformationExtraArgs:
    """Clipping, Adam or Muon, and weight decay.

    The state is Adam's, which is what checkpoints hold. A matrix under Muon has its momentum in
    `mu`, and no `nu`. `update` takes the `learning_rate`, so that fresh moments can start in
    mid-schedule.
    """
    clip = optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity()
    adam = optax.scale_by_adam(config.beta1, config.beta2, config.eps)
    specs = specs_of(model)
    muon = {k for k, s in specs.items() if config.name == "muon" and s.weight.role == "matrix"}

    def split(arrays: Arrays) -> tuple[Arrays, Arrays]:
        matrices = {name: x for name, x in arrays.items() if name in muon}
        return matrices, {name: x for name, x in arrays.items() if name not in muon}

    def init(params: Any) -> optax.OptState:
        state: Any = adam.init(params)
        return state._replace(nu=split(state.nu)[1])

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Arrays, Any]:
        matrices, others = split(cast(Arrays, clip.update(grads, optax.EmptyState())[0]))
        momenta, means = split(state.mu)
        updates: Any
        after: Any
        updates, after = adam.update(others, state._replace(mu=means))
        for name, grad in matrices.items():
            updates[name], after.mu[name] = _muon(
                config, specs[name], grad, momenta[name], state.count
            )
        for name in updates:
            if specs[name].weight.decay:
                updates[name] += config.weight_decay * params[name]
        return optax.tree.scale(-extra["learning_rate"], updates), after

    return optax.GradientTransformationExtraArgs(init, update)


def _muon(
    config: OptimizerConfig, spec: ArraySpec, grad: Array, momentum: Array, count: Array
) -> tuple[Array, Array]:
    """The update and the new momentum. Each layer and each expert is a matrix of its own."""
    weight = spec.weight
    inputs, outputs = (
        tuple(spec.stacked + weight.axes.index(axis) for axis in axes)
        for axes in (weight.inputs, weight.outputs)
    )
    polynomials = itertools.cycle(_POLYNOMIALS[config.muon_polynomials])
    muon = optax.contrib.scale_by_muon(
        ns_coeffs=tuple(itertools.islice(polynomials, config.muon_steps)),
        ns_steps=config.muon_steps,
        beta=config.muon_momentum,
        nesterov=config.muon_nesterov,
        weight_dimension_numbers=optax.contrib.MuonDimensionNumbers(inputs, outputs),
    )
    state: Any = muon.init(grad)
    update, state = muon.update(grad, state._replace(count=count, mu=momentum))
    if config.muon_rms:
        return update * config.muon_rms * math.sqrt(max(weight.fan_in, weight.fan_out)), state.mu
    return update * math.sqrt(max(1, weight.fan_out / weight.fan_in)), state.mu


def as_transformation(optimizer: Any) -> optax.GradientTransformation:
    """A user's `optimizer=`. Some of optax's, such as `MultiSteps`, only have the same methods."""
    require(
        all(callable(getattr(optimizer, name, None)) for name in ("init", "update")),
        "optimizer= takes an optax transformation such as optax.sgd(0.1), "
        f"not a {type(optimizer).__name__}",
    )
    return optax.GradientTransformation(optimizer.init, optimizer.update)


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
        return moment_sharding(spec) if spec and spec.shape == leaf.shape else replicated

    return jax.tree.map_with_path(of_leaf, state)


def moment_sharding(spec: ArraySpec) -> NamedSharding | None:
    """The weight's sharding, extended by each data axis that replicates the weight (ZeRO-1)."""
    if spec.sharding is None:
        return None
    mesh = spec.sharding.mesh
    given = [*spec.sharding.spec, *[None] * (len(spec.shape) - len(spec.sharding.spec))]
    parts = [axis_names(part) for part in given]
    for axis in _DATA_AXES:
        count = mesh.shape.get(axis, 1)
        if count == 1 or any(axis in part for part in parts):
            continue
        local = {
            index: spec.shape[index] // math.prod(mesh.shape[name] for name in parts[index])
            for index in range(spec.stacked, len(parts))  # The scan slices the stacked axis.
        }
        if fitting := [index for index, size in local.items() if size % count == 0]:
            parts[max(fitting, key=local.__getitem__)] += (axis,)
    return NamedSharding(mesh, PartitionSpec(*(part or None for part in parts)))
