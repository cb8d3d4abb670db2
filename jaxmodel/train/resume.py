"""Converting a `TrainState` to the arrays of a checkpoint, and back."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, SingleDeviceSharding

from jaxmodel.checkpoint.record import Base
from jaxmodel.checkpoint.runs import RunFolder
from jaxmodel.checkpoint.runs_arrays import restore, saved_parts
from jaxmodel.config import RunConfig
from jaxmodel.formats.adapters import Read
from jaxmodel.formats.stored import Assets, StoredMoments
from jaxmodel.layers.named import arrays_of, specs_of, with_arrays
from jaxmodel.layers.parameters import read_array
from jaxmodel.model import Model
from jaxmodel.support.errors import InputError, notice
from jaxmodel.train import multihost
from jaxmodel.train.changes import run_changes
from jaxmodel.train.errors import CannotResume
from jaxmodel.train.start_point import StartPoint
from jaxmodel.train.state import TrainState, abstract_state, init_state

OptimizerPart = Literal["optimizer", "own_optimizer"]
"""A checkpoint's key for the state of the config's optimiser, or for the arrays of a user's."""


def stacks_of(model: Model) -> dict[str, tuple[str, ...]]:
    """For each array that stacks repeated layers, the names of its weights."""
    return {key: spec.names for key, spec in specs_of(model).items() if spec.stacked}


def checkpoint_arrays(state: TrainState, optimizer: OptimizerPart | None) -> dict[str, Any]:
    specs, arrays = specs_of(state.model), arrays_of(state.model)
    weights = {key: array for key, array in arrays.items() if not specs[key].weight.frozen}
    parts: dict[str, Any] = {"weights": weights, "key": state.key}
    if optimizer == "optimizer":
        moments: Any = state.optimizer
        # Under Muon there may be no second moments, and Orbax restores no empty tree.
        parts[optimizer] = {name: x for name, x in moments._asdict().items() if jax.tree.leaves(x)}
    elif optimizer:
        leaves = jax.tree.leaves_with_path(state.optimizer)
        parts[optimizer] = {"step": state.step} | {_name(at): x for at, x in leaves if x.size}
    return parts


def optimizer_part(own: optax.GradientTransformation | None) -> OptimizerPart:
    return "optimizer" if own is None else "own_optimizer"


def _name(path: jax.tree_util.KeyPath) -> str:
    return f"state.{jax.tree_util.keystr(path, simple=True, separator='.')}"


def _stored_shape(x: Any) -> tuple[int, ...]:
    is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return (jax.eval_shape(jax.random.key_data, x) if is_key else x).shape


def require_same_optimizer(
    point: StartPoint, config: RunConfig, own: optax.GradientTransformation | None = None
) -> None:
    """Refuse a checkpoint whose optimiser has another state than this run's."""
    if not (point.folder and point.record):
        return
    saved, old = saved_parts(point.folder, point.step), point.record.config
    if own is None and "own_optimizer" in saved:
        cause = "it was trained with an optimizer= of its own"
    elif own is None and old.optimizer.name != config.optimizer.name:
        cause = f"{run_changes(old, config)['optimizer.name']}, which has other moments"
        raise CannotResume(point.folder, cause)
    elif own is not None and "optimizer" in saved:
        cause = "it was trained with the config's optimiser"
    elif own is not None and "own_optimizer" in saved:
        wanted = checkpoint_arrays(abstract_state(config, optimizer=own), "own_optimizer")
        found = {name: x.shape for name, x in saved["own_optimizer"].items()}
        if found == jax.tree.map(_stored_shape, wanted["own_optimizer"]):
            return
        cause = "it was trained with another optimizer="
    else:
        return
    raise InputError(
        f"cannot resume {point.folder}: {cause}; call train.run as then, or with "
        "load_optimizer=False to start the optimiser afresh"
    )


def own_frozen_arrays(model: Model, base: Base) -> dict[str, Any]:
    """The frozen arrays of which the base model lacks some part."""
    arrays = arrays_of(model)
    return {
        key: arrays[key]
        for key, spec in specs_of(model).items()
        if spec.weight.frozen and not all(name in base.checksums for name in spec.names)
    }


def restore_state(
    folder: RunFolder,
    step: int,
    config: RunConfig,
    mesh: Mesh | None,
    assets: Assets,
    *,
    frozen: Read | None,
    own: optax.GradientTransformation | None,
    optimizer: bool,
    rng: bool,
) -> TrainState:
    """The state of a checkpoint on this mesh, whatever mesh it was saved from."""
    part = optimizer_part(own) if optimizer else None
    if part and part not in saved_parts(folder, step):
        notice(f"{folder} was saved without its optimiser, so the moments start at zero")
        part = None
    shapes = abstract_state(config, mesh=mesh, optimizer=own)
    with multihost.shared_errors():
        specs = [spec for spec in specs_of(shapes.model).values() if spec.weight.frozen]
        weights = {spec.name: read_array(spec, frozen, spec.dtype) for spec in specs if frozen}
    target = checkpoint_arrays(shapes, part)
    if mesh is None:
        here = SingleDeviceSharding(jax.local_devices()[0])
        target = jax.tree.map(lambda x: x.update(sharding=here), target)
    arrays = restore(folder, step, target)
    model = with_arrays(shapes.model, weights | arrays["weights"])
    model.assets = assets
    moments: Any = own
    if part == "optimizer":
        moments = optax.ScaleByAdamState(**{"nu": {}} | arrays[part])
    elif part:
        moments = jax.tree.map_with_path(
            lambda at, x: arrays[part][_name(at)] if x.size else jnp.zeros_like(x), shapes.optimizer
        )
    state = init_state(config, model=model, step=step, optimizer=moments)
    return state._replace(key=arrays["key"]) if rng else state


def read_moments(stored: StoredMoments, config: RunConfig, model: Model) -> optax.OptState:
    """Another trainer's moments, straight into their shards."""
    specs = specs_of(model)
    shapes: Any = abstract_state(config, mesh=model.mesh).optimizer

    def arrays(like: dict[str, Any], read: Read) -> dict[str, Any]:
        placed = (dataclasses.replace(specs[k], sharding=x.sharding) for k, x in like.items())
        return {spec.name: read_array(spec, read, "float32") for spec in placed}

    count = jax.jit(lambda: jnp.int32(stored.count), out_shardings=shapes.count.sharding)()
    return optax.ScaleByAdamState(
        count, arrays(shapes.mu, stored.first), arrays(shapes.nu, stored.second)
    )
