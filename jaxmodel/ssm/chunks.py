"""The Mamba2 recurrence as matmuls over chunks, and token by token.

Letters: b batch, t and s tokens (reader and writer), g groups, r heads of a group, p head width,
n state width. A token with a step of zero changes nothing, so zeros are valid padding.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxmodel.layers.linear import einsum
from jaxmodel.ssm.carry import Span, from_chunks, states_around, to_chunks

State = Float[Array, "b g r p n"]
Output = Float[Array, "b t g r p"]


class Tokens(NamedTuple):
    """The scan's inputs. `step` and `log_decay` are float32, and the rest have one type."""

    x: Float[Array, "b t g r p"]
    step: Float[Array, "b t g r"]
    log_decay: Float[Array, "b t g r"]
    B: Float[Array, "b t g n"]
    C: Float[Array, "b t g n"]
    opens: Bool[Array, "b t"] | None


def advance(state: State, token: Tokens) -> tuple[State, Array]:
    """One token, given without its `t` axis: the new state and the float32 output."""
    x, B, C = (part.astype(jnp.float32) for part in (token.x, token.B, token.C))
    decay = jnp.exp(token.log_decay)
    if token.opens is not None:
        decay = jnp.where(token.opens[:, None, None], 0, decay)
    written = (token.step[..., None] * x)[..., None] * B[:, :, None, None]
    state = decay[..., None, None] * state + written
    return state, (state * C[:, :, None, None]).sum(-1)


def reference(tokens: Tokens, state: State, chunk_size: int) -> tuple[Output, State]:
    """The definition."""
    state, y = jax.lax.scan(advance, state, jax.tree.map(lambda x: x.swapaxes(0, 1), tokens))
    return y.swapaxes(0, 1), state


def span(chunk: Tokens) -> Span:
    """What these tokens do to the state."""
    later = _after(chunk.log_decay)
    weight, decay = jnp.exp(later) * chunk.step, jnp.exp(chunk.log_decay.sum(1))
    if chunk.opens is not None:
        weight = jnp.where(_after(chunk.opens.astype(jnp.int32))[..., None, None], 0, weight)
        decay = jnp.where(chunk.opens.any(1)[:, None, None], 0, decay)
    x = (chunk.x * weight[..., None]).astype(chunk.x.dtype)
    return Span(decay[..., None, None], einsum("bsgrp,bsgn->bgrpn", x, chunk.B, jnp.float32))


def _after(x: Array) -> Array:
    return jax.lax.cumsum(jnp.pad(x[:, 1:], [(0, 0), (0, 1), *[(0, 0)] * (x.ndim - 2)]), 1, True)


def outputs(chunk: Tokens, state: State) -> Output:
    size = chunk.x.shape[1]
    total = jnp.cumsum(chunk.log_decay, 1)
    sees, carried = jnp.tri(size, dtype=bool), jnp.exp(total)
    if chunk.opens is not None:
        document = jnp.cumsum(chunk.opens, 1)
        sees = sees & (document[:, :, None] == document[:, None])[:, None, None]
        carried = jnp.where(document[..., None, None], 0, carried)
    by_head = jnp.moveaxis(total, 1, -1)
    decay = jnp.exp(jnp.where(sees, by_head[..., None] - by_head[..., None, :], -jnp.inf))
    scores = einsum("btgn,bsgn->bgts", chunk.C, chunk.B, jnp.float32)
    mix = scores[:, :, None] * decay * jnp.moveaxis(chunk.step, 1, -1)[..., None, :]
    within = einsum("bgrts,bsgrp->btgrp", mix.astype(chunk.x.dtype), chunk.x, jnp.float32)
    before = einsum("btgn,bgrpn->btgrp", chunk.C, state, jnp.float32)
    return (within + before * carried[..., None]).astype(chunk.x.dtype)


def associative(tokens: Tokens, state: State, chunk_size: int) -> tuple[Output, State]:
    """All chunks at once, with their states combined in logarithmic depth."""
    chunks = to_chunks(tokens, chunk_size)
    entering, state = states_around(jax.vmap(span)(chunks), state)
    return from_chunks(jax.vmap(outputs)(chunks, entering), tokens.x.shape[1]), state


def sequential(tokens: Tokens, state: State, chunk_size: int) -> tuple[Output, State]:
    """One chunk at a time."""

    def body(state: State, chunk: Tokens) -> tuple[State, Output]:
        return span(chunk).apply(state), outputs(chunk, state)

    body = jax.checkpoint(body, prevent_cse=False)
    state, y = jax.lax.scan(body, state, to_chunks(tokens, chunk_size))
    return from_chunks(y, tokens.x.shape[1]), state
