"""Applying each group's weights to its rows in plain XLA, at a cost that follows the rows.

A loop visits one tile of rows at a time, and its trip count is the number of tiles in use.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxmodel.layers.linear import Weights

Carry = TypeVar("Carry")
RowFunction = Callable[[Weights, Any], Any]
"""From one group's weights and a pytree of rows to another, treating each row alone."""


def tile_heights(rows: int, groups: int) -> tuple[int, ...]:
    """The heights of the tiles, ascending."""
    mean = 1 << max(rows // groups - 1, 0).bit_length()
    tallest = min(max(2 * mean, 8), 512)
    return tuple(sorted({min(tallest * eighths // 8, rows) for eighths in (2, 4, 8)}))


class _Tile:
    """A window of rows, of which `inside` belong to `group`."""

    def __init__(self, group: Array, first: Array, end: Array, height: int, rows: int) -> None:
        self.group, self.height = group, height
        self.start = jnp.minimum(first, rows - height)
        index = self.start + jnp.arange(height)
        self.inside: Bool[Array, "height 1"] = ((first <= index) & (index < end))[:, None]

    def _window(self, x: Array) -> Array:
        return jax.lax.dynamic_slice_in_dim(x, self.start, self.height)

    def read(self, rows: Any) -> Any:
        return jax.tree.map(lambda x: jnp.where(self.inside, self._window(x), 0), rows)

    def write(self, rows: Any, values: Any) -> Any:
        def put(x: Array, new: Array) -> Array:
            new = jnp.where(self.inside, new, self._window(x))
            return jax.lax.dynamic_update_slice_in_dim(x, new, self.start, 0)

        return jax.tree.map(put, rows, values)

    def select(self, weights: Weights) -> Weights:
        return {name: w[self.group] for name, w in weights.items()}

    def accumulate(self, totals: Weights, terms: Weights) -> Weights:
        return {
            name: jax.lax.dynamic_update_index_in_dim(x, x[self.group] + terms[name], self.group, 0)
            for name, x in totals.items()
        }


def _over_tiles(
    visit: Callable[[_Tile, Carry], Carry], carry: Carry, sizes: Array, rows: int
) -> Carry:
    """Cover each group with the tallest tiles, and what is left with the lowest that holds it."""
    heights = tile_heights(rows, len(sizes))
    ends = jnp.cumsum(sizes)
    full, rest = jnp.divmod(sizes, heights[-1])
    for lower, height in zip((0, *heights), heights, strict=False):
        counts = ((lower < rest) & (rest <= height)).astype(jnp.int32)
        firsts = ends - rest
        if height == heights[-1]:
            counts, firsts = counts + full, ends - sizes
        totals = jnp.cumsum(counts)
        origins = firsts - (totals - counts) * height

        def step(index: Array, carry: Carry, plan: tuple = (totals, origins, height)) -> Carry:
            totals, origins, height = plan
            group = (totals <= index).sum()
            first = origins[group] + index * height
            return visit(_Tile(group, first, ends[group], height, rows), carry)

        carry = jax.lax.fori_loop(0, totals[-1], step, carry)
    return carry


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def map_groups(
    function: RowFunction, weights: Weights, rows: Any, sizes: Int[Array, " groups"]
) -> Any:
    """Apply `function` to each run of `sizes` rows. Rows after the last run give zeros."""
    count = len(jax.tree.leaves(rows)[0])
    shapes = jax.eval_shape(lambda: function({name: w[0] for name, w in weights.items()}, rows))

    def visit(tile: _Tile, results: Any) -> Any:
        return tile.write(results, function(tile.select(weights), tile.read(rows)))

    return _over_tiles(visit, jax.tree.map(jnp.zeros_like, shapes), sizes, count)


def _forward(function: RowFunction, *inputs: Any) -> tuple[Any, tuple]:
    return map_groups(function, *inputs), inputs


def _backward(function: RowFunction, inputs: tuple, cotangents: Any) -> tuple:
    weights, rows, sizes = inputs

    def visit(tile: _Tile, gradients: tuple) -> tuple:
        _, pull_back = jax.vjp(function, tile.select(weights), tile.read(rows))
        by_weights, by_rows = pull_back(tile.read(cotangents))
        return tile.accumulate(gradients[0], by_weights), tile.write(gradients[1], by_rows)

    zeros = jax.tree.map(jnp.zeros_like, (weights, rows))
    return (*_over_tiles(visit, zeros, sizes, len(jax.tree.leaves(rows)[0])), None)


map_groups.defvjp(_forward, _backward)
