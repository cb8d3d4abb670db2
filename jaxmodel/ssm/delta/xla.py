"""The gated delta rule in chunks. Its gradient keeps only the state at the start of each."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxmodel.ops.kernels import tuning
from jaxmodel.ssm.delta import chunks
from jaxmodel.ssm.delta.chunks import Chunk
from jaxmodel.ssm.delta.reference import Output, State, Tokens
from jaxmodel.ssm.sweeps import BLOCK, Grid, advance, loop, tiles


class _Sweep(NamedTuple):
    """How the work is split: each step of the `grid` takes a `block` of chunks."""

    platform: str
    grid: Grid
    block: int

    def run(
        self, step: Callable, span: Callable, state: State, arrays: Any, like: Any, reverse: bool
    ) -> tuple[State, Any]:
        """`step(state, parts)` gives the next state and the results. One chunk needs no `span`."""

        def emit(parts: Any, state: State) -> Any:
            return step(state, parts)[1]

        together = functools.partial(advance, span, emit, self.block, reverse)
        return loop(together if self.block > 1 else step, state, arrays, like, self.grid, reverse)


def scan(name: str, platform: str, tokens: Tokens, state: State, size: int) -> tuple[Output, State]:
    """The output and the last state, in chunks of `size` tokens."""
    length, groups = tokens.k.shape[1:3]
    block, sizes = min(length // size, BLOCK) if name == "associative" else 1, tuning(platform)
    split = tiles(state.shape, groups, sizes.delta_tile / block)
    grid = Grid(length, size * block, *split, sizes.lanes)
    state, y = _scan(_Sweep(platform, grid, block), tokens, state)
    return y, state


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scan(sweep: _Sweep, tokens: Tokens, state: State) -> tuple[State, Output]:
    return _forward(sweep, tokens, state, keep=False)[0]


def _forward(sweep: _Sweep, tokens: Tokens, state: State, keep: bool = True) -> tuple:
    prepare = functools.partial(Chunk.of, sweep.platform)

    def step(state: State, tokens: Tokens) -> tuple[State, tuple]:
        after, y = chunks.forward(prepare(tokens), state)
        return after, (y, state[:, None] if keep else None)

    shape = (len(state), sweep.grid.steps * sweep.block, *state.shape[1:])
    like = tokens.v, jax.ShapeDtypeStruct(shape, state.dtype) if keep else None
    state, (y, states) = sweep.run(
        step, lambda tokens: chunks.span(prepare(tokens)), state, tokens, like, False
    )
    return (state, y), (tokens, states)


def _backward(sweep: _Sweep, residuals: tuple, cotangents: tuple) -> tuple:
    prepare, (dstate, dy) = functools.partial(Chunk.of, sweep.platform), cotangents

    def step(dstate: State, parts: tuple) -> tuple[State, Tokens]:
        tokens, state, dy = parts
        groups = tokens.k.shape[2]
        return chunks.backward(sweep.platform, prepare(tokens), groups, state[:, 0], dy, dstate)

    def span(parts: tuple) -> Any:
        return chunks.backward_span(prepare(parts[0]), parts[-1])

    like = residuals[0]._replace(resets=None)
    dstate, dtokens = sweep.run(step, span, dstate, (*residuals, dy), like, True)
    return dtokens, dstate


_scan.defvjp(_forward, _backward)
