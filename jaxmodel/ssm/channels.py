"""The Mamba-1 recurrence, whose decay differs for every channel and column of the state.

Letters: b batch, t tokens, n state width, d channels. Channels come last, since there are enough
of them to fill a vector unit. Everything is float32, and zeros are valid padding.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxmodel.layers.linear import einsum
from jaxmodel.ssm.carry import Span, states_after
from jaxmodel.ssm.sweeps import fill_chunks, loop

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


def _read(states: Array, keys: Array) -> Array:
    return einsum("...n,...nd->...d", keys, states)


def advance(A: Rates, state: State, token: Tokens) -> tuple[State, Float[Array, "b d"]]:
    """One token, given without its `t` axis: the new state and the output."""
    state = _spans(A, token).apply(state)
    return state, _read(state, token.C)


def token_by_token(A: Rates, state: State, tokens: Tokens) -> tuple[State, Output]:
    """The definition."""
    state, y = jax.lax.scan(functools.partial(advance, A), state, _time_first(tokens))
    return state, y.swapaxes(0, 1)


def all_at_once(A: Rates, state: State, tokens: Tokens) -> tuple[State, Output]:
    """The tokens combined in logarithmic depth. This holds a state for each of them."""
    tokens = _time_first(tokens)
    states = states_after(_spans(A, tokens), state)
    return states[-1], _read(states, tokens.C).swapaxes(0, 1)


def _token_by_token_gradients(
    A: Rates, state: State, tokens: Tokens, dy: Output, dstate: State
) -> tuple[Rates, State, Tokens]:
    """Written out, since this keeps one array for each token, where autodiff keeps several."""

    def ahead(state: State, token: Tokens) -> tuple[State, State]:
        return _spans(A, token).apply(state), state

    def back(carry: tuple[State, State], parts: tuple) -> tuple[tuple[State, State], Tokens]:
        (dA, dstate), (before, token, dy) = carry, parts
        span = _spans(A, token)
        dstate = dstate + token.C[..., None] * dy[:, None]
        dwrite = _read(dstate, token.B)
        dB = einsum("bnd,bd->bn", dstate, token.step * token.x)
        dC = einsum("bnd,bd->bn", span.apply(before), dy)
        dstate = dstate * span.decay
        dlog_decay = dstate * before
        dstep = _read(dlog_decay * A, jnp.ones_like(token.B)) + dwrite * token.x
        dA = dA + dlog_decay * token.step[:, None]
        return (dA, dstate), Tokens(dwrite * token.step, dstep, dB, dC, None)

    tokens = _time_first(tokens)
    parts = (jax.lax.scan(ahead, state, tokens)[1], tokens, dy.swapaxes(0, 1))
    (dA, dstate), dtokens = jax.lax.scan(back, (jnp.zeros_like(state), dstate), parts, reverse=True)
    return dA.sum(0), dstate, _time_first(dtokens)


def _all_at_once_gradients(
    A: Rates, state: State, tokens: Tokens, dy: Output, dstate: State
) -> tuple[Rates, State, Tokens]:
    dA, dstate, dtokens = jax.vjp(all_at_once, A, state, tokens)[1]((dstate, dy))
    return dA, dstate, dtokens._replace(opens=None)


_GRADIENTS: dict[Callable, Callable] = {
    token_by_token: _token_by_token_gradients,
    all_at_once: _all_at_once_gradients,
}


def chunked(
    scan: Callable, A: Rates, state: State, tokens: Tokens, size: int
) -> tuple[State, Output]:
    """`scan` on one chunk at a time. The gradient keeps only the state that enters each."""
    length = tokens.x.shape[1]
    state, y = _chunked(scan, -(-length // size), A, state, fill_chunks(tokens, size))
    return state, y[:, :length]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _chunked(
    scan: Callable, count: int, A: Rates, state: State, tokens: Tokens
) -> tuple[State, Output]:
    return loop(functools.partial(scan, A), state, tokens, count)


def _forward(scan: Callable, count: int, A: Rates, state: State, tokens: Tokens) -> tuple:
    def body(state: State, chunk: Tokens) -> tuple[State, tuple[Output, Array]]:
        leaving, y = scan(A, state, chunk)
        return leaving, (y, state[:, None])

    state, (y, entering) = loop(body, state, tokens, count)
    return (state, y), (A, entering, tokens)


def _backward(scan: Callable, count: int, kept: tuple, cotangents: tuple) -> tuple:
    (A, entering, tokens), (dstate, dy) = kept, cotangents

    def body(carry: tuple[Rates, State], parts: tuple) -> tuple[tuple[Rates, State], Tokens]:
        state, chunk, dy = parts
        dA, dstate, dchunk = _GRADIENTS[scan](A, state[:, 0], chunk, dy, carry[1])
        return (carry[0] + dA, dstate), dchunk

    carry, dtokens = loop(body, (jnp.zeros_like(A), dstate), (entering, tokens, dy), count, True)
    return *carry, dtokens


_chunked.defvjp(_forward, _backward)
