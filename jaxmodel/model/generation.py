"""Generation: a compiled prefill, then a compiled loop that decodes."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int

from jaxmodel.config import ModelConfig
from jaxmodel.config.sampling import MAX_BATCH_TOKENS, Sampling
from jaxmodel.formats.replies import NOT_FINITE, Reply, continue_batch, seen_tokens
from jaxmodel.layers.cache import Cache
from jaxmodel.model.sampling import Rule, Settings, pick
from jaxmodel.sharding import constrain, target_platform
from jaxmodel.sharding.explicit import REPLICATED, typed_specs, with_auto_axes

# Lengths are rounded up to a few sizes, so that a new prompt seldom needs a new program.
_SMALLEST_CHUNK, _SMALLEST_CACHE = 32, 128
_STEPS_PER_CALL = 256


class LanguageModel(Protocol):
    """What generation uses of a `Model`."""

    config: ModelConfig
    mesh: Mesh | None
    dtype: jnp.dtype

    def init_cache(self, batch_size: int, max_length: int) -> Cache: ...

    def __call__(
        self, tokens: Array, *, mask: Array | None = ..., cache: Cache, logits: Any = ...
    ) -> Any: ...


class _StaticOptions(NamedTuple):
    """The options that shape the compiled program. The platform chooses its kernels."""

    platform: str
    rule: Rule
    stop_tokens: tuple[int, ...]


def generate(
    model: LanguageModel,
    tokens: Any,
    mask: Any,
    sampling: Sampling,
    on_token: Callable[[np.ndarray], None] | None,
) -> Int[Array, "batch total"]:
    prompts, real = np.asarray(tokens), None if mask is None else np.asarray(mask, bool)
    decode = functools.partial(_decode_batch, model, at_once=1 if on_token else _STEPS_PER_CALL)
    new = continue_batch(model.config, prompts, real, sampling, decode, on_token)
    return jax.device_put(np.concatenate([prompts, new], axis=1))


def decode(
    model: LanguageModel, replies: Sequence[Reply], *, batch_size: int
) -> Iterator[Sequence[Reply]]:
    """Fill in replies that share their settings, in batches of consecutive ones, step by step."""
    batch: list[Reply] = []
    width = 0
    for reply in replies:
        count, width = len(batch) + 1, max(width, len(reply.prompt))
        full = count > batch_size or count * width > MAX_BATCH_TOKENS
        # A prompt near the length limit runs apart, or it would stop the rest.
        if batch and (full or reply.steps != batch[0].steps):
            yield from _decode_batch(model, batch, at_once=1)
            batch, width = [], len(reply.prompt)
        batch.append(reply)
    yield from _decode_batch(model, batch, at_once=1)


def _decode_batch(
    model: LanguageModel, replies: Sequence[Reply], *, at_once: int
) -> Iterator[Sequence[Reply]]:
    sampling, steps, dtype = replies[0].sampling, replies[0].steps, model.dtype.name
    static = _StaticOptions(target_platform(model.mesh), Rule.of(sampling), sampling.stop_tokens)
    penalized = sampling.repetition_penalty != 1
    seen = seen_tokens(replies, model.config.vocab_size) if penalized else None
    settings = Settings(
        np.float32(sampling.float32_temperature), np.float32(sampling.repetition_penalty), seen
    )
    cache, first = _read_prompts(model, replies, settings, static)
    block, running, done = first[:, None], list(replies), 0
    while True:
        for reply, records in zip(replies, block, strict=True):
            for record in records:
                reply.add(record, dtype)
        yield running
        if not (running := [reply for reply in running if not reply.finish]):
            return
        done, tokens = done + block.shape[1], block[..., 0].clip(0)
        if seen is not None:
            np.put_along_axis(seen, tokens, True, axis=1)
        wanted, live = min(steps - done, at_once), np.array([not x.finish for x in replies])
        draws = _draws(replies, wanted, _STEPS_PER_CALL)
        cache, (records, count) = _decode(
            model, cache, tokens[:, -1], live, wanted, draws, settings, static=static
        )
        block = np.asarray(records)[:, : int(count)]


def _draws(replies: Sequence[Reply], count: int, width: int) -> np.ndarray:
    draws = np.zeros((len(replies), width), np.float32)
    if replies[0].sampling.temperature:
        draws[:, :count] = [reply.draws(count) for reply in replies]
    return draws


def _read_prompts(
    model: LanguageModel, replies: Sequence[Reply], settings: Settings, static: _StaticOptions
) -> tuple[Cache, np.ndarray]:
    """A cache that holds the prompts and has room for the steps, and the first tokens' records."""
    longest, chunk = max(len(x.prompt) for x in replies), replies[0].sampling.prefill_chunk
    cache = model.init_cache(len(replies), _rounded(longest + replies[0].steps, _SMALLEST_CACHE))
    if model.config.rope_seq_len is None:
        lengths = np.array([reply.final_length for reply in replies], np.int32)
        placed = jax.device_put(lengths, cache.length.sharding if model.mesh else None)
        cache = dataclasses.replace(cache, rope_lengths=placed)
    first, draws = None, _draws(replies, 1, 1)[:, 0]
    for start in range(0, longest, chunk):
        shape = len(replies), min(_rounded(min(longest - start, chunk), _SMALLEST_CHUNK), chunk)
        tokens, mask = np.zeros(shape, np.int32), np.zeros(shape, bool)
        for row, reply in enumerate(replies):
            piece = reply.prompt[start : start + chunk]
            tokens[row, : len(piece)], mask[row, : len(piece)] = piece, True
        cache, picked = _prefill(model, cache, tokens, mask, draws, settings, static=static)
        # A row whose prompt ended in an earlier chunk keeps the token that it drew there.
        first = np.asarray(picked) if first is None else np.where(mask[:, :1], picked, first)
    assert first is not None  # No prompt is empty.
    return cache, first


def _rounded(length: int, smallest: int) -> int:
    """The next power of two or, from 4096 on, the next multiple of it."""
    return max(smallest, min(1 << (length - 1).bit_length(), -(-length // 4096) * 4096))


def _compiled(function: Callable[..., tuple]) -> Callable[..., tuple]:
    """Compile `function(model, cache, ..., static=)`. It gives the new cache and some integers."""

    def call(model: LanguageModel, cache: Cache, *args: Any, static: _StaticOptions) -> tuple:
        own, outputs = functools.partial(function, static=static), (typed_specs(cache), REPLICATED)
        return with_auto_axes(own, model.mesh, outputs)(model, cache, *args)

    call.__name__ = function.__name__
    return jax.jit(call, static_argnames="static", donate_argnames="cache")


@_compiled
def _prefill(
    model: LanguageModel,
    cache: Cache,
    tokens: Array,
    mask: Array,
    draws: Array,
    settings: Settings,
    static: _StaticOptions,
) -> tuple[Any, Array]:
    out = model(tokens, mask=mask, cache=cache, logits="last")
    records = pick(out.logits[:, 0], draws, settings, static.rule)
    return out.cache, constrain(records, model.mesh, (None, None))


@_compiled
def _decode(
    model: LanguageModel,
    cache: Cache,
    last: Array,
    live: Bool[Array, " batch"],
    wanted: int,
    draws: Array,
    settings: Settings,
    static: _StaticOptions,
) -> tuple[Cache, tuple[Array, Array]]:
    ends = jnp.array([NOT_FINITE, *static.stop_tokens], jnp.int32)

    def unfinished(state: tuple) -> Array:
        _, _, live, _, _, count = state
        return (count < wanted) & live.any()

    def step(state: tuple) -> tuple:
        cache, last, live, seen, block, count = state
        out = model(last[:, None], cache=cache)
        records = pick(out.logits[:, 0], draws[:, count], settings._replace(seen=seen), static.rule)
        live &= ~jnp.isin(records[:, 0], ends)
        last = jnp.where(live, records[:, 0], last)
        if seen is not None:
            seen |= last[:, None] == jnp.arange(seen.shape[1])
        return out.cache, last, live, seen, block.at[:, count].set(records), count + 1

    fields = static.rule.fields(model.config.vocab_size)
    block = jnp.zeros((len(last), _STEPS_PER_CALL, fields), jnp.int32)
    cache, *_, block, count = jax.lax.while_loop(
        unfinished, step, (cache, last, live, settings.seen, block, jnp.int32(0))
    )
    return cache, (constrain(block, model.mesh, (None, None, None)), count)
