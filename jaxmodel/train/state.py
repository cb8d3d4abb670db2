"""The training state, as one pytree."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Int, UInt32

from jaxmodel.config import RunConfig
from jaxmodel.layers.parameters import abstract
from jaxmodel.model import Model
from jaxmodel.sharding import sharding
from jaxmodel.sharding.adopted import given_or_current
from jaxmodel.sharding.explicit import with_auto_axes
from jaxmodel.support.errors import InputError, notice, require, require_type
from jaxmodel.train.optimizer_state import (
    as_transformation,
    own_or_configured,
    state_shardings,
    trained_arrays,
)


class TrainState(NamedTuple):
    """What a training step takes and returns.

    Attributes:
        model: Its trained weights are float32, whatever it computes in.
        optimizer: The optimiser's state. By default that is Adam's moments, by the name of each
            array's first weight.
        step: How many steps are done.
        key: The raw data of the PRNG key that, with `step`, seeds dropout and router noise.
    """

    model: Model
    optimizer: optax.OptState
    step: Int[Array, ""]
    key: UInt32[Array, " words"]


def model_options(config: RunConfig) -> dict[str, Any]:
    """The options with which a run builds its model."""
    return {"dtype": config.train.dtype, "tuning": config.tuning}


def abstract_state(
    config: RunConfig,
    *,
    mesh: Mesh | None = None,
    optimizer: optax.GradientTransformation | None = None,
) -> TrainState:
    """The state's shapes and shardings, without allocating arrays. `mesh` needs no hardware."""
    mesh = given_or_current(mesh)
    model = Model(config.model, mesh=mesh, initializer=abstract, **model_options(config))
    return _shapes_around(model, own_or_configured(optimizer, config, model))


def _shapes_around(model: Model, optimizer: optax.GradientTransformation) -> TrainState:
    """The model, and the shapes and shardings of the rest of its state."""
    replicated = sharding(model.mesh, (), ())

    def abstract_array(shape: Any, layout: Any) -> Any:
        return jax.ShapeDtypeStruct(shape.shape, shape.dtype, sharding=layout)

    shapes = jax.tree.map(lambda x: abstract_array(x, None), trained_arrays(model))
    optimizer_state = jax.eval_shape(optimizer.init, shapes)
    return TrainState(
        model,
        jax.tree.map(abstract_array, optimizer_state, state_shardings(optimizer_state, model)),
        abstract_array(jax.eval_shape(jnp.int32, 0), replicated),
        abstract_array(jax.eval_shape(_key_data, 0), replicated),
    )


def init_state(
    config: RunConfig,
    *,
    mesh: Mesh | None = None,
    model: Model | None = None,
    optimizer: optax.GradientTransformation | optax.OptState | None = None,
    step: int = 0,
) -> TrainState:
    """A state that is created already sharded.

    `optimizer` is an optax transformation to start in place of the config's, or an existing
    optimiser state. The weights are drawn from the config's seed, or are those of `model`, on its
    mesh and with what it has frozen. A training step donates them, so continue with `state.model`
    and not with `model`.
    """
    require_type(config, RunConfig, "init_state takes a RunConfig")
    require_type(model, Model | None, "model must be a jaxmodel.Model (others need your own loop)")
    if model is None:
        model = Model(
            config.model, rngs=nnx.Rngs(config.train.seed), mesh=mesh, **model_options(config)
        )
    elif mesh is not None and mesh != model.mesh:
        raise InputError("the model lies on another mesh; load it with mesh=, or pass no mesh here")
    elif model.config != config.model:
        raise InputError("config.model is not this model's; use config.replace(model=model.config)")
    require(
        not (model.tuning and config.tuning) or model.tuning == config.tuning,
        "config.lora and config.train.freeze are not this model's; use its own, or unset them",
    )
    if model.dtype.itemsize < 4 and model.dtype != config.train.dtype:
        notice(
            f"the model now computes in config.train.dtype, {config.train.dtype}, not {model.dtype}"
        )
    rngs = nnx.Rngs(config.train.seed)
    model = model.with_tuning(model.tuning or config.tuning, rngs=rngs, dtype=config.train.dtype)
    if optimizer is None:
        optimizer = own_or_configured(None, config, model)
    is_state = all(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(optimizer))
    transformation = None if is_state else as_transformation(optimizer)
    shapes = _shapes_around(model, own_or_configured(transformation, config, model))

    def sharded(make: Callable, like: Any) -> Callable:
        if shapes.model.mesh is None:
            return jax.jit(make)
        shardings = jax.tree.map(lambda x: x.sharding, like)
        specs = jax.tree.map(lambda layout: layout.spec, shardings)
        return jax.jit(with_auto_axes(make, shapes.model.mesh, specs), out_shardings=shardings)

    if transformation:
        optimizer = sharded(transformation.init, shapes.optimizer)(trained_arrays(model))
    counters = sharded(lambda: (jnp.int32(step), _key_data(config.train.seed)), shapes[2:])()
    return TrainState(model, optimizer, *counters)


def _key_data(seed: int) -> Array:
    # `fold_in` keeps this stream apart from the one that initialised the weights.
    return jax.random.key_data(jax.random.fold_in(jax.random.key(jnp.uint32(seed)), 1))
