"""Picking each row's next token on the device, by that row's own settings."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int, Int32
from torch import Tensor

from jaxmodel.config.sampling import MAX_LOGPROBS, Sampling
from jaxmodel.formats.replies import NOT_FINITE, Reply, seen_tokens
from torch_bridge.ranks import Ranks

_DRAWS_AT_ONCE = 256
_FEW = 256  # The usual values of top_k are below this, and need no sort of the whole vocabulary.
_BLOCK = 256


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
        random = sampling.temperature > 0
        filtered = random and bool(sampling.top_k or sampling.top_p)
        ranked = min(sampling.top_k or vocab, vocab) * filtered
        return cls(sampling.repetition_penalty != 1, random, ranked, sampling.logprobs is not None)

    def rounded(self, vocab: int) -> "Needs":
        """One of six that do as much or more, so that there are few graphs."""
        if not (self.random or self.logprobs):
            return self
        return Needs(self.penalty, True, min(_FEW, vocab) if self.ranked <= _FEW else vocab, True)


class Settings(NamedTuple):
    """A column of each row's value. With no filter, `top_k` is 0 and `top_p` 2."""

    penalty: Tensor
    temperature: Tensor
    top_k: Tensor
    top_p: Tensor

    @classmethod
    def of(cls, table: Float[Tensor, "rows settings"]) -> "Settings":
        return cls(*table.split(1, 1))


class Sampler:
    """Call `prepare` on the host before each `pick`, which a graph can replay.

    Args:
        replayed: Every row then goes through the same steps, which `needs` names.

    Attributes:
        tokens: Each row's last token.
        needs: What `pick` does now.
    """

    def __init__(
        self, rows: int, vocab: int, device: torch.device, ranks: Ranks, *, replayed: bool
    ) -> None:
        self._vocab, self._ranks, self._replayed = vocab, ranks, replayed
        self.tokens = torch.zeros(rows, 1, dtype=torch.int64, device=device)
        self.needs = Needs()
        self._settings = torch.ones(rows, len(Settings._fields), dtype=torch.float32, device=device)
        self._seen: Tensor | None = None
        # Uniform numbers come from the host, so that a seed means the same on every device.
        self._draws = torch.zeros(rows, _DRAWS_AT_ONCE, dtype=torch.float32, device=device)
        self._next_draw = torch.zeros(1, dtype=torch.int64, device=device)
        self._replies: list[Reply] = []
        self._picks_left = 0
        self._filtered: dict[int, Tensor | slice] = {}  # The rows, by how many tokens they rank.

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
        self.needs = Needs(*map(max, Needs(), *needs))
        if self._replayed:
            self.needs = self.needs.rounded(self._vocab)
        widths = np.array([self.needs.ranked if self._replayed else x.ranked for x in needs])
        self._filtered = {
            width: _rows(widths == width, self.tokens.device)
            for width in set(widths.tolist()) - {0}
        }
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
        table = self._settings[:rows]
        settings = Settings.of(table)
        seen = self._seen[:rows] if needs.penalty and self._seen is not None else None
        if seen is not None:
            penalty = settings.penalty
            penalized = torch.where(logits < 0, logits * penalty, logits / penalty)
            scores = torch.where(seen, penalized, logits)
        picked = scores.argmax(-1, keepdim=True)
        if needs.random:
            draws = self._draws[:rows].index_select(1, self._next_draw)
            self._next_draw += 1
            drawn = sample(scores, draws, table, self._filtered)
            picked = torch.where(settings.temperature > 0, drawn, picked)
        records = self._ranks.broadcast(report(logits, picked, logprobs=needs.logprobs))
        tokens = self.tokens[:rows].copy_(records[:, :1].clamp(min=0))
        if seen is not None:
            seen |= tokens == torch.arange(self._vocab, device=logits.device)
        return records


def _settings(sampling: Sampling, vocab: int) -> list[float]:
    top_k = Needs.of(sampling, vocab).ranked
    top_p = sampling.top_p if sampling.top_p and sampling.top_p < 1 else 2
    temperature = sampling.float32_temperature if sampling.temperature else 0
    return [sampling.repetition_penalty, temperature, top_k, top_p]


def _rows(chosen: np.ndarray, device: torch.device) -> Tensor | slice:
    return slice(None) if chosen.all() else torch.from_numpy(np.flatnonzero(chosen)).to(device)


def sample(
    logits: Float[Tensor, "rows vocab"],
    draws: Float[Tensor, "rows 1"],
    table: Float[Tensor, "rows settings"],
    filtered: Mapping[int, Tensor | slice],
) -> Int[Tensor, "rows 1"]:
    """The token, in the vocabulary's order, at which the cumulative probability passes the draw."""
    # Shifted first, so that a tiny temperature cannot make the best logit infinite.
    logits = logits - logits.amax(-1, keepdim=True)
    # A lower exponent is lost beside the best token's, and takes a CPU's slow path.
    weights = (logits / Settings.of(table).temperature.clamp(min=1e-30)).clamp_(min=-80).exp_()
    if filtered:
        least = torch.full_like(draws, -torch.inf)
        for ranked, rows in filtered.items():
            least[rows] = _least_kept(logits[rows].topk(ranked).values, Settings.of(table[rows]))
        weights *= logits >= least
    # First a block of tokens and then one in it, since a long cumulative sum is slow.
    blocks = F.pad(torch.threshold_(weights, 1e-30, 0), (0, -weights.shape[1] % _BLOCK))
    blocks = blocks.view(len(logits), -1, _BLOCK)
    sums = blocks.sum(-1)
    block, rest = _first_past(sums, draws * sums.sum(-1, keepdim=True))
    inside = blocks.gather(1, block.unsqueeze(-1).expand(-1, 1, _BLOCK)).squeeze(1)
    token = block * _BLOCK + _first_past(inside, rest)[0]
    return token.clamp(max=logits.shape[1] - 1)  # A row of NaN could point anywhere.


def _least_kept(best: Float[Tensor, "rows ranked"], settings: Settings) -> Float[Tensor, "rows 1"]:
    """The lowest logit that passes a row's filters."""
    beyond = torch.arange(best.shape[1], device=best.device) >= settings.top_k
    scaled = best / settings.temperature.clamp(min=1e-30)
    shares = scaled.masked_fill(beyond, -torch.inf).softmax(-1).cumsum(-1)
    last = ((shares[:, :-1] < settings.top_p) & ~beyond[:, 1:]).sum(-1, keepdim=True)
    return best.gather(-1, last).masked_fill(settings.top_k == 0, -torch.inf)


def _first_past(
    weights: Float[Tensor, "rows count"], target: Float[Tensor, "rows 1"]
) -> tuple[Int[Tensor, "rows 1"], Float[Tensor, "rows 1"]]:
    """Where the cumulative sum passes the target, and how far into that weight the target lies.

    However the sums round, it is never a weight of zero.
    """
    sums = weights.cumsum(-1).masked_fill(weights == 0, -torch.inf)
    passed = (sums > target) | (sums == sums.amax(-1, keepdim=True))
    index = passed.float().argmax(-1, keepdim=True)
    return index, target - (sums - weights).gather(-1, index)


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
