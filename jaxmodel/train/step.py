"""The compiled steps: accumulated gradients, the update, and validation."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray

from jaxmodel.config import RunConfig
from jaxmodel.layers.auxiliary import Aux
from jaxmodel.layers.module import updated_buffers
from jaxmodel.layers.named import specs_of, with_arrays
from jaxmodel.model import Model
from jaxmodel.model import loss as next_token_loss
from jaxmodel.model.targets import weighted_targets
from jaxmodel.sharding import constrain, sharding
from jaxmodel.sharding.explicit import REPLICATED, constrain_to, typed_specs, with_auto_axes
from jaxmodel.support.errors import require, require_type
from jaxmodel.train.batch import batch_sharding
from jaxmodel.train.objective import Loss, Objective, as_objective
from jaxmodel.train.optimizer import Arrays
from jaxmodel.train.optimizer_state import (
    as_transformation,
    moment_sharding,
    own_or_configured,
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
    config: RunConfig,
    *,
    optimizer: optax.GradientTransformation | None = None,
    loss: Loss | None = None,
) -> jax.stages.Wrapped:
    """A jitted `step(state, batch) -> (state, metrics)`, which donates the state it is given.

    A third argument gives the place in the schedule, in steps, where that is not `state.step`.

    Args:
        optimizer: Takes the place of `config.optimizer`, with its clipping and its schedule. Give
            it to `init_state` too. It sees a dict of arrays in which repeated layers are stacked,
            so give it `decay_mask` or `matrix_layouts`. The metrics then have no `learning_rate`.
        loss: Takes the place of `jaxmodel.loss`, and has its signature. The step's loss is its mean
            over the microbatches. The batch may be any tree of arrays with a row for each sample.
    """
    require_type(config, RunConfig, "make_train_step takes a RunConfig")
    optimizer = None if optimizer is None else as_transformation(optimizer)
    step = functools.partial(_train_step, config, optimizer, as_objective(loss))
    return jax.jit(step, donate_argnums=0)


def make_eval_step(config: RunConfig) -> jax.stages.Wrapped:
    """A jitted `step(model, batch)`, which gives the summed cross-entropy and the token count."""
    return jax.jit(functools.partial(_eval_step, config))


def _train_step(
    config: RunConfig,
    optimizer: optax.GradientTransformation | None,
    objective: Objective,
    state: TrainState,
    batch: Arrays,
    position: Array | None = None,
) -> tuple[TrainState, Arrays]:
    step = functools.partial(_update, config, optimizer, objective)
    outputs = typed_specs(state), REPLICATED
    return with_auto_axes(step, state.model.mesh, outputs)(state, batch, position)


def _update(
    config: RunConfig,
    own: optax.GradientTransformation | None,
    objective: Objective,
    state: TrainState,
    batch: Arrays,
    position: Array | None,
) -> tuple[TrainState, Arrays]:
    model, scheduled = state.model, {}
    specs, weights = specs_of(model), trained_arrays(model)
    optimizer = own_or_configured(own, config, model)
    if own is None:
        rate = learning_rate(config, state.step if position is None else position)
        scheduled = {"learning_rate": rate}
    else:
        require(position is None, "a place in the schedule has no effect with optimizer=")
    require_matching_state(optimizer, state.optimizer, weights)
    moment_shardings = {name: moment_sharding(specs[name], model.mesh) for name in weights}
    step_key = jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step)
    part = _part_of_loss(config, objective, model, batch, step_key)
    scan = functools.partial(
        _scan_microbatches, batch=batch, count=config.train.accumulation, mesh=model.mesh
    )

    def accumulate(sums: Arrays, microbatch: Arrays, index: Array) -> tuple[Arrays, Aux]:
        grads, aux = jax.grad(part, has_aux=True)(weights, microbatch, index)
        return optax.tree.add(sums, constrain_to(grads, moment_shardings)), aux

    def loss_at(weights: Arrays) -> Array:
        return scan(lambda total, *x: (total + part(weights, *x)[0], None), jnp.zeros(()))[0]

    grads, aux = scan(accumulate, constrain_to(optax.tree.zeros_like(weights), moment_shardings))
    aux = aux.reduced()
    # What optax's line searches and its rules on the loss ask for.
    extra: Any = scheduled or {"value": aux.means["loss"], "grad": grads, "value_fn": loss_at}

    with jax.named_scope("optimizer"):
        before = constrain_to(weights, moment_shardings)
        updates, optimizer_state = optimizer.update(grads, state.optimizer, before, **extra)
        after = cast(Arrays, optax.apply_updates(before, updates))
        norms = {"grad_norm": optax.tree.norm(grads), "weight_norm": optax.tree.norm(after)}
        arrays = after | updated_buffers(model, aux.sums)

    replicated = sharding(model.mesh, (), ())
    state = TrainState(
        with_arrays(model, constrain_to(arrays, {name: specs[name].sharding for name in arrays})),
        constrain_to(optimizer_state, state_shardings(optimizer_state, model)),
        *constrain_to((state.step + 1, state.key), replicated),
    )
    return state, constrain_to(aux.statistics() | scheduled | norms, replicated)


def _part_of_loss(
    config: RunConfig, objective: Objective, model: Model, batch: Arrays, key: PRNGKeyArray
) -> Callable[[Arrays, Arrays, Array], tuple[Array, Aux]]:
    """From the trained arrays, a microbatch and its index to its part of the batch's loss."""
    count, normalizer = config.train.accumulation, None
    # Each microbatch is divided by an equal share of the batch's tokens, not by its own count, so
    # their mean is the batch's loss even where they hold unequal numbers of targets.
    if isinstance(batch, Mapping) and getattr(batch.get("tokens"), "ndim", 0) == 2:
        usual = {k: x for k, x in batch.items() if getattr(x, "shape", 0) == batch["tokens"].shape}
        depths = weighted_targets(usual, model.config.mtp.depth if model.config.mtp else 0)
        total = jnp.stack([targets.weights.sum() for targets in depths])
        normalizer = jnp.where(total > 0, total, 1) / count

    def part(weights: Arrays, microbatch: Arrays, index: Array) -> tuple[Array, Aux]:
        value, aux = objective(
            with_arrays(model, weights),
            microbatch,
            jax.random.fold_in(key, index),
            train=True,
            remat=config.train.remat,
            normalizer=normalizer,
        )
        return value / count, aux | Aux(means={"loss": value})

    return part


def _eval_step(config: RunConfig, model: Model, batch: Arrays) -> Array:
    def total(model: Model, batch: Arrays) -> Array:
        def add_loss(sums: Array, microbatch: Arrays, _: Array) -> tuple[Array, None]:
            metrics = next_token_loss(model, microbatch, train=False)[1]
            return sums + jnp.stack([metrics["cross_entropy"], 1]) * metrics["tokens"], None

        count = config.train.accumulation
        sums, _ = _scan_microbatches(add_loss, jnp.zeros(2), batch, count, model.mesh)
        return constrain_to(sums, sharding(model.mesh, (), ()))

    return with_auto_axes(total, model.mesh)(model, batch)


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

    def parts(x: Array) -> Array:
        require(
            x.ndim and len(x) % count == 0,
            f"an array of shape {x.shape} in the batch cannot be cut into {count} microbatches",
        )
        axes = (None, "batch", *[None] * (x.ndim - 1))
        return constrain(x.reshape(count, -1, *x.shape[1:]), mesh, axes)

    scanned = jax.tree.map(parts, batch), jnp.arange(count)
    return jax.lax.scan(lambda carry, x: body(carry, *x), carry, scanned)
