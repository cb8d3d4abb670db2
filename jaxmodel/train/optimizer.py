"""AdamW as Megatron runs it, and where its moments lie on the mesh."""

import math
from collections.abc import Mapping

import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxmodel.config import OptimizerConfig, RunConfig
from jaxmodel.layers.weights import Slot

_DATA_AXES = ("dp", "fsdp", "cp", "ep")

Arrays = dict[str, Array]


def learning_rate(config: RunConfig, steps_done: ArrayLike) -> Float[Array, "..."]:
    """The rate of the step that follows `steps_done` steps, which need not be whole."""
    c = config.optimizer
    done = jnp.asarray(steps_done, jnp.float32)
    end = c.decay_steps or config.train.steps
    progress = jnp.clip((done - c.warmup_steps) / max(end - c.warmup_steps, 1e-9), 0, 1)
    match c.decay:
        case "constant":
            rate = jnp.full_like(done, c.lr)
        case "linear":
            rate = c.min_lr + (c.lr - c.min_lr) * (1 - progress)
        case "cosine":
            rate = c.min_lr + (c.lr - c.min_lr) * (1 + jnp.cos(jnp.pi * progress)) / 2
        case "inverse_sqrt":
            sample = 1 / config.train.batch_size  # Megatron counts samples, and at least one.
            rate = c.lr * jnp.sqrt(max(c.warmup_steps, sample) / jnp.maximum(done, sample))
            rate = jnp.where(done > end, c.min_lr, jnp.maximum(rate, c.min_lr))
    if not c.warmup_steps:
        return rate
    warming = c.warmup_init_lr + (c.lr - c.warmup_init_lr) * done / c.warmup_steps
    return jnp.where(done <= c.warmup_steps, warming, rate)


def adamw(
    config: OptimizerConfig,
    weights: Arrays,
    grads: Arrays,
    moments: optax.ScaleByAdamState,
    *,
    rate: Array,
    decays: Mapping[str, bool],
) -> tuple[Arrays, optax.ScaleByAdamState]:
    """One update. The rate comes from outside, so that new moments can join a schedule midway."""
    chain = optax.chain(
        optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity(),
        optax.scale_by_adam(config.beta1, config.beta2, config.eps),
        optax.add_decayed_weights(config.weight_decay, mask=dict(decays)),
        optax.scale(-rate),
    )
    clipping, _, *rest = chain.init(weights)
    updates, (_, moments, *_) = chain.update(grads, (clipping, moments, *rest), weights)
    return optax.apply_updates(weights, updates), moments


def moment_sharding(slot: Slot) -> NamedSharding | None:
    """The weight's own sharding, cut further by each data axis that would hold copies (ZeRO-1)."""
    if slot.sharding is None:
        return None
    mesh = slot.sharding.mesh
    spec = [*slot.sharding.spec, *[None] * (len(slot.shape) - len(slot.sharding.spec))]
    parts = [(part,) if isinstance(part, str) else tuple(part or ()) for part in spec]
    for axis in _DATA_AXES:
        count = mesh.shape.get(axis, 1)
        if count == 1 or any(axis in part for part in parts):
            continue
        local = {
            index: slot.shape[index] // math.prod(mesh.shape[name] for name in parts[index])
            for index in range(slot.stacked, len(parts))  # The scan slices the stacked axis.
        }
        if fitting := [index for index, size in local.items() if size % count == 0]:
            parts[max(fitting, key=local.__getitem__)] += (axis,)
    return NamedSharding(mesh, PartitionSpec(*(part or None for part in parts)))
