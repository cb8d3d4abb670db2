"""From a caller's mask, segment ids and cache to the `Context` that branches see.

Real tokens move to the front of their row for the length of a call. Left padding, right padding
and holes then all look alike, and no causal branch needs a mask.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray, Shaped

from jaxmodel.layers.auxiliary import Aux
from jaxmodel.layers.cache import Cache
from jaxmodel.layers.context import Context, LayerOutput, Past
from jaxmodel.support.errors import InputError, require_type


class Inputs(NamedTuple):
    """The array arguments of a call, beside its tokens or hidden states."""

    mask: Bool[Array, "batch seq"] | None = None
    segment_ids: Int[Array, "batch seq"] | None = None
    positions: Int[Array, "batch seq"] | None = None
    cache: Cache | None = None
    key: PRNGKeyArray | None = None

    @classmethod
    def of(cls, mask: Any, segment_ids: Any, positions: Any, cache: Any, key: Any) -> "Inputs":
        """Lists become arrays."""
        arrays = (
            np.asarray(x) if isinstance(x, list) else x for x in (mask, segment_ids, positions)
        )
        return cls._make((*arrays, cache, key))

    def check(self, batch: int, seq: int) -> None:
        """Raise on a wrong type or shape and, outside `jit`, on a bad mask or a full cache."""
        if batch == 0 or seq == 0:
            raise InputError(f"the input is empty, with {batch} rows of {seq} tokens")
        for name in ("mask", "segment_ids", "positions"):
            value = getattr(self, name)
            if value is not None and np.shape(value) != (batch, seq):
                raise InputError(
                    f"{name} must have the shape (batch, seq) = {(batch, seq)}, "
                    f"not {np.shape(value)}; causality needs no mask"
                )
        if self.mask is not None and _is_additive(self.mask):
            raise InputError(
                "mask must be true on real tokens; for an additive one, pass mask == 0"
            )
        if self.key is not None:
            wanted = "key must be a random key, such as jax.random.key(0) or rngs.dropout()"
            require_type(self.key, jax.Array | np.ndarray, wanted)
        if self.cache is None:
            return
        require_type(self.cache, Cache, "cache must come from init_cache, or be a call's .cache")
        if self.cache.length.shape != (batch,):
            raise InputError(f"the cache has {len(self.cache.length)} rows, and the input {batch}")
        new = seq if self.mask is None else jnp.count_nonzero(self.mask, axis=1)
        needed = (self.cache.length + new).max()
        if not isinstance(needed, jax.core.Tracer) and needed > self.cache.max_length:
            raise InputError(
                f"the cache holds {self.cache.max_length} tokens, and this call needs {needed}; "
                "make it with a larger max_length"
            )


class Call:
    """Builds the `Context` of one call, and turns the branches' result into the caller's."""

    def __init__(
        self, inputs: Inputs, shape: tuple[int, ...], *, rope_seq_len: int | None, **settings: Any
    ) -> None:
        batch, seq = shape[:2]
        cache = self._cache = inputs.cache
        self._order = lengths = None
        if inputs.mask is not None:
            mask = inputs.mask.astype(bool)
            self._order = jnp.argsort(~mask, axis=1, stable=True)
            lengths = mask.sum(1, dtype=jnp.int32)
        counts = self._counts = jnp.full(batch, seq, jnp.int32) if lengths is None else lengths
        zeros = jnp.zeros(batch, jnp.int32)
        length, start = (cache.length, cache.start) if cache else (zeros, zeros)
        slots = length[:, None] + jnp.arange(seq, dtype=jnp.int32)
        starts, segment_ids, restarts = start[:, None], None, None
        segment = cache.segment if cache else zeros
        if inputs.segment_ids is not None:
            ids = self.compact(inputs.segment_ids).astype(jnp.int32)
            begins = ids != jnp.concatenate([segment[:, None], ids[:, :-1]], axis=1)
            begins &= jnp.arange(seq) < counts[:, None]
            segment_ids, restarts = jnp.cumsum(begins, axis=1, dtype=jnp.int32), begins[:, 0]
            starts = jax.lax.cummax(jnp.where(begins, slots, starts), axis=1)
            last = ids[jnp.arange(batch), jnp.maximum(counts - 1, 0)]
            segment = jnp.where(counts > 0, last, segment)
        self._after: dict[str, Any] = {
            "length": length + counts,
            "start": starts[:, -1],
            "segment": segment,
        }
        self.context = Context(
            positions=slots - starts
            if inputs.positions is None
            else self.compact(inputs.positions),
            lengths=lengths,
            segment_ids=segment_ids,
            past=Past(starts[:, 0], length, restarts) if cache else None,
            key=inputs.key,
            rope_seq_len=rope_seq_len or 0,
            **settings,
        )
        if rope_seq_len is None:
            own = _sequence_lengths(inputs, self.context)
            self.context = dataclasses.replace(self.context, rope_seq_len=own)

    def compact(self, x: Shaped[Array, "batch seq ..."]) -> Shaped[Array, "batch seq ..."]:
        """Move each row's real tokens to its front."""
        return x if self._order is None else _take(x, self._order)

    def last(self, x: Shaped[Array, "batch seq ..."]) -> Shaped[Array, "batch 1 ..."]:
        """Each row's last real token, in an array that is in the caller's order."""
        if self._order is None or self.context.lengths is None:
            return x[:, -1:]
        return _take(x, _take(self._order, jnp.maximum(self.context.lengths[:, None] - 1, 0)))

    def finish(self, output: LayerOutput) -> tuple[Array, Cache | None, Aux]:
        """Put tokens back where the caller had them, and make the cache of committed states."""
        hidden, states, aux = output.hidden, output.update, output.aux.over_rows(self._counts)
        if self._order is not None:
            back = jnp.argsort(self._order, axis=1)
            hidden = _take(hidden, back)
            aux = dataclasses.replace(aux, taps={k: _take(x, back) for k, x in aux.taps.items()})
        if self._cache is None:
            return hidden, None, aux
        overflowed = self._cache.overflowed | (self._after["length"] > self._cache.max_length).any()
        cache = dataclasses.replace(
            self._cache, states=states, overflowed=overflowed, **self._after
        )
        return jnp.where(overflowed, jnp.nan, hidden), cache, aux


def _is_additive(mask: Array) -> bool:
    """As booleans, its zeros and large negative numbers would mean their opposites."""
    floats = jnp.issubdtype(mask.dtype, jnp.floating)
    negative = floats and (mask < 0).any()
    return not isinstance(negative, jax.core.Tracer) and bool(negative)


def _sequence_lengths(inputs: Inputs, context: Context) -> int | Int[Array, "batch #seq"]:
    """How long the sequence is that each token belongs to.

    On a cache that is how long it may grow, since the keys there cannot be rotated again.
    """
    if cache := inputs.cache:
        return cache.max_length if cache.rope_lengths is None else cache.rope_lengths[:, None]
    real = jnp.ones(context.positions.shape, bool) if context.mask is None else context.mask
    if (ids := context.segment_ids) is not None:
        counts = jax.vmap(functools.partial(jnp.bincount, length=ids.shape[1] + 1))
        return _take(counts(ids, real.astype(jnp.int32)), ids)
    if inputs.mask is None and inputs.positions is None:
        return real.shape[1]
    return jnp.where(real, context.positions, 0).max(1, keepdims=True) + 1


def _take(x: Array, order: Array) -> Array:
    return jax.vmap(lambda row, indices: row[indices])(x, order)
