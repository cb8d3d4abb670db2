"""Chunked prefill and the decoding loop."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from jaxmodel.config.sampling import Sampling, not_finite
from torch_bridge.cache import Cache
from torch_bridge.sampling import Sampler
from torch_bridge.step import Decoder, Step
from torch_bridge.tensors import to_array, to_tensor


def generate(
    model: Decoder,
    tokens: Int[Tensor, "batch seq"],
    mask: Any,
    sampling: Sampling,
    on_token: Callable[[np.ndarray], None] | None,
    *,
    graph: bool = True,
) -> Int[Tensor, "batch total"]:
    """See `Model.generate`. Only stop tokens and `on_token` make a step wait for the device."""
    prompts = to_array(tokens)
    real = None if mask is None else to_array(to_tensor(mask)).astype(bool)
    steps = sampling.steps(model.config, prompts, real)
    if not steps:
        return tokens.long().clone()
    watched = bool(on_token or sampling.stop_tokens)
    new = []
    with torch.inference_mode():
        seen = sampling.seen_tokens(model.config, prompts, real)
        sampler = Sampler(sampling, len(prompts), seen, model.device, model.ranks)
        cache, hidden = _read_prompts(model, prompts, real, sampling, steps)
        step = Step(model, cache, sampler.tokens, then=sampler.pick, graph=graph)
        for picked in itertools.islice(_decode(model.project(hidden), step, sampler), steps):
            new.append(picked.to("cpu", copy=True) if watched else picked.clone())
            if (watched or len(new) == steps) and not math.isfinite(sampler.total):
                raise not_finite(str(model.dtype).removeprefix("torch."))
            if on_token:
                on_token(to_array(new[-1][:, 0]))
            if sampling.stop_tokens and np.isin(new[-1].numpy(), sampling.stop_tokens).all():
                break
    return torch.cat([tokens.long(), torch.cat(new, 1).to(tokens.device)], 1)


def _decode(
    first_logits: Float[Tensor, "batch vocab"], step: Step, sampler: Sampler
) -> Iterator[Int[Tensor, "batch 1"]]:
    """Each step's tokens, in a tensor that the next step overwrites."""
    sampler.prepare()
    yield sampler.pick(first_logits)
    while True:
        sampler.prepare()
        yield step()


def _read_prompts(
    model: Decoder, prompts: np.ndarray, real: np.ndarray | None, sampling: Sampling, steps: int
) -> tuple[Cache, Float[Tensor, "batch hidden"]]:
    """A cache that holds the prompts and has room for the steps, and the last hidden states."""
    lengths = np.full(len(prompts), prompts.shape[1]) if real is None else real.sum(1)
    if real is not None:
        prompts, real = _left_padded(prompts, real, lengths)
    cache = model.init_cache(len(prompts), prompts.shape[1] + steps - 1)
    if model.config.rope_seq_len is None:
        final = sampling.final_lengths(model.config, lengths)
        cache.rope_lengths = to_tensor(final).to(model.device)
    return cache, _prefill(model, prompts, real, cache, sampling.prefill_chunk)


def _left_padded(
    prompts: np.ndarray, real: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The tokens and mask with all padding in front, so that every row ends in the last chunk."""
    mask = np.arange(lengths.max(), 0, -1) <= lengths[:, None]
    aligned = np.zeros(mask.shape, prompts.dtype)
    aligned[mask] = prompts[real]
    return aligned, mask


def _prefill(
    model: Decoder, prompts: np.ndarray, real: np.ndarray | None, cache: Cache, chunk: int
) -> Float[Tensor, "batch hidden"]:
    for start in range(0, prompts.shape[1], chunk):
        piece = np.s_[:, start : start + chunk]
        mask = None if real is None or real[piece].all() else real[piece]
        hidden = model.feed(to_tensor(prompts[piece]).long(), mask, cache)
    return hidden
