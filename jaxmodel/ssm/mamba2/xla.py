"""The Mamba2 scan in chunks. Its gradient keeps only the state at the start of each."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmodel.ops.dots import einsum
from jaxmodel.ops.kernels import tuning
from jaxmodel.ssm.carry import Span
from jaxmodel.ssm.mamba2 import chunks
from jaxmodel.ssm.mamba2.chunks import State
from jaxmodel.ssm.mamba2.reference import HeadState, Output, Skip, Tokens
from jaxmodel.ssm.sweeps import BLOCK, Grid, advance, loop, tiles


class _Sweep(NamedTuple):
    """How the work is split: each step of the `grid` takes a `block` of chunks."""

    platform: str
    grid: Grid
    block: int

    def run(
        self, span: Callable, emit: Callable, state: State, arrays: Any, like: Any, reverse: bool
    ) -> tuple[State, Any]:
        body = functools.partial(advance, span, emit, self.block, reverse)
        return loop(body, state, arrays, like, self.grid, reverse)


def scan(
    name: str, platform: str, tokens: Tokens, D: Skip, state: HeadState, size: int
) -> tuple[Output, HeadState]:
    """The output and the last state, in chunks of `size` tokens."""
    batch, length, groups, _ = tokens.B.shape
    block = min(length // size, BLOCK) if name == "associative" else 1
    tile, lanes = tuning(platform).mamba2_tile, tuning(platform).lanes
    if block > 1:  # It takes fewer rows or heads, and so needs little more memory than one chunk.
        shrink = block if length < 2 * BLOCK * size else max(block // 2, 1)
        tile, lanes = min(tile * lanes, state.size) / shrink, 1
    elif state.size <= tile * lanes:  # Splitting what fits is no faster, and compiles for longer.
        tile = state.size
    grid = Grid(length, size * block, *tiles(state.shape, groups, tile), lanes)
    state = state.reshape(batch, max(groups, grid.columns), -1, *state.shape[2:])
    # With a D for each chunk, its gradient is a result like the others.
    D = jnp.broadcast_to(D, (batch, grid.steps * block, *D.shape))
    state, y = _scan(_Sweep(platform, grid, block), tokens, D, jnp.moveaxis(state, -1, 2))
    state = jnp.moveaxis(state, 2, -1)
    return y, state.reshape(batch, -1, *state.shape[3:])


@jax.checkpoint
def sequence_span(tokens: Tokens) -> Span:
    """What any number of tokens do to a `HeadState`, for the cost of one matmul."""
    x, B = tokens.x, tokens.B
    weight = jnp.exp(_sum_after(tokens.log_decay)) * tokens.step
    decay = jnp.exp(tokens.log_decay.sum(1))
    if tokens.resets is not None:
        weight = jnp.where(_sum_after(tokens.resets[..., None].astype(jnp.int32)), 0, weight)
        decay = jnp.where(tokens.resets.any(1, keepdims=True), 0, decay)
    written = (x * weight[..., None]).astype(x.dtype).reshape(*B.shape[:3], -1)
    added = einsum("btgc,btgn->bgcn", written, B, jnp.float32)
    return Span(decay[..., None, None], added.reshape(len(x), *x.shape[2:], -1))


def _sum_after(x: Float[Array, "b t h"]) -> Float[Array, "b t h"]:
    # Summed from the end, so the tokens that still matter there have small, accurate sums.
    return jax.lax.cumsum(jnp.pad(x[:, 1:], ((0, 0), (0, 1), (0, 0))), 1, reverse=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scan(sweep: _Sweep, tokens: Tokens, D: Array, state: State) -> tuple[State, Output]:
    return _forward(sweep, tokens, D, state, keep=False)[0]


def _forward(sweep: _Sweep, tokens: Tokens, D: Array, state: State, keep: bool = True) -> tuple:
    def span(parts: tuple) -> Span:
        return chunks.span(sweep.platform, parts[0])

    def emit(parts: tuple, state: State) -> tuple[Output, Array | None]:
        chunk, D = parts
        return chunks.outputs(sweep.platform, chunk, D, state), state[:, None] if keep else None

    states = jax.ShapeDtypeStruct((*D.shape[:2], *state.shape[1:]), state.dtype) if keep else None
    state, (y, states) = sweep.run(span, emit, state, (tokens, D), (tokens.x, states), False)
    return (state, y), (tokens, D, states)


def _backward(sweep: _Sweep, residuals: tuple, cotangents: tuple) -> tuple:
    (tokens, D, _), (dstate, dy) = residuals, cotangents

    def span(parts: tuple) -> Span:
        return chunks.backward_span(sweep.platform, parts[0], parts[-1])

    def emit(parts: tuple, dstate: State) -> tuple[Tokens, Array]:
        chunk, D, state, dy = parts
        return chunks.gradients(sweep.platform, chunk, D, state[:, 0], dy, dstate)

    like = tokens._replace(resets=None), D
    dstate, (dtokens, dD) = sweep.run(span, emit, dstate, (*residuals, dy), like, True)
    return dtokens, dD, dstate


_scan.defvjp(_forward, _backward)
