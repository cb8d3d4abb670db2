"""Going over blocks of queries, each with only the keys that it may see."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxmodel.ops.padding import pad_to_multiple

# A band of blocks reads only the keys up to its own end. More bands skip more of the masked
# half, and take longer to compile.
_BANDS = 4


def over_blocks(
    attend: Callable,
    block: int,
    window: int | None,
    q: Array,
    k: Array,
    v: Array,
    ids: Array | None,
    offset: Array | None = None,
) -> Any:
    """Join `attend(block, start, first, k, v, ids)` over the blocks of queries.

    `start` is the index of the block's first query, and `first` that of the first key that it is
    given. `offset` is that of the first query of all, if the queries are a shard of the sequence.
    """
    batch, heads, length, width = q.shape
    size = min(block, length)
    count = -(-length // size)
    per_run = _blocks_per_run(-(-window // size), count) if window else count
    slides = window and window + per_run * size < k.shape[2]
    q = pad_to_multiple(q, 2, size * (per_run if slides else 1))
    blocks = jnp.moveaxis(q.reshape(batch, k.shape[1], heads // k.shape[1], -1, size, width), 3, 0)
    starts = jnp.arange(len(blocks)) * size + (0 if offset is None else offset)

    def run(blocks: Array, starts: Array, *seen: Any) -> Any:
        if len(blocks) == 1:
            return jax.tree.map(lambda x: x[None], attend(blocks[0], starts[0], *seen))
        return jax.lax.map(lambda x: attend(*x, *seen), (blocks, starts))

    def join(*parts: Array) -> Array:
        x = jnp.moveaxis(jnp.concatenate(parts), 0, 3)
        return x.reshape(batch, heads, q.shape[2], -1)[:, :, :length]

    if window and slides:
        # Each run of blocks has its own copy of the keys that it sees. Without that, every block
        # would add a gradient as long as the sequence, and the time would grow as its square.
        blocks, starts = (x.reshape(-1, per_run, *x.shape[1:]) for x in (blocks, starts))
        ends = starts[:, -1] + size
        seen = jax.vmap(lambda end: keys_before(end, window + per_run * size, k, v, ids))(ends)
        results = jax.lax.map(lambda x: run(*x), (blocks, starts, *seen))
        return jax.tree.map(lambda x: join(x.reshape(-1, *x.shape[2:])), results)

    per_band = -(-count // (_BANDS if offset is None else 1))

    def band(first: int) -> Any:
        own, end = (
            slice(first, first + per_band),
            (first + per_band) * size if offset is None else None,
        )
        seen = k[:, :, :end], v[:, :, :end], None if ids is None else ids[:, :end]
        return run(blocks[own], starts[own], 0, *seen)

    return jax.tree.map(join, *map(band, range(0, count, per_band)))


def _blocks_per_run(window: int, count: int) -> int:
    """From one to two windows' worth of blocks, so that the fewest are padding."""
    return (
        min(range(window, 2 * window + 1), key=lambda blocks: -count % blocks)
        if window < count
        else count
    )


def keys_before(
    end: Array, span: int | None, k: Array, v: Array, ids: Array | None
) -> tuple[Array | int, Array, Array, Array | None]:
    """The last `span` tokens before `end`: the index of the first, their keys, values and ids."""
    if span is None or span >= k.shape[2]:
        return 0, k, v, ids
    first = jnp.clip(end - span, 0, k.shape[2] - span)
    take = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=first, slice_size=span)
    return first, take(k, axis=2), take(v, axis=2), None if ids is None else take(ids, axis=1)
