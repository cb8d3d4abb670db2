"""Scanning over the chunks of a sequence, a tile of rows and heads at a time.

Arrays are (batch, seq, heads, ...), and the state is (batch, heads, ...). In place of heads, an
array may have groups of them, or no third axis.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxmodel.ssm.carry import AnySpan, states_around

BLOCK = 4
"""How many chunks "associative" takes at once. All at once would need memory for each."""


class Grid(NamedTuple):
    """`length` tokens, `stride` at a time, in each of `rows` x `columns` tiles of rows and heads.

    An array has an entry for each token, or an equal number of them for each step.

    Attributes:
        lanes: How many tiles go side by side, as independent work for as many cores.
    """

    length: int
    stride: int
    rows: int = 1
    columns: int = 1
    lanes: int = 1

    @property
    def steps(self) -> int:
        return -(-self.length // self.stride)


def tiles(shape: tuple[int, ...], groups: int, limit: float) -> tuple[int, int]:
    """The fewest parts of the rows, and then of the heads, with states of `limit` entries."""
    batch, heads = shape[:2]
    splits = [(n, 1) for n in range(1, batch + 1) if batch % n == 0]
    splits += [
        (batch, n) for n in range(2, heads + 1) if heads % n == 0 and 0 in (n % groups, groups % n)
    ]
    return next((s for s in splits if math.prod(shape) <= limit * math.prod(s)), splits[-1])


def _part(size: int, count: int, index: Any) -> tuple[Any, int]:
    """The start and size of one of `count` parts. They share the entries of a shorter axis."""
    if count == 1:
        return 0, size
    return (
        (index * (size // count), size // count) if size >= count else (index // (count // size), 1)
    )


class _Window(NamedTuple):
    """The part of each array that one step of one tile reads and writes.

    A last step that would pass the end overlaps the one before, and reads zeros in the overlap.
    """

    grid: Grid
    row: Any
    step: Any
    column: Any

    def _locate(self, x: Array) -> tuple[list, list[int], Array | None]:
        """The corner, the sizes and, if there is an overlap, a mask of the tokens after it."""
        grid, fresh = self.grid, None
        if x.shape[1] == grid.length and grid.length % grid.stride:
            start = jnp.minimum(self.step * grid.stride, grid.length - grid.stride)
            fresh = start + jnp.arange(grid.stride) >= self.step * grid.stride
            fresh, tokens = jnp.expand_dims(fresh, range(1, x.ndim - 1)), (start, grid.stride)
        else:
            tokens = _part(x.shape[1], grid.steps, self.step)
        parts = [_part(len(x), grid.rows, self.row), tokens]
        parts += [_part(size, grid.columns, self.column) for size in x.shape[2:3]]
        parts += [(0, size) for size in x.shape[3:]]
        return [start for start, _ in parts], [size for _, size in parts], fresh

    def read(self, x: Array) -> Array:
        corner, sizes, fresh = self._locate(x)
        part = jax.lax.dynamic_slice(x, corner, sizes, allow_negative_indices=False)
        return part if fresh is None else jnp.where(fresh, part, jnp.zeros((), x.dtype))

    def write(self, x: Array, part: Array) -> Array:
        corner, sizes, fresh = self._locate(x)
        old = jax.lax.dynamic_slice(x, corner, sizes, allow_negative_indices=False)
        part = old + part if x.shape[2] < self.grid.columns else part
        part = part if fresh is None else jnp.where(fresh, part, old)
        return jax.lax.dynamic_update_slice(x, part, corner, allow_negative_indices=False)


def loop(
    body: Callable, state: Any, arrays: Any, results: Any, grid: Grid, reverse: bool = False
) -> tuple[Any, Any]:
    """Like `lax.scan` of `body(state, parts)` along the sequence, for each tile in turn.

    It reads and writes in place: padding and transposing for `lax.scan` would copy every array.
    It is not unrolled: on a CPU, that saves 11% forward, but costs 19% with the backward pass.

    Args:
        arrays: Zeros must be valid padding in them.
        results: The shapes and types of the joined results. Tiles that share a group add theirs.
    """

    def along(places: list[tuple], states: list, results: Any) -> tuple[list, Any]:
        def step(number: Array, carry: tuple[list, Any]) -> tuple[list, Any]:
            states, results = carry
            after: list[Any] = []
            for (row, column), state in zip(places, states, strict=True):
                window = _Window(grid, row, grid.steps - 1 - number if reverse else number, column)
                state, parts = traced(state, jax.tree.map(window.read, arrays))
                results = jax.tree.map(window.write, results, parts)
                after.append(state)
            return after, results

        return jax.lax.fori_loop(0, grid.steps, step, (states, results))

    def side_by_side(number: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
        whole, once = carry[0][:, None], grid._replace(length=1, stride=1)
        places = [divmod(number * lanes + lane, grid.columns) for lane in range(lanes)]
        windows = [_Window(once, row, 0, column) for row, column in places]
        states, results = along(places, [window.read(whole)[:, 0] for window in windows], carry[1])
        for window, state in zip(windows, states, strict=True):
            whole = window.write(whole, state[:, None])
        return whole[:, 0], results

    count, traced = grid.rows * grid.columns, jax.jit(body)
    if count == grid.steps == 1:
        return body(state, arrays)
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), results)
    if count == 1:
        (state,), results = along([(0, 0)], [state], zeros)
        return state, results
    lanes = math.gcd(count, grid.lanes)
    return jax.lax.fori_loop(0, count // lanes, side_by_side, (state, zeros))


def advance(
    span: Callable[[Any], AnySpan],
    emit: Callable,
    count: int,
    reverse: bool,
    state: Array,
    arrays: Any,
) -> tuple[Array, Any]:
    """A body for `loop`, over `count` chunks at once, whose states an associative scan connects.

    `span(chunk)` says what a chunk does to the state, and `emit(chunk, state)` gives its results
    from the state before it.
    """
    if count == 1:
        return span(arrays).apply(state), emit(arrays, state)
    batch = len(state)
    chunks = jax.tree.map(lambda x: x.reshape(batch * count, -1, *x.shape[2:]), arrays)
    spans = jax.tree.map(lambda x: x.reshape(batch, count, *x.shape[1:]), span(chunks))
    before, state = jax.vmap(states_around, (0, 0, None))(spans, state, reverse)
    results = emit(chunks, before.reshape(-1, *state.shape[1:]))
    return state, jax.tree.map(lambda x: x.reshape(batch, -1, *x.shape[2:]), results)
