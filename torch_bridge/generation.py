"""Prefill in pieces, the decoding loop, and sampling."""

import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from jaxmodel.config.sampling import Sampling
from jaxmodel.errors import notice
from torch_bridge.cache import Cache
from torch_bridge.tensors import to_array, to_tensor

if TYPE_CHECKING:
    from torch_bridge.model import Model

_DRAWS_AT_ONCE = 256


def generate(
    model: "Model",
    tokens: Int[Tensor, "batch seq"],
    mask: Any,
    sampling: Sampling,
    on_token: Callable[[np.ndarray], None] | None,
) -> Int[Tensor, "batch total"]:
    """See `Model.generate`. Only stop tokens and `on_token` make a step wait for the device."""
    prompts = to_array(tokens)
    real = None if mask is None else to_array(to_tensor(mask)).astype(bool)
    steps = sampling.steps(model.config, prompts, real)
    new = []
    with torch.inference_mode():
        for step, logits in itertools.islice(_decode(model, prompts, real, sampling, steps), steps):
            new.append(step.unsqueeze(1))
            last = logits
            if on_token:
                on_token(to_array(step))
    if not new:
        return tokens.long().clone()
    # A NaN stays in the cache, so the last step shows it, when the host waits for it anyway.
    if tokens.is_cpu and not last.isfinite().all():
        fix = "try bfloat16 or float32" if model.dtype == torch.float16 else "check the weights"
        notice(f"the logits are not finite, so the tokens mean nothing; {fix}")
    return torch.cat([tokens.long(), torch.cat(new, 1).to(tokens.device)], 1)


def _decode(
    model: "Model", prompts: np.ndarray, real: np.ndarray | None, sampling: Sampling, steps: int
) -> Iterator[tuple[Int[Tensor, " batch"], Float[Tensor, "batch vocab"]]]:
    """Each step's tokens and logits, until every row has stopped."""
    if real is not None:
        # With the padding in front, every row's last token falls in the last piece.
        order = np.argsort(real, axis=1, kind="stable")[:, -real.sum(1).max() :]
        prompts, real = (np.take_along_axis(x, order, 1) for x in (prompts * real, real))
    cache = model.init_cache(len(prompts), prompts.shape[1] + steps - 1)
    if model.config.rope_seq_len is None:
        lengths = np.full(len(prompts), prompts.shape[1]) if real is None else real.sum(1)
        lengths = sampling.final_lengths(model.config, lengths)
        cache.rope_lengths = to_tensor(lengths).to(model.device)
    hidden = _prefill(model, prompts, real, cache, sampling.prefill_chunk)
    stops = to_tensor(np.array(sampling.stop_tokens, np.int64)).to(model.device)
    draws = _draws(sampling.seed, len(prompts), model.device)
    token = stopped = None
    while True:
        logits = model.project(hidden)
        picked = (
            sample(logits, sampling, next(draws)) if sampling.temperature else logits.argmax(-1)
        )
        picked = model._ranks.agree(picked)
        token = picked if token is None or stopped is None else torch.where(stopped, token, picked)
        yield token, logits
        if sampling.stop_tokens:
            stopped = (token.unsqueeze(1) == stops).any(1)
            if stopped.all():
                return
        hidden = model._read(token.unsqueeze(1), None, cache)


def _prefill(
    model: "Model", prompts: np.ndarray, real: np.ndarray | None, cache: Cache, chunk: int
) -> Float[Tensor, "batch hidden"]:
    for start in range(0, prompts.shape[1], chunk):
        piece = np.s_[:, start : start + chunk]
        mask = None if real is None or real[piece].all() else real[piece]
        hidden = model._read(to_tensor(prompts[piece]).long(), mask, cache)
    return hidden


def _draws(seed: int, batch: int, device: torch.device) -> Iterator[Float[Tensor, "batch 1"]]:
    """Uniform numbers from the host, so that a seed means the same on every device."""
    random = np.random.default_rng(seed)
    while True:
        block = random.random((_DRAWS_AT_ONCE, batch, 1), np.float32)
        yield from torch.from_numpy(block).to(device)


def sample(
    logits: Float[Tensor, "batch vocab"], sampling: Sampling, draws: Float[Tensor, "batch 1"]
) -> Int[Tensor, " batch"]:
    """The token at which each row's running sum of probabilities passes its draw in [0, 1)."""
    vocab, ids = logits.shape[1], None
    if sampling.top_k or sampling.top_p:
        logits, ids = logits.topk(min(sampling.top_k or vocab, vocab))
    # Shifted first, so that a tiny temperature cannot make the best logit infinite.
    temperature = min(max(sampling.temperature, 1e-30), 1e30)
    shares = ((logits - logits.amax(-1, keepdim=True)) / temperature).softmax(-1)
    totals = shares.cumsum(-1)
    whole = totals[:, -1:]
    if sampling.top_p and sampling.top_p < 1:
        last = (totals[:, :-1] < sampling.top_p).sum(-1, keepdim=True)
        whole = totals.gather(-1, last)
    index = (totals[:, :-1] <= draws * whole).sum(-1, keepdim=True)
    return (index if ids is None else ids.gather(-1, index)).squeeze(-1)
