"""From hidden states to each token's experts and gates, in float32."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxmodel.config import RouterConfig
from jaxmodel.layers.auxiliary import Aux
from jaxmodel.moe.balance import balance_loss, group_losses, sinkhorn, within_capacity
from jaxmodel.moe.sparsemixer import sparsemixer


class Routing(NamedTuple):
    """The choices, best first. A choice is not `kept` if it was dropped or is padding's."""

    experts: Int[Array, "batch seq k"]
    gates: Float[Array, "batch seq k"]
    kept: Bool[Array, "batch seq k"]
    scores: Float[Array, "batch seq experts"]
    aux: Aux


def route(
    logits: Float[Array, "batch seq experts"],
    config: RouterConfig,
    *,
    expert_bias: Float[Array, " experts"] | None = None,
    mask: Bool[Array, "batch seq"] | None = None,
    train: bool = False,
    key: PRNGKeyArray | None = None,
    mesh: Mesh | None = None,
) -> Routing:
    """Choose and gate as `config` says. Gradients flow through the gates and losses only.

    Given a `key`, sparsemixer samples its choices.
    """
    real = jnp.ones(logits.shape[:2], bool) if mask is None else mask
    affinity = jax.nn.sigmoid(logits) if config.score == "sigmoid" else jax.nn.softmax(logits)
    scores = logits if config.score in ("softmax", "sparsemixer") else affinity
    if expert_bias is not None:
        scores = scores + expert_bias
    if config.balance == "sinkhorn" and train:
        ranking = scores = sinkhorn(logits, real, config, mesh)
    elif config.groups:
        ranking = scores = _limit_to_groups(jax.lax.stop_gradient(scores), config)
    else:  # The logits have the same order, and do not saturate.
        ranking = logits if expert_bias is None else scores
    if config.score == "sparsemixer":
        experts, gates = sparsemixer(logits, config.top_k, config.sparsemixer_eps, key)
    else:
        experts = _largest(ranking, config.top_k)
    picks = experts[..., None] == jnp.arange(logits.shape[-1])
    chosen = picks.any(-2)

    # Ratios of affinities come from their logarithms, since all of them may underflow.
    logs = jax.nn.log_sigmoid(logits) if config.score == "sigmoid" else logits
    if config.score == "sparsemixer":
        gates = config.scale * gates
    elif config.score == "softmax" or config.normalize:
        gates = config.scale * jax.nn.softmax(_pick(logs, picks))
    else:
        gates = config.scale * _pick(affinity, picks)
    served = chosen & real[..., None]
    if config.capacity_factor:
        by_expert = jnp.where(picks, gates[..., None], 0).sum(-2)
        served = within_capacity(by_expert, chosen, real, config)
        kept = (picks & served[..., None, :]).any(-1)
    else:
        kept = jnp.broadcast_to(real[..., None], experts.shape)

    shares = _sigmoid_shares(logs, config.top_k) if config.score == "sigmoid" else affinity
    balance = balance_loss(shares, chosen, real, config)
    squares = jnp.where(real, jnp.square(jax.nn.logsumexp(logits, axis=-1)), 0)
    z = squares.sum(1) / jnp.maximum(real.sum(1), 1)
    terms = [(config.balance_weight, balance), (config.z_weight, z)]
    if config.group_weight or config.traffic_weight:
        losses = group_losses(shares, chosen, real, config)
        terms += zip((config.group_weight, config.traffic_weight), losses, strict=True)
    aux = Aux(
        losses={
            "loss": sum((weight * term for weight, term in terms if weight), jnp.zeros_like(z))
        },
        means={"balance_loss": balance, "z_loss": z},
        sums={
            "load": served.sum(1, dtype=jnp.int32),
            "dropped": (real[..., None] & ~kept).sum((1, 2), dtype=jnp.int32),
        },
    )
    return Routing(experts, jnp.where(kept, gates, 0), kept, scores, aux)


def _largest(values: Array, k: int) -> Array:
    """The indices of the k largest values along the last axis; the lower one wins a tie.

    Unlike `lax.top_k`, k passes of argmax need no sort and stay sharded like their input.
    """
    values, found = jax.lax.stop_gradient(values), []
    for _ in range(k):
        found.append(values.argmax(-1).astype(jnp.int32))
        values = jnp.where(found[-1][..., None] == jnp.arange(values.shape[-1]), -jnp.inf, values)
    return jnp.stack(found, axis=-1)


def _pick(values: Array, picks: Array) -> Array:
    """`take_along_axis` by one-hot rows, whose gradient needs no scatter."""
    return jnp.where(picks, values[..., None, :], 0).sum(-1)


def _sigmoid_shares(logs: Array, top_k: int) -> Array:
    """The sigmoids over their sum, for the balance loss, from their logarithms.

    For top 1, Megatron takes the sigmoids as they are, so lowering every logit ends its loss.
    Here that holds only while they sum to at least 1.
    """
    total = jax.nn.logsumexp(logs, axis=-1, keepdims=True)
    return jnp.exp(logs - (jnp.minimum(total, 0) if top_k == 1 else total))


def _limit_to_groups(scores: Array, config: RouterConfig) -> Array:
    """The scores, with minus infinity outside each token's best groups."""
    assert config.groups
    assert config.top_groups
    grouped = scores.reshape(*scores.shape[:-1], config.groups, -1)
    best = _largest(grouped, config.ranked_per_group)
    group_scores = _pick(grouped, best[..., None] == jnp.arange(grouped.shape[-1])).sum(-1)
    allowed = (
        _largest(group_scores, config.top_groups)[..., None] == jnp.arange(config.groups)
    ).any(-2)
    return jnp.where(allowed[..., None], grouped, -jnp.inf).reshape(scores.shape)
