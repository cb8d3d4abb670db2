"""Generation: a compiled prefill, then a compiled loop that decodes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxmodel.config import ModelConfig
from jaxmodel.config.sampling import Sampling, not_finite
from jaxmodel.layers.cache import Cache
from jaxmodel.sharding import constrain, target_platform
from jaxmodel.sharding.explicit import REPLICATED, typed_specs, with_auto_axes

# Lengths are rounded up to a few sizes, so that a new prompt seldom needs a new program.
_SMALLEST_CHUNK, _SMALLEST_CACHE = 32, 128
_STEPS_PER_CALL = 256
_NOT_FINITE = -1  # Stands for a token where the logits are infinite or NaN.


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
    greedy: bool
    top_k: int | None
    top_p: float | None
    stop_tokens: tuple[int, ...]


class _TracedOptions(NamedTuple):
    """The options that need no new program. `seen` marks the tokens that get the penalty."""

    seed: Any
    temperature: Any
    penalty: Any
    seen: Bool[Any, "batch vocab"] | None


def generate(
    model: LanguageModel,
    tokens: Any,
    mask: Any,
    sampling: Sampling,
    on_token: Callable[[np.ndarray], None] | None,
) -> Int[Array, "batch total"]:
    prompts = np.asarray(tokens)
    real = np.ones(prompts.shape, bool) if mask is None else np.asarray(mask, bool)
    steps = sampling.steps(model.config, prompts, real)
    if steps == 0:
        return jax.device_put(prompts)
    static = _StaticOptions(
        target_platform(model.mesh),
        not sampling.temperature,
        sampling.top_k,
        sampling.top_p,
        sampling.stop_tokens,
    )
    values = _TracedOptions(
        np.uint32(sampling.seed),
        np.float32(sampling.float32_temperature),
        np.float32(sampling.repetition_penalty),
        sampling.seen_tokens(model.config, prompts, real),
    )
    capacity = _rounded(int(real.sum(1).max()) + steps, _SMALLEST_CACHE)
    cache, last = model.init_cache(len(prompts), capacity), np.zeros(len(prompts), np.int32)
    if model.config.rope_seq_len is None:
        lengths = sampling.final_lengths(model.config, real.sum(1))
        placed = jax.device_put(lengths, cache.length.sharding if model.mesh else None)
        cache = dataclasses.replace(cache, rope_lengths=placed)
    for start in range(0, prompts.shape[1], sampling.prefill_chunk):
        chunk = [x[:, start : start + sampling.prefill_chunk] for x in (prompts, real)]
        width = chunk[0].shape[1]
        extra = min(_rounded(width, _SMALLEST_CHUNK), sampling.prefill_chunk) - width
        ids, known = (np.pad(x, ((0, 0), (0, extra))) for x in chunk)
        cache, last = _prefill(
            model, cache, last, ids.astype(np.int32), known, values, static=static
        )
        last = np.asarray(last)

    new, done = [last[:, None]], 1
    while True:
        last = new[-1][:, -1]
        if (last == _NOT_FINITE).any():
            raise not_finite(model.dtype.name)
        if on_token:
            on_token(last)
        if done == steps or np.isin(last, static.stop_tokens).all():
            return jax.device_put(np.concatenate([prompts, *new], axis=1))
        if values.seen is not None:
            np.put_along_axis(values.seen, new[-1], True, axis=1)
        wanted = 1 if on_token else min(steps - done, _STEPS_PER_CALL)
        cache, (block, count) = _decode(model, cache, last, done, wanted, values, static=static)
        new.append(np.asarray(block)[:, : int(count)])
        done += int(count)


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
    last: Array,
    tokens: Array,
    mask: Array,
    values: _TracedOptions,
    static: _StaticOptions,
) -> tuple[Any, Array]:
    out = model(tokens, mask=mask, cache=cache, logits="last")
    # A row whose prompt ended in an earlier chunk keeps the token that it drew there.
    chosen = jnp.where(mask.any(1), _choose(out.logits, values, 0, static), last)
    return out.cache, constrain(chosen, model.mesh, (None,))


@_compiled
def _decode(
    model: LanguageModel,
    cache: Cache,
    last: Array,
    done: int,
    wanted: int,
    values: _TracedOptions,
    static: _StaticOptions,
) -> tuple[Cache, tuple[Array, Array]]:
    def stopped(tokens: Array) -> Array:
        return jnp.isin(tokens, jnp.array(static.stop_tokens, jnp.int32))

    def unfinished(state: tuple) -> Array:
        _, last, _, _, count = state
        return (count < wanted) & ~stopped(last).all() & (last != _NOT_FINITE).all()

    def step(state: tuple) -> tuple:
        cache, last, seen, block, count = state
        out = model(last[:, None], cache=cache)
        chosen = _choose(out.logits, values._replace(seen=seen), done + count, static)
        last = jnp.where(stopped(last), last, chosen)
        if seen is not None:
            seen |= last[:, None] == jnp.arange(seen.shape[1])
        return out.cache, last, seen, block.at[:, count].set(last), count + 1

    block = jnp.zeros((len(last), _STEPS_PER_CALL), jnp.int32)
    cache, _, _, block, count = jax.lax.while_loop(
        unfinished, step, (cache, last, values.seen, block, jnp.int32(0))
    )
    return cache, (constrain(block, model.mesh, (None, None)), count)


def _choose(
    logits: Any, values: _TracedOptions, step: Any, static: _StaticOptions
) -> Int[Array, " batch"]:
    logits = logits[:, 0]
    finite = jnp.isfinite(logits.sum(-1))
    if values.seen is not None:
        penalized = jnp.where(logits < 0, logits * values.penalty, logits / values.penalty)
        logits = jnp.where(values.seen, penalized, logits)
    if static.greedy:
        chosen = logits.argmax(-1).astype(jnp.int32)
    else:
        # Shifted first, so that a tiny temperature cannot make the best logit infinite.
        logits = (logits - logits.max(-1, keepdims=True)) / values.temperature
        key = jax.random.fold_in(jax.random.key(values.seed), step)
        chosen = sample(logits, key, static.top_k, static.top_p)
    return jnp.where(finite, chosen, _NOT_FINITE)


def sample(
    logits: Float[Array, "batch vocab"], key: PRNGKeyArray, top_k: int | None, top_p: float | None
) -> Int[Array, " batch"]:
    """Draw among the `top_k` likeliest tokens, then the fewest whose share reaches `top_p`."""
    if top_k is None and top_p is None:
        return jax.random.categorical(key, logits).astype(jnp.int32)
    vocab = logits.shape[-1]
    ranked, tokens = jax.lax.top_k(logits, min(top_k or vocab, vocab))
    if top_p is not None:
        shares = jax.nn.softmax(ranked)
        ranked = jnp.where(shares.cumsum(-1) - shares < top_p, ranked, -jnp.inf)
    ranks = jax.random.categorical(key, ranked)
    return jnp.take_along_axis(tokens, ranks[:, None], axis=1)[:, 0]
