"""Picking each row's next token on the device, by that row's own settings."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int, Int32
from torch import Tensor

from jaxmodel.config.sampling import MAX_LOGPROBS, Sampling
from jaxmodel.formats.replies import NOT_FINITE, Reply, seen_tokens
from torch_bridge.ranks import Ranks

_DRAWS_AT_ONCE = 256
_FEW = 64  # The usual values of top_k are below this, and need no sort of the whole vocabulary.


class Needs(NamedTuple):
    """The steps of sampling that some row needs. A row that needs fewer is not changed by the rest.

    Attributes:
        ranked: How many of the likeliest tokens the filters must look at.
    """

    penalty: bool = False
    random: bool = False
    ranked: int = 0
    logprobs: bool = False

    @classmethod
    def of(cls, sampling: Sampling, vocab: int) -> "Needs":
        random, ranked = sampling.temperature > 0, 0
        if random and (sampling.top_k or sampling.top_p):
            ranked = min(_FEW, vocab) if (sampling.top_k or vocab) <= _FEW else vocab
        return cls(sampling.repetition_penalty != 1, random, ranked, sampling.logprobs is not None)


class Settings(NamedTuple):
    """A column of each row's value. With no filter, `top_k` is 0 and `top_p` 2."""

    penalty: Tensor
    temperature: Tensor
    top_k: Tensor
    top_p: Tensor


class Sampler:
    """Call `prepare` on the host before each `pick`, which a graph can replay.

    Args:
        steady: A step of sampling that was needed once is kept, so that there are few graphs.

    Attributes:
        tokens: Each row's last token.
        needs: What `pick` does now.
    """

    def __init__(
        self, rows: int, vocab: int, device: torch.device, ranks: Ranks, *, steady: bool
    ) -> None:
        self._vocab, self._ranks, self._steady = vocab, ranks, steady
        self.tokens = torch.zeros(rows, 1, dtype=torch.int64, device=device)
        self.needs = Needs()
        self._settings = torch.ones(rows, len(Settings._fields), dtype=torch.float32, device=device)
        self._seen: Tensor | None = None
        # Uniform numbers come from the host, so that a seed means the same on every device.
        self._draws = torch.zeros(rows, _DRAWS_AT_ONCE, dtype=torch.float32, device=device)
        self._next_draw = torch.zeros(1, dtype=torch.int64, device=device)
        self._replies: list[Reply] = []
        self._picks_left = 0

    def prepare(self, replies: list[Reply]) -> None:
        """The next pick is for these, in this order. Only a change is uploaded."""
        if replies != self._replies or not self._picks_left:
            self._upload(replies)
            self._replies, self._picks_left = list(replies), _DRAWS_AT_ONCE
        self._picks_left -= 1

    def _upload(self, replies: Sequence[Reply]) -> None:
        def write(tensor: Tensor, values: object, dtype: type) -> None:
            tensor[: len(replies)].copy_(torch.from_numpy(np.asarray(values, dtype)))

        needs = [Needs.of(reply.sampling, self._vocab) for reply in replies]
        needs.append(self.needs if self._steady else Needs())
        self.needs = Needs(*map(max, *needs))
        write(self.tokens, [reply.tokens[-1:] or [0] for reply in replies], np.int64)
        write(self._settings, [_settings(x.sampling, self._vocab) for x in replies], np.float32)
        if self.needs.random:
            write(self._draws, [reply.draws(_DRAWS_AT_ONCE) for reply in replies], np.float32)
            self._next_draw.zero_()
        if self.needs.penalty:
            if self._seen is None:
                self._seen = self.tokens.new_zeros(len(self.tokens), self._vocab, dtype=torch.bool)
            write(self._seen, seen_tokens(replies, self._vocab), bool)

    def pick(self, logits: Float[Tensor, "rows vocab"]) -> Int32[Tensor, "rows fields"]:
        """Write the first rows' next tokens into `tokens`, and return them as `Records`."""
        rows, needs, scores = len(logits), self.needs, logits
        settings = Settings(*self._settings[:rows].split(1, 1))
        seen = self._seen[:rows] if needs.penalty and self._seen is not None else None
        if seen is not None:
            penalty = settings.penalty
            penalized = torch.where(logits < 0, logits * penalty, logits / penalty)
            scores = torch.where(seen, penalized, logits)
        picked = scores.argmax(-1, keepdim=True)
        if needs.random:
            draws = self._draws[:rows].index_select(1, self._next_draw)
            self._next_draw += 1
            drawn = sample(scores, draws, settings, needs.ranked)
            picked = torch.where(settings.temperature > 0, drawn, picked)
        records = self._ranks.broadcast(report(logits, picked, logprobs=needs.logprobs))
        tokens = self.tokens[:rows].copy_(records[:, :1].clamp(min=0))
        if seen is not None:
            seen |= tokens == torch.arange(self._vocab, device=logits.device)
        return records


def _settings(sampling: Sampling, vocab: int) -> list[float]:
    top_k = min(sampling.top_k or vocab, vocab) if sampling.top_k or sampling.top_p else 0
    top_p = sampling.top_p if sampling.top_p and sampling.top_p < 1 else 2
    temperature = sampling.float32_temperature if sampling.temperature else 0
    return [sampling.repetition_penalty, temperature, top_k, top_p]


def sample(
    logits: Float[Tensor, "rows vocab"],
    draws: Float[Tensor, "rows 1"],
    settings: Settings,
    ranked: int,
) -> Int[Tensor, "rows 1"]:
    """The token, in the vocabulary's order, at which the cumulative probability passes the draw."""
    # Shifted first, so that a tiny temperature cannot make the best logit infinite.
    logits = logits - logits.amax(-1, keepdim=True)
    temperature, top_k = settings.temperature.clamp(min=1e-30), settings.top_k
    weights = (logits / temperature).exp()
    if ranked:
        best = logits.topk(ranked).values
        beyond = torch.arange(ranked, device=logits.device) >= top_k
        shares = (best / temperature).masked_fill(beyond, -torch.inf).softmax(-1).cumsum(-1)
        last = ((shares[:, :-1] < settings.top_p) & ~beyond[:, 1:]).sum(-1, keepdim=True)
        weights = weights.masked_fill((logits < best.gather(-1, last)) & (top_k > 0), 0)
    # A parallel sum can rise by rounding at a token that has no weight.
    cumulative = weights.cumsum(-1).masked_fill(weights == 0, 0)
    passed = cumulative > draws * cumulative.amax(-1, keepdim=True)
    return passed.float().argmax(-1, keepdim=True)


def report(
    logits: Float[Tensor, "rows vocab"], tokens: Int[Tensor, "rows 1"], *, logprobs: bool
) -> Int32[Tensor, "rows fields"]:
    """These tokens as `Records`."""
    marked = tokens.masked_fill(~logits.sum(-1, keepdim=True).isfinite(), NOT_FINITE).int()
    if not logprobs:
        return marked
    scores = logits.log_softmax(-1)
    top, ids = scores.topk(min(MAX_LOGPROBS, scores.shape[1]))
    own = scores.gather(-1, tokens)
    return torch.cat([marked, own.view(torch.int32), ids.int(), top.view(torch.int32)], 1)
