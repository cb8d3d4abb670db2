"""The chunked Mamba2 scan. Its gradient keeps only the state that enters each chunk."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxmodel.ssm import chunks
from jaxmodel.ssm.carry import Span
from jaxmodel.ssm.chunks import Output, Skip, State, Tokens
from jaxmodel.ssm.recurrence import HeadState
from jaxmodel.ssm.sweeps import fill_chunks


def chunked(
    sweep: Callable, tokens: Tokens, D: Skip, state: HeadState, size: int
) -> tuple[Output, HeadState]:
    """The output and the last state, in chunks of `size` tokens that `sweep` connects."""
    batch, length, groups, _ = tokens.B.shape
    state = jnp.moveaxis(state.reshape(batch, groups, -1, *state.shape[2:]), -1, 2)
    state, y = _scan(sweep, -(-length // size), fill_chunks(tokens, size), D, state)
    return y[:, :length], _by_head(state)


def _by_head(state: State) -> HeadState:
    state = jnp.moveaxis(state, 2, -1)
    return state.reshape(len(state), -1, *state.shape[3:])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _scan(
    sweep: Callable, count: int, tokens: Tokens, D: Skip, state: State
) -> tuple[State, Output]:
    def emit(chunk: Tokens, state: State) -> Output:
        return chunks.outputs(chunk, D, state)

    return sweep(chunks.span, emit, state, tokens, count, False)


def _forward(sweep: Callable, count: int, tokens: Tokens, D: Skip, state: State) -> tuple:
    def emit(chunk: Tokens, state: State) -> tuple[Output, Array]:
        return chunks.outputs(chunk, D, state), state[:, None]

    state, (y, entering) = sweep(chunks.span, emit, state, tokens, count, False)
    return (state, y), (tokens, D, entering)


def _backward(sweep: Callable, count: int, kept: tuple, cotangents: tuple) -> tuple:
    (tokens, D, entering), (dstate, dy) = kept, cotangents

    def span(parts: tuple) -> Span:
        chunk, _, dy = parts
        return chunks.backward_span(chunk, dy)

    def emit(parts: tuple, dstate: State) -> tuple[Tokens, Array]:
        chunk, state, dy = parts
        return chunks.gradients(chunk, D, state[:, 0], dy, dstate)

    dstate, (dtokens, dD) = sweep(span, emit, dstate, (tokens, entering, dy), count, True)
    return dtokens, dD.sum((0, 1)), dstate


_scan.defvjp(_forward, _backward)
