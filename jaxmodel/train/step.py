"""The compiled steps: accumulated gradients, the update, and validation."""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray

from jaxmodel.config import RunConfig
from jaxmodel.layers.auxiliary import Aux
from jaxmodel.layers.named import specs_of, updated_buffers, with_arrays
from jaxmodel.model import Model, loss
from jaxmodel.model.objective import loss_and_aux
from jaxmodel.model.targets import weighted_targets
from jaxmodel.sharding import constrain, sharding
from jaxmodel.support.errors import require
from jaxmodel.train.batch import batch_sharding
from jaxmodel.train.optimizer import (
    Arrays,
    as_transformation,
    configured,
    moment_sharding,
    require_matching_state,
    state_shardings,
    trained_arrays,
)
from jaxmodel.train.schedule import learning_rate
from jaxmodel.train.state import TrainState

_BATCH_TYPES = {
    "tokens": jnp.int32,
    "targets": jnp.int32,
    "weights": jnp.float32,
    "mask": jnp.bool_,
    "segment_ids": jnp.int32,
    "positions": jnp.int32,
}


def abstract_batch(
    config: RunConfig, *, mesh: Mesh | None = None, masked: bool = False
) -> dict[str, Any]:
    """The shapes and shardings of a batch of packed documents, for compiling ahead.

    `masked` adds the padding mask that batches of chats have.
    """
    shape = (config.train.batch_size, config.train.seq_len)
    layout = batch_sharding(mesh, shape[0])
    packed = config.data.reset_attention
    present = {"segment_ids": packed, "positions": packed or config.data.reset_positions}
    present["mask"] = masked
    return {
        name: jax.ShapeDtypeStruct(shape, dtype, sharding=layout)
        for name, dtype in _BATCH_TYPES.items()
        if present.get(name, True)
    }


def make_train_step(
    config: RunConfig, *, optimizer: optax.GradientTransformation | None = None
) -> jax.stages.Wrapped:
    """A jitted `step(state, batch) -> (state, metrics)`, which donates the state it is given.

    A third argument gives the place in the schedule, in steps, where that is not `state.step`.

    Args:
        optimizer: Takes the place of `config.optimizer`, with its clipping and its schedule. Give
            it to `init_state` too. It sees a dict of arrays in which repeated layers are stacked.
            The metrics then have no `learning_rate`.
    """
    optimizer = None if optimizer is None else as_transformation(optimizer)
    return jax.jit(functools.partial(_train_step, config, optimizer), donate_argnums=0)


def make_eval_step(config: RunConfig) -> jax.stages.Wrapped:
    """A jitted `step(model, batch)`, which gives the summed cross-entropy and the token count."""
    return jax.jit(functools.partial(_eval_step, config))


def _train_step(
    config: RunConfig,
    optimizer: optax.GradientTransformation | None,
    state: TrainState,
    batch: Arrays,
    position: Array | None = None,
) -> tuple[TrainState, Arrays]:
    model, scheduled = state.model, {}
    specs, weights = specs_of(model), trained_arrays(model)
    if optimizer is None:
        optimizer = configured(config.optimizer, model)
        rate = learning_rate(config, state.step if position is None else position)
        scheduled = {"learning_rate": rate}
    else:
        require(position is None, "a place in the schedule has no effect with optimizer=")
    require_matching_state(optimizer, state.optimizer, weights)
    moment_shardings = {name: moment_sharding(specs[name]) for name in weights}
    step_key = jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step)
    grads, aux = _gradients(config, model, batch, step_key, moment_shardings)

    with jax.named_scope("optimizer"):
        weights = _with_shardings(weights, moment_shardings)
        updates, optimizer_state = optimizer.update(grads, state.optimizer, weights, **scheduled)
        weights = cast(Arrays, optax.apply_updates(weights, updates))
        norms = {"grad_norm": optax.tree.norm(grads), "weight_norm": optax.tree.norm(weights)}
        arrays = weights | updated_buffers(model, aux)

    replicated = sharding(model.mesh, (), ())
    state = TrainState(
        with_arrays(
            model, _with_shardings(arrays, {name: specs[name].sharding for name in arrays})
        ),
        _with_shardings(optimizer_state, state_shardings(optimizer_state, model)),
        *_with_shardings((state.step + 1, state.key), replicated),
    )
    return state, _with_shardings(aux.statistics() | scheduled | norms, replicated)


def _gradients(
    config: RunConfig, model: Model, batch: Arrays, key: PRNGKeyArray, shardings: Any
) -> tuple[Arrays, Aux]:
    """The gradients and the metrics of the whole batch, accumulated over its microbatches."""
    weights, count = trained_arrays(model), config.train.accumulation
    # Each microbatch is divided by an equal share of the batch's tokens, not by its own count, so
    # their mean is the batch's loss even where they hold unequal numbers of targets.
    depths = weighted_targets(batch, model.config.mtp.depth if model.config.mtp else 0)
    total = jnp.stack([targets.weights.sum() for targets in depths])
    normalizer = jnp.where(total > 0, total, 1) / count

    def objective(weights: Arrays, microbatch: Arrays, index: Array) -> tuple[Array, Aux]:
        value, aux = loss_and_aux(
            with_arrays(model, weights),
            microbatch,
            jax.random.fold_in(key, index),
            train=True,
            remat=config.train.remat,
            normalizer=normalizer,
        )
        return value / count, aux | Aux(means={"loss": value})

    def accumulate(sums: Arrays, microbatch: Arrays, index: Array) -> tuple[Arrays, Aux]:
        grads, aux = jax.grad(objective, has_aux=True)(weights, microbatch, index)
        return optax.tree.add(sums, _with_shardings(grads, shardings)), aux

    zeros = _with_shardings(optax.tree.zeros_like(weights), shardings)
    grads, aux = _scan_microbatches(accumulate, zeros, batch, count, model.mesh)
    return grads, aux.reduced()


def _eval_step(config: RunConfig, model: Model, batch: Arrays) -> Array:
    def add_loss(sums: Array, microbatch: Arrays, _: Array) -> tuple[Array, None]:
        metrics = loss(model, microbatch, train=False)[1]
        return sums + jnp.stack([metrics["cross_entropy"], 1]) * metrics["tokens"], None

    count = config.train.accumulation
    sums, _ = _scan_microbatches(add_loss, jnp.zeros(2), batch, count, model.mesh)
    return _with_shardings(sums, sharding(model.mesh, (), ()))


def _scan_microbatches(
    body: Callable[[Any, Arrays, Array], tuple[Any, Any]],
    carry: Any,
    batch: Arrays,
    count: int,
    mesh: Mesh | None,
) -> tuple[Any, Any]:
    """Scan over `count` consecutive parts of a batch. A single part needs no scan."""
    if count == 1:
        carry, output = body(carry, batch, jnp.int32(0))
        return carry, jax.tree.map(lambda x: x[None], output)
    stacked = {
        name: constrain(x.reshape(count, -1, x.shape[-1]), mesh, (None, "batch", None))
        for name, x in batch.items()
    }
    return jax.lax.scan(lambda carry, x: body(carry, *x), carry, (stacked, jnp.arange(count)))


def _with_shardings(tree: Any, shardings: Any) -> Any:
    """Constrain a tree's shardings. Without a mesh there are none."""
    if not jax.tree.leaves(shardings):
        return tree
    return jax.lax.with_sharding_constraint(tree, shardings)
