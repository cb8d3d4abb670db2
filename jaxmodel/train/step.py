"""The compiled steps: gradients over the parts of a batch, the update, and validation."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array

from jaxmodel.config import MoEConfig, RunConfig
from jaxmodel.model import Model, loss
from jaxmodel.model.objective import weighted_targets
from jaxmodel.moe import update_expert_bias
from jaxmodel.sharding import constrain, sharding
from jaxmodel.train.feed import batch_sharding
from jaxmodel.train.optimizer import Arrays, adamw, learning_rate, moment_sharding
from jaxmodel.train.state import TrainState, arrays_of, slots_of, with_arrays

_BATCH_TYPES = {
    "tokens": jnp.int32,
    "targets": jnp.int32,
    "weights": jnp.float32,
    "mask": jnp.bool_,
    "segment_ids": jnp.int32,
    "positions": jnp.int32,
}
# How a metric of the parts becomes one of the batch, by the end of its name. The rest are means.
_REDUCTIONS: dict[str, Callable] = {
    "tokens": jnp.sum,
    "load": jnp.sum,
    "dropped": jnp.sum,
    "rounds": jnp.max,
}


def abstract_batch(
    config: RunConfig, *, mesh: Mesh | None = None, masked: bool = False
) -> dict[str, Any]:
    """The shapes and shardings of a batch of packed documents, for compiling ahead.

    `masked` adds the padding mask that batches of chats have.
    """
    shape = (config.train.batch_size, config.train.seq_len)
    placement = batch_sharding(mesh, shape[0])
    packed = config.data.reset_attention
    present = {"segment_ids": packed, "positions": packed or config.data.reset_positions}
    present["mask"] = masked
    return {
        name: jax.ShapeDtypeStruct(shape, dtype, sharding=placement)
        for name, dtype in _BATCH_TYPES.items()
        if present.get(name, True)
    }


def make_train_step(config: RunConfig, *, schedule_lag: float = 0) -> jax.stages.Wrapped:
    """A jitted `step(state, batch) -> (state, metrics)`, which donates the state it is given.

    The learning rate is that of `schedule_lag` steps earlier.
    """
    # 0 and 0.0 would trace two programs, and a resumed run would miss the compilation cache.
    return jax.jit(functools.partial(_train_step, config, float(schedule_lag)), donate_argnums=0)


def make_eval_step(config: RunConfig) -> jax.stages.Wrapped:
    """A jitted `step(model, batch)`, which gives the summed cross-entropy and the token count."""
    return jax.jit(functools.partial(_eval_step, config))


def _train_step(
    config: RunConfig, schedule_lag: float, state: TrainState, batch: Arrays
) -> tuple[TrainState, Arrays]:
    model = state.model
    slots, arrays = slots_of(model), arrays_of(model)
    weights = {key: arrays[key] for key, slot in slots.items() if slot.spec.trainable}
    spread = {key: moment_sharding(slots[key]) for key in weights}
    step_key = jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step)
    parts = config.train.accumulation
    # Each part is divided by an equal share of the batch's tokens, not by its own count, so the
    # mean over the parts is the batch's loss even where they hold unequal numbers of targets.
    total = weighted_targets(batch)[1].sum()
    normalizer = jnp.where(total > 0, total, 1) / parts

    def objective(weights: Arrays, part: Arrays, index: Array) -> tuple[Array, Arrays]:
        value, metrics = loss(
            with_arrays(model, weights),
            part,
            key=jax.random.fold_in(step_key, index),
            train=True,
            remat=config.train.remat,
            normalizer=normalizer,
        )
        return value / parts, {**metrics, "loss": value}

    def add_gradients(sums: Arrays, part: Arrays, index: Array) -> tuple[Arrays, Arrays]:
        grads, metrics = jax.grad(objective, has_aux=True)(weights, part, index)
        return optax.tree.add(sums, _pin(grads, spread)), metrics

    zeros = _pin(optax.tree.zeros_like(weights), spread)
    grads, metrics = _over_parts(add_gradients, zeros, batch, parts, model.mesh)
    metrics = {
        name: _REDUCTIONS.get(name.rpartition(".")[2], jnp.mean)(values, axis=0)
        for name, values in metrics.items()
    }

    with jax.named_scope("optimizer"):
        rate = learning_rate(config, state.step - schedule_lag)
        decays = {key: slots[key].spec.decay for key in weights}
        weights, moments = adamw(
            config.optimizer,
            _pin(weights, spread),
            grads,
            state.optimizer,
            rate=rate,
            decays=decays,
        )
        metrics |= {
            "learning_rate": rate,
            "grad_norm": optax.tree.norm(grads),
            "weight_norm": optax.tree.norm(weights),
        }
        arrays = weights | _moved_expert_biases(model, metrics)

    everywhere = sharding(model.mesh, (), ())
    state = TrainState(
        with_arrays(model, _pin(arrays, {key: slots[key].sharding for key in arrays})),
        optax.ScaleByAdamState(
            _pin(moments.count, everywhere), _pin(moments.mu, spread), _pin(moments.nu, spread)
        ),
        *_pin((state.step + 1, state.key), everywhere),
    )
    return state, _pin(metrics, everywhere)


def _eval_step(config: RunConfig, model: Model, batch: Arrays) -> Array:
    def add_loss(sums: Array, part: Arrays, _: Array) -> tuple[Array, None]:
        metrics = loss(model, part, train=False)[1]
        return sums + jnp.stack([metrics["cross_entropy"], 1]) * metrics["tokens"], None

    sums, _ = _over_parts(add_loss, jnp.zeros(2), batch, config.train.accumulation, model.mesh)
    return _pin(sums, sharding(model.mesh, (), ()))


def _over_parts(
    body: Callable[[Any, Arrays, Array], tuple[Any, Any]],
    carry: Any,
    batch: Arrays,
    parts: int,
    mesh: Mesh | None,
) -> tuple[Any, Any]:
    """Scan over consecutive parts of a batch. A single part needs no loop, nor its buffers."""
    if parts == 1:
        carry, output = body(carry, batch, jnp.int32(0))
        return carry, jax.tree.map(lambda x: x[None], output)
    cut = {
        name: constrain(x.reshape(parts, -1, x.shape[-1]), mesh, (None, "batch", None))
        for name, x in batch.items()
    }
    return jax.lax.scan(lambda carry, x: body(carry, *x), carry, (cut, jnp.arange(parts)))


def _moved_expert_biases(model: Model, metrics: Arrays) -> Arrays:
    """Each router's untrained bias, one step nearer to an even load over the whole batch."""
    moved, arrays = {}, arrays_of(model)
    for key, slot in slots_of(model).items():
        if not key.endswith(".expert_bias"):
            continue
        branches = model.config.stack[int(key.split(".")[1])].branches
        rate = next(b for b in branches if isinstance(b, MoEConfig)).router.expert_bias_rate
        loads = jnp.stack([metrics[name.replace("expert_bias", "load")] for name in slot.names])
        moved[key] = update_expert_bias(arrays[key], loads.reshape(slot.shape), rate)
    return moved


def _pin(tree: Any, placements: NamedSharding | dict[str, NamedSharding | None] | None) -> Any:
    """Constrain a tree's shardings. Without a mesh there are none."""
    if not jax.tree.leaves(placements):
        return tree
    return jax.lax.with_sharding_constraint(tree, placements)
