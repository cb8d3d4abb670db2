"""Picking each row's next token on the device, with state that is updated in place."""

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from jaxmodel.config.sampling import Sampling
from torch_bridge.ranks import Ranks
from torch_bridge.tensors import to_tensor

_DRAWS_AT_ONCE = 256


class Sampler:
    """Call `prepare` on the host before each `pick`, which a graph can replay.

    Args:
        seen: The tokens that the repetition penalty applies to at first, if there is one.

    Attributes:
        tokens: The last pick. A row that has picked a stop token keeps it.
        total: The sum of all logits so far, which shows in one read whether any was not finite.
    """

    def __init__(
        self,
        sampling: Sampling,
        batch: int,
        seen: Bool[np.ndarray, "batch vocab"] | None,
        device: torch.device,
        ranks: Ranks,
    ) -> None:
        self._sampling, self._ranks = sampling, ranks
        self.tokens = torch.zeros(batch, 1, dtype=torch.int64, device=device)
        self.total = torch.zeros((), dtype=torch.float32, device=device)
        self._seen = None if seen is None else to_tensor(seen).to(device)
        self._stops = to_tensor(np.array(sampling.stop_tokens, np.int64)).to(device)
        self._stopped = torch.zeros(batch, 1, dtype=torch.bool, device=device)
        # Uniform numbers come from the host, so that a seed means the same on every device.
        self._random, self._draws_left = np.random.default_rng(sampling.seed), 0
        self._draws = torch.empty(_DRAWS_AT_ONCE, batch, 1, dtype=torch.float32, device=device)
        self._next_draw = torch.zeros(1, dtype=torch.int64, device=device)

    def prepare(self) -> None:
        """Upload new random numbers if the last have been used."""
        if self._sampling.temperature and not self._draws_left:
            self._draws.copy_(torch.from_numpy(self._random.random(self._draws.shape, np.float32)))
            self._next_draw.zero_()
            self._draws_left = _DRAWS_AT_ONCE
        self._draws_left -= 1

    def pick(self, logits: Float[Tensor, "batch vocab"]) -> Int[Tensor, "batch 1"]:
        """Write the next tokens into `tokens`, and return that."""
        if self._sampling.stop_tokens:
            self.total += logits.sum(-1, keepdim=True).masked_fill_(self._stopped, 0).sum()
            self.tokens.copy_(torch.where(self._stopped, self.tokens, self._choose(logits)))
            self._stopped |= (self.tokens == self._stops).any(1, keepdim=True)
        else:
            self.total += logits.sum()
            self.tokens.copy_(self._choose(logits))
        if self._seen is not None:
            self._seen |= self.tokens == torch.arange(logits.shape[1], device=logits.device)
        return self.tokens

    def _choose(self, logits: Float[Tensor, "batch vocab"]) -> Int[Tensor, "batch 1"]:
        if self._seen is not None:
            penalty = self._sampling.repetition_penalty
            penalized = torch.where(logits < 0, logits * penalty, logits / penalty)
            logits = torch.where(self._seen, penalized, logits)
        if self._sampling.temperature:
            picked = sample(logits, self._sampling, self._draws.index_select(0, self._next_draw)[0])
            self._next_draw += 1
        else:
            picked = logits.argmax(-1)
        return self._ranks.broadcast(picked).unsqueeze(1)


def sample(
    logits: Float[Tensor, "batch vocab"], sampling: Sampling, draws: Float[Tensor, "batch 1"]
) -> Int[Tensor, " batch"]:
    """The token at which each row's cumulative probability passes its draw in [0, 1)."""
    vocab, ids = logits.shape[1], None
    if sampling.top_k or sampling.top_p:
        logits, ids = logits.topk(min(sampling.top_k or vocab, vocab))
    # Shifted first, so that a tiny temperature cannot make the best logit infinite.
    shifted = logits - logits.amax(-1, keepdim=True)
    cumulative = (shifted / sampling.float32_temperature).softmax(-1).cumsum(-1)
    whole = cumulative[:, -1:]
    if sampling.top_p and sampling.top_p < 1:
        last = (cumulative[:, :-1] < sampling.top_p).sum(-1, keepdim=True)
        whole = cumulative.gather(-1, last)
    index = (cumulative[:, :-1] <= draws * whole).sum(-1, keepdim=True)
    return (index if ids is None else ids.gather(-1, index)).squeeze(-1)
