"""The KV cache: writing it, and reading the blocks that hold tokens with an online softmax."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmodel.ops.dots import einsum

NEVER = 2**31 - 1
"""An index beyond that of any query."""


class Partial(NamedTuple):
    """Attention over some of the keys, and the logarithm of its softmax denominator."""

    out: Float[Array, "*queries head_dim"]
    logsumexp: Float[Array, "*queries 1"]

    def merge(self, other: "Partial") -> "Partial":
        """Attention over the keys of both."""
        gap = self.logsumexp - other.logsumexp
        out = self.out * jax.nn.sigmoid(gap) + other.out * jax.nn.sigmoid(-gap)
        return Partial(out, jnp.logaddexp(self.logsumexp, other.logsumexp))


class KVCache(NamedTuple):
    """Earlier keys and values. Each row's first document sees the tokens from `start` to `end`.

    Token i lies in slot `i % slots`, so a cache as long as a window serves any length.

    Attributes:
        values: None if the keys are the values too.
        up: For latent attention, whose `keys` hold each token's latent and then its shared key
            channels: the (rank, heads, width) matrices that give its keys and its values.
        layer: If the arrays stack several layers, which one to read. Slicing it out beforehand
            would copy all of its slots at every step.
    """

    keys: Float[Array, "*layers batch kv_heads slots head_dim"]
    values: Float[Array, "*layers batch kv_heads slots value_dim"] | None
    start: Int[Array, " batch"]
    end: Int[Array, " batch"]
    up: tuple[Array, Array] | None = None
    layer: Int[Array, ""] | None = None

    @property
    def slots(self) -> int:
        return self.keys.shape[-2]

    def read(
        self, first: Array | int, size: int, window: int | None
    ) -> tuple[Array, Array, Int[Array, "batch size"]]:
        """The keys and values of `size` slots from `first` on, and the reach of each slot.

        That is how many of the call's first queries see it, if they continue its document.
        """
        offset = jnp.minimum(first, self.slots - size)  # The last block may overlap the one before.
        slots, end = offset + jnp.arange(size), self.end[:, None]
        age = (end - 1 - slots) % self.slots + 1
        held = (end - age >= self.start[:, None]) & (slots >= first)
        reach = jnp.where(held, window - age if window else NEVER, 0)

        def block(x: Array) -> Array:
            shape = (*x.shape[-4:-2], size, x.shape[-1])
            layer = () if self.layer is None else (self.layer,)
            corner, sizes = (*layer, 0, 0, offset, 0), (1,) * len(layer) + shape
            part = jax.lax.dynamic_slice(x, corner, sizes, allow_negative_indices=False)
            return part.reshape(shape)

        keys = block(self.keys)
        if self.up:
            return *_expanded(keys, *self.up), reach
        return keys, keys if self.values is None else block(self.values), reach


def _expanded(latents: Array, key_matrix: Array, value_matrix: Array) -> tuple[Array, Array]:
    """Each run of heads reads one copy of the latents, which is the one on its own device."""
    batch, copies, size, _ = latents.shape
    rank, heads, _ = key_matrix.shape

    def up(matrix: Array) -> Array:
        matrix = matrix.reshape(rank, copies, heads // copies, -1)
        y = einsum("bcsr,rchd->bchsd", latents[..., :rank], matrix)
        return y.reshape(batch, heads, size, -1)

    shared = jnp.repeat(latents[..., rank:], heads // copies, axis=1)
    return jnp.concatenate([up(key_matrix), shared], -1), up(value_matrix)


def query_order(ids: Int[Array, "batch seq"] | None, shape: tuple[int, ...]) -> Array:
    """Each query's index in the call, or `NEVER` past its row's first document.

    A query sees a cached slot if this is below the slot's reach.
    """
    order = jnp.broadcast_to(jnp.arange(shape[1], dtype=jnp.int32), shape)
    return order if ids is None else jnp.where(ids == ids[:, :1], order, NEVER)


def add_cached(
    attend: Callable[[Array, Array, Array, Array, Array], Partial],
    block: int,
    window: int | None,
    own: Partial,
    q: Float[Array, "batch heads queries head_dim"],
    order: Int[Array, "batch queries"],
    cache: KVCache,
) -> Float[Array, "batch heads queries value_dim"]:
    """Merge the cache into `own`, the queries' attention over the call's own keys.

    Only blocks of slots that some row can see are read. `attend(q, k, v, order, reach)` scores one.
    """
    size, filled = min(block, cache.slots), cache.start < cache.end
    oldest = jnp.where(cache.end > cache.slots, 0, cache.start)
    first = jnp.where(filled, oldest, cache.slots).min() // size
    stop = -(-jnp.where(filled, jnp.minimum(cache.end, cache.slots), 0).max() // size)

    def add(index: Array, total: Partial) -> Partial:
        keys, values, reach = cache.read(index * size, size, window)
        return total.merge(attend(q, keys, values, order, reach))

    own = own._replace(out=own.out.astype(jnp.float32))
    return jax.lax.fori_loop(first, stop, add, own).out.astype(q.dtype)


def written(
    stored: Float[Array, "*layers batch kv_heads slots width"],
    new: Float[Array, "*layers batch kv_heads seq width"],
    start: Int[Array, " batch"],
    counts: Int[Array, " batch"] | None,
) -> Float[Array, "*layers batch kv_heads slots width"]:
    """The cache with the new tokens from `start` on. Given each row's `counts`, it is a ring."""
    slots, steps = stored.shape[-2], jnp.arange(new.shape[-2])

    def write(row: Array, new: Array, start: Array, count: Array | None) -> Array:
        at = start + steps
        if count is not None:  # Padding, and tokens that this call would overwrite, are dropped.
            at = jnp.where((steps < count) & (steps >= count - slots), at % slots, slots + steps)
        return row.at[..., at, :].set(
            new, mode="drop", indices_are_sorted=count is None, unique_indices=True
        )

    axis = stored.ndim - 4
    return jax.vmap(write, (axis, axis, 0, 0), axis)(stored, new, start, counts)
