"""Keeping the load even: the balance loss, Sinkhorn, capacity and the expert bias.

The first three see `micro_batch` consecutive sequences at a time, wherever those lie on the mesh.
The last micro-batch may be short, and only `real` tokens count.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int, Real

from jaxmodel.config import RouterConfig
from jaxmodel.ops.padding import pad_to_multiple
from jaxmodel.sharding.shards import on_shards, shard_axes
from jaxmodel.support.errors import InputError

_SINKHORN_TOLERANCE = 1e-4
_SINKHORN_STEPS = 200
_SINKHORN_EPS = 1e-8
_SINKHORN_MAX_GAP = 8.0


def _split(x: Array, size: int, fill: float = 0) -> Array:
    """(batch, ...) as (micro-batches, size, ...), with `fill` after a short last one."""
    size = min(size, len(x))
    x = pad_to_multiple(x, 0, size, constant_values=fill)
    return x.reshape(-1, size, *x.shape[1:])


def _pool(x: Array, size: int, reduce: Callable = jnp.sum, fill: float = 0) -> Array:
    """Give each sequence the sum, or another reduction, over its micro-batch."""
    if size == 1:
        return x
    return jnp.repeat(reduce(_split(x, size, fill), axis=1), min(size, len(x)), axis=0)[: len(x)]


def balance_loss(
    probabilities: Float[Array, "batch seq experts"],
    chosen: Bool[Array, "batch seq experts"],
    real: Bool[Array, "batch seq"],
    config: RouterConfig,
) -> Float[Array, " batch"]:
    """Each row's term of its micro-batch's Switch loss, which is their mean over the tokens.

    It is 1 at an even load.
    """
    return _switch_loss(probabilities, chosen, real, config.top_k, config)


def group_losses(
    probabilities: Float[Array, "batch seq experts"],
    chosen: Bool[Array, "batch seq experts"],
    real: Bool[Array, "batch seq"],
    config: RouterConfig,
) -> tuple[Float[Array, " batch"], Float[Array, " batch"]]:
    """DeepSeek-V2's two losses over groups, which count a token's choices and its groups."""
    assert config.top_groups
    mass, choices = (
        x.reshape(*real.shape, config.groups, -1).sum(-1) for x in (probabilities, chosen)
    )
    return (
        _switch_loss(mass, choices, real, config.top_k, config),
        _switch_loss(mass, choices > 0, real, config.top_groups, config),
    )


def _switch_loss(
    probabilities: Array, choices: Array, real: Array, per_token: int, config: RouterConfig
) -> Array:
    size = 1 if config.balance == "seq_aux_loss" else config.micro_batch
    tokens = real.sum(1, dtype=jnp.float32)
    counts = (choices * real[..., None]).sum(1, dtype=jnp.float32)
    shares = _pool(counts, size) / (per_token * jnp.maximum(_pool(tokens, size), 1)[:, None])
    mass = jnp.where(real[..., None], probabilities, 0).sum(1)
    return choices.shape[-1] * (mass * shares).sum(1) / jnp.maximum(tokens, 1)


def sinkhorn(
    logits: Float[Array, "batch seq experts"],
    real: Bool[Array, "batch seq"],
    config: RouterConfig,
    mesh: Mesh | None,
) -> Float[Array, "batch seq experts"]:
    """Ranking values that give each expert an equal mass in each micro-batch."""
    # Each device iterates on its own micro-batches, so that no iteration waits for the others.
    count, rest = divmod(len(logits), config.micro_batch)
    rows = shard_axes(mesh, batch=1 if rest else count)
    run = on_shards(functools.partial(_sinkhorn, config), mesh, (rows, rows), rows)
    return run(jax.lax.stop_gradient(logits), real)


def _sinkhorn(config: RouterConfig, logits: Array, real: Array) -> Array:
    size, experts = config.micro_batch, logits.shape[-1]
    logits = config.sinkhorn_sharpness * logits
    # A token's factor absorbs the shift, which keeps the exponential finite.
    logits -= logits.max(-1, keepdims=True)
    # So does an expert's. One whose logits are all far below the best would be lost in epsilon.
    best = jnp.where(real[..., None], logits, -jnp.inf).max(1)
    best = _pool(best, size, jnp.max, -jnp.inf)
    logits -= jnp.where(best > -jnp.inf, jnp.minimum(best + _SINKHORN_MAX_GAP, 0), 0)[:, None]
    kernel = jnp.where(real[..., None], jnp.exp(logits), 0)
    tokens = jnp.maximum(_pool(real.sum(1), size), 1)[:, None, None]

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, factors, moving = state
        by_token = 1 / tokens / ((kernel * factors[:, None]).sum(-1, keepdims=True) + _SINKHORN_EPS)
        new = 1 / experts / (_pool((by_token * kernel).sum(1), size) + _SINKHORN_EPS)
        new = jnp.where(moving, new, factors)  # Each micro-batch stops on its own.
        return count + 1, new, jnp.abs(new - factors).mean(-1, keepdims=True) > _SINKHORN_TOLERANCE

    start = jnp.int32(0), jnp.ones_like(logits[:, 0]), jnp.ones((len(logits), 1), bool)
    _, factors, _ = jax.lax.while_loop(
        lambda state: (state[0] < _SINKHORN_STEPS) & state[2].any(), step, start
    )
    usable = jnp.isfinite(factors).all(-1, keepdims=True)
    return logits + jnp.log(jnp.where(usable, factors, 1))[:, None]


def within_capacity(
    gates: Float[Array, "batch seq experts"],
    chosen: Bool[Array, "batch seq experts"],
    real: Bool[Array, "batch seq"],
    config: RouterConfig,
) -> Bool[Array, "batch seq experts"]:
    """The choices that their experts keep. Ties go to the earlier position, then row."""
    assert config.capacity_factor is not None
    batch, seq, experts = chosen.shape

    def by_position(x: Array) -> Array:
        x = _split(x, config.micro_batch).swapaxes(1, 2)
        return x.reshape(len(x), -1, experts)

    wanted = by_position(chosen & real[..., None])
    if config.drop_policy == "position":
        place = jnp.cumsum(wanted, axis=1) - 1
    else:
        keys = jnp.where(wanted, -by_position(jax.lax.stop_gradient(gates)), jnp.inf)
        place = jnp.argsort(jnp.argsort(keys, axis=1, stable=True), axis=1)
    # A table, because the ceiling of a float32 product can be one off.
    tokens = np.arange(wanted.shape[1] + 1)
    table = np.ceil(tokens * config.top_k / experts * config.capacity_factor).clip(max=tokens)
    capacity = jnp.asarray(table, jnp.int32)[_split(real, config.micro_batch).sum((1, 2))]
    kept = wanted & (place < capacity[:, None, None])
    return (
        kept.reshape(len(kept), seq, -1, experts).swapaxes(1, 2).reshape(-1, seq, experts)[:batch]
    )


def update_expert_bias(
    bias: Float[Array, "*layers experts"], load: Real[Array, "*layers experts"], rate: float
) -> Float[Array, "*layers experts"]:
    """Move each bias by `rate` towards an even load (arXiv 2408.15664).

    Call it once for each optimiser step, with the sum of that step's `aux["load"]`.
    """
    if jnp.shape(bias) != jnp.shape(load):
        raise InputError(f"bias {jnp.shape(bias)} and load {jnp.shape(load)} must have one shape")
    # Whole numbers throughout, since a rounded mean would move an expert that is exactly on it.
    counts: Int[Array, "*layers experts"] = jnp.asarray(load)
    mean, rest = jnp.divmod(counts.sum(-1, keepdims=True), counts.shape[-1])
    direction = jnp.where(counts == mean, jnp.sign(rest), jnp.where(counts < mean, 1, -1))
    return bias + rate * direction.astype(bias.dtype)
