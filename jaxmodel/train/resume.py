"""Converting a `TrainState` to the arrays of a checkpoint, and back."""

import dataclasses
from typing import Any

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
from jaxmodel.support.errors import notice
from jaxmodel.train import multihost
from jaxmodel.train.state import TrainState, abstract_state, init_state


def stacks_of(model: Model) -> dict[str, tuple[str, ...]]:
    """For each array that stacks repeated layers, the names of its weights."""
    return {key: spec.names for key, spec in specs_of(model).items() if spec.stacked}


def checkpoint_arrays(state: TrainState, *, optimizer: bool = True) -> dict[str, Any]:
    moments: Any = state.optimizer
    specs, arrays = specs_of(state.model), arrays_of(state.model)
    weights = {key: array for key, array in arrays.items() if not specs[key].weight.frozen}
    parts = {"weights": weights, "key": state.key}
    # Under Muon there may be no second moments, and Orbax restores no empty tree.
    kept = {name: x for name, x in moments._asdict().items() if jax.tree.leaves(x)}
    return parts | ({"optimizer": kept} if optimizer else {})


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
    optimizer: bool,
    rng: bool,
) -> TrainState:
    """The state of a checkpoint on this mesh, whatever mesh it was saved from."""
    has_moments = "optimizer" in saved_parts(folder, step)
    if optimizer and not has_moments:
        notice(f"{folder} was saved without its optimiser, so Adam's moments start at zero")
    shapes = abstract_state(config, mesh=mesh)
    with multihost.shared_errors():
        specs = [spec for spec in specs_of(shapes.model).values() if spec.weight.frozen]
        weights = {spec.name: read_array(spec, frozen, spec.dtype) for spec in specs if frozen}
    target = checkpoint_arrays(shapes, optimizer=optimizer and has_moments)
    if mesh is None:
        here = SingleDeviceSharding(jax.local_devices()[0])
        target = jax.tree.map(lambda x: x.update(sharding=here), target)
    arrays = restore(folder, step, target)
    model = with_arrays(shapes.model, weights | arrays["weights"])
    model.assets = assets
    moments = None
    if "optimizer" in arrays:
        moments = optax.ScaleByAdamState(**{"nu": {}} | arrays["optimizer"])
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
