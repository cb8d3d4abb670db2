"""The Mamba2 recurrence without chunks: token by token, and its effect on the state in one sum."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmodel.layers.linear import einsum
from jaxmodel.ssm.carry import Span
from jaxmodel.ssm.chunks import Output, Skip, Tokens

HeadState = Float[Array, "b h p n"]


def advance(D: Skip, state: HeadState, token: Tokens) -> tuple[HeadState, Float[Array, "b h p"]]:
    """One token, given without its `t` axis: the new state and the output."""
    x, B, C = (part.astype(jnp.float32) for part in (token.x, token.B, token.C))
    decay = jnp.exp(token.log_decay)
    if token.opens is not None:
        decay = jnp.where(token.opens[:, None], 0, decay)
    B = jnp.repeat(B, x.shape[1] // B.shape[1], axis=1)
    state = decay[..., None, None] * state + (token.step[..., None] * x)[..., None] * B[:, :, None]
    y = einsum("bgcn,bgn->bgc", state.reshape(*C.shape[:2], -1, C.shape[-1]), C)
    return state, (y.reshape(x.shape) + D * x).astype(token.x.dtype)


def reference(tokens: Tokens, D: Skip, state: HeadState) -> tuple[Output, HeadState]:
    """The definition of the scan."""
    time_first = jax.tree.map(lambda x: x.swapaxes(0, 1), tokens)
    state, y = jax.lax.scan(functools.partial(advance, D), state, time_first)
    return y.swapaxes(0, 1), state


@jax.checkpoint
def span(tokens: Tokens) -> Span:
    """What any number of tokens do to the state, for the cost of one matmul."""
    x, B = tokens.x, tokens.B
    weight = jnp.exp(_sum_after(tokens.log_decay)) * tokens.step
    decay = jnp.exp(tokens.log_decay.sum(1))
    if tokens.opens is not None:
        weight = jnp.where(_sum_after(tokens.opens[..., None].astype(jnp.int32)), 0, weight)
        decay = jnp.where(tokens.opens.any(1, keepdims=True), 0, decay)
    written = (x * weight[..., None]).astype(x.dtype).reshape(*B.shape[:3], -1)
    added = einsum("btgc,btgn->bgcn", written, B, jnp.float32)
    return Span(decay[..., None, None], added.reshape(len(x), *x.shape[2:], -1))


def _sum_after(x: Float[Array, "b t h"]) -> Float[Array, "b t h"]:
    # Summed from the end, so the tokens that still matter there have small, accurate sums.
    return jax.lax.cumsum(jnp.pad(x[:, 1:], ((0, 0), (0, 1), (0, 0))), 1, reverse=True)
