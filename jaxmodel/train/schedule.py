"""The learning rate at each point of a run, as Megatron computes it."""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxmodel.config import RunConfig

_DECAYS = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + jnp.cos(jnp.pi * progress)) / 2,
    "exponential": lambda progress: 2 * 0.5**progress - 1,
    "minus_sqrt": lambda progress: 1 - jnp.sqrt(progress),
}


def learning_rate(config: RunConfig, steps_done: ArrayLike) -> Float[Array, "..."]:
    """The rate of the step that follows `steps_done` steps, which may be fractional."""
    c = config.optimizer
    done = jnp.asarray(steps_done, jnp.float32)
    end = c.decay_steps or config.train.steps

    def decayed(shape: str, start: float) -> Array:
        progress = jnp.clip((done - start) / max(end - start, 1e-9), 0, 1)
        return c.min_lr + (c.lr - c.min_lr) * _DECAYS[shape](progress)

    match c.decay:
        case "constant":
            rate = jnp.full_like(done, c.lr)
        case "linear" | "cosine":
            rate = decayed(c.decay, c.warmup_steps)
        case "wsd":
            rate = decayed(c.final_decay, end - (c.final_decay_steps or end / 10))
        case "inverse_sqrt":
            sample = 1 / config.train.batch_size  # Megatron counts samples, and at least one.
            rate = c.lr * jnp.sqrt(max(c.warmup_steps, sample) / jnp.maximum(done, sample))
            rate = jnp.where(done > end, c.min_lr, jnp.maximum(rate, c.min_lr))
    if not c.warmup_steps:
        return rate
    warming = c.warmup_init_lr + (c.lr - c.warmup_init_lr) * done / c.warmup_steps
    return jnp.where(done <= c.warmup_steps, warming, rate)
