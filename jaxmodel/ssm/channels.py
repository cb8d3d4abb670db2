"""The Mamba-1 recurrence, whose decay differs for every channel and column of the state.

Letters: b batch, t tokens, n state width, d channels. Channels come last, since there are enough
of them to fill a vector unit. Everything is float32, and zeros are valid padding.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxmodel.ssm.carry import Span, from_chunks, states_after, to_chunks

State = Float[Array, "b n d"]
Rates = Float[Array, "n d"]
Output = Float[Array, "b t d"]


class Tokens(NamedTuple):
    """The scan's inputs."""

    x: Float[Array, "b t d"]
    step: Float[Array, "b t d"]
    B: Float[Array, "b t n"]
    C: Float[Array, "b t n"]
    opens: Bool[Array, "b t"] | None


def _spans(A: Rates, tokens: Tokens) -> Span:
    """What each token does to the state."""
    decay = jnp.exp(tokens.step[..., None, :] * A)
    if tokens.opens is not None:
        decay = jnp.where(tokens.opens[..., None, None], 0, decay)
    return Span(decay, (tokens.step * tokens.x)[..., None, :] * tokens.B[..., None])


def _time_first(tokens: Tokens) -> Tokens:
    return jax.tree.map(lambda x: x.swapaxes(0, 1), tokens)


def advance(A: Rates, state: State, token: Tokens) -> tuple[State, Array]:
    """One token, given without its `t` axis: the new state and the output."""
    state = _spans(A, token).apply(state)
    return state, (state * token.C[..., None]).sum(-2)


def reference(tokens: Tokens, A: Rates, state: State, chunk_size: int) -> tuple[Output, State]:
    """The definition."""
    state, y = jax.lax.scan(functools.partial(advance, A), state, _time_first(tokens))
    return y.swapaxes(0, 1), state


def associative(tokens: Tokens, A: Rates, state: State, chunk_size: int) -> tuple[Output, State]:
    """One chunk at a time, with its tokens combined in logarithmic depth."""

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def body(state: State, chunk: Tokens) -> tuple[State, Output]:
        chunk = _time_first(chunk)
        states = states_after(_spans(A, chunk), state)
        return states[-1], (states * chunk.C[..., None]).sum(-2).swapaxes(0, 1)

    state, y = jax.lax.scan(body, state, to_chunks(tokens, chunk_size))
    return from_chunks(y, tokens.x.shape[1]), state


def sequential(tokens: Tokens, A: Rates, state: State, chunk_size: int) -> tuple[Output, State]:
    """Token by token."""

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def body(state: State, chunk: Tokens) -> tuple[State, Output]:
        return reference(chunk, A, state, chunk_size)[::-1]

    state, y = jax.lax.scan(body, state, to_chunks(tokens, chunk_size))
    return from_chunks(y, tokens.x.shape[1]), state


SCANS = {"associative": associative, "sequential": sequential, "reference": reference}
