"""Dropless dispatch in bounded memory, on one device.

With M choices on a device and n peers, a round carries up to 2M / n rows to each peer, so buffers
hold 2M rows however many peers there are. An even load takes one round. A skewed one takes more,
and drops nothing.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmodel.config import MoEConfig
from jaxmodel.moe import reference
from jaxmodel.moe.exchange import EXCHANGES, plan_round
from jaxmodel.moe.experts import count_experts, gathered_experts, should_gather, sorted_experts
from jaxmodel.moe.permutation import permute, sort_choices, unpermute
from jaxmodel.ops.kernels import choose
from jaxmodel.ops.matmul import Weights

HEADROOM = 2
"""A round's quota for each peer, as a multiple of the even share."""


def dispatch(
    weights: Weights,
    x: Float[Array, "tokens hidden"],
    experts: Int[Array, "tokens k"],
    gates: Float[Array, "tokens k"],
    *,
    config: MoEConfig,
    platform: str,
    peers: tuple[str, ...] = (),
) -> tuple[Float[Array, "tokens hidden"], Int[Array, ""]]:
    """The gated sum of each token's experts, and the number of rounds that it took.

    `weights` are this device's experts. `experts` are ids among the E experts of all devices along
    the mesh axes `peers`, and the id E marks a dropped choice.
    """
    mlp = functools.partial(sorted_experts, config=config, platform=platform)
    count = jax.lax.axis_size(peers) if peers else 1
    local = count_experts(weights)
    if config.implementation == "reference":
        own = functools.partial(mlp, weights)
        return reference.dispatch(own, local, x, experts, gates, peers), jnp.int32(1)
    if count == 1 and should_gather(experts.size, local, config, platform):
        return gathered_experts(weights, x, experts, gates, config, platform), jnp.int32(1)
    permutation, sizes = sort_choices(experts, count * local)
    if count == 1:
        return unpermute(
            mlp(weights, permute(x, permutation), sizes), gates, permutation
        ), jnp.int32(1)

    quota = -(-HEADROOM * experts.size // count)
    counts = jax.lax.all_gather(sizes, peers).reshape(count, count, -1)
    exchange = EXCHANGES[choose("expert exchange", platform, x.dtype).name]

    def one_round(number: Any, tables: tuple, inputs: tuple) -> Array:
        (permutation, counts), (weights, x, gates) = tables, inputs
        plan = plan_round(counts, number, quota, peers)
        return exchange(functools.partial(mlp, weights), x, gates, permutation, plan)

    if quota >= experts.size:
        return one_round(0, (permutation, counts), (weights, x, gates)), jnp.int32(1)
    # The peers have the same counts, so they agree on this, and wait for no other device.
    rounds = jnp.maximum(-(-counts.sum(-1).max() // quota), 1)
    return _sum_rounds(one_round, rounds, (permutation, counts), (weights, x, gates)), rounds


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum_rounds(one_round: Callable, rounds: Array, tables: tuple, inputs: tuple) -> Array:
    """The sum over the rounds. Only the first keeps residuals; the others are recomputed.

    The loops have a dynamic length, so rounds that are not needed cost nothing. Differentiating a
    scan of conds would add a zero gradient to every weight for each of them.
    """
    return _forward(one_round, rounds, tables, inputs)[0]


def _add_later_rounds(first: Any, rounds: Array, term: Callable[[Array], Any]) -> Any:
    with jax.named_scope("extra_rounds"):
        return jax.lax.fori_loop(
            1, rounds, lambda number, total: jax.tree.map(jnp.add, total, term(number)), first
        )


def _forward(one_round: Callable, rounds: Array, tables: tuple, inputs: tuple) -> tuple:
    first, pull_back = jax.vjp(functools.partial(one_round, 0, tables), inputs)
    y = _add_later_rounds(first, rounds, lambda number: one_round(number, tables, inputs))
    return y, (pull_back, rounds, tables, inputs)


def _backward(one_round: Callable, residuals: tuple, cotangent: Array) -> tuple:
    pull_back, rounds, tables, inputs = residuals

    def gradients(number: Array) -> tuple:
        return jax.vjp(functools.partial(one_round, number, tables), inputs)[1](cotangent)

    return None, None, *_add_later_rounds(pull_back(cotangent), rounds, gradients)


_sum_rounds.defvjp(_forward, _backward)
