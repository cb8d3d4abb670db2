"""One decode step on a cache, in a form that a device can replay. It knows nothing of sampling."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from jaxmodel.config import ModelConfig
from torch_bridge.cache import Cache
from torch_bridge.graphs import find_graphs
from torch_bridge.ranks import Ranks

SHORTEST_SPAN = 256
"""A replayed step attends to this many cache slots at first, and twice as many when they fill."""


class Decoder(NamedTuple):
    """What decoding needs of a model.

    Attributes:
        feed: Adds (tokens, mask) to a cache, and gives each row's last hidden state. Its
            keywords are those of `Call`.
        project: From hidden states to logits.
    """

    config: ModelConfig
    device: torch.device
    dtype: torch.dtype
    ranks: Ranks
    module: nn.Module
    init_cache: Callable[[int, int], Cache]
    feed: Callable[..., Float[Tensor, "batch hidden"]]
    project: Callable[[Tensor], Float[Tensor, "batch vocab"]]


class Step:
    """Each call adds a token to every row of the cache, and gives the logits that follow.

    With `graph`, on an NPU or a GPU, a call is one replay. The rows' lengths are read on the
    device, so they may differ, and other calls may use the cache between steps. A result is valid
    until the next step.

    Args:
        tokens: On the device. Write each step's tokens into it, in place.
        then: Applied to the logits inside the graph, so it may read and write only tensors that
            stay where they are.
    """

    def __init__(
        self,
        model: Decoder,
        cache: Cache,
        tokens: Int[Tensor, "batch 1"],
        *,
        then: Callable[[Float[Tensor, "batch vocab"]], Tensor] = lambda logits: logits,
        graph: bool = True,
    ) -> None:
        self._model, self._cache, self._tokens, self._then = model, cache, tokens, then
        self._graphs = find_graphs(model.device, model.module, model.ranks.group) if graph else None

    @torch.inference_mode()
    def __call__(self) -> Tensor:
        cache, graphs, config = self._cache, self._graphs, self._model.config
        if not (graphs and graphs.usable):
            return self._run(None)
        lengths = cache.lengths_after(np.ones(len(self._tokens), np.int64))
        longest = int(lengths.max())
        if config.learned_positions and longest > (config.max_length or longest):
            return self._run(None)  # Only packed rows may get here, which takes a read to tell.
        span = min(max(1 << (longest - 1).bit_length(), SHORTEST_SPAN), cache.most_tokens_kept)
        key = span, cache.has_documents, cache.rope_lengths
        result = graphs.run(key, functools.partial(self._run, span))
        cache.host_length = lengths
        return result

    def _run(self, span: int | None) -> Tensor:
        hidden = self._model.feed(self._tokens, None, self._cache, span=span)
        return self._then(self._model.project(hidden))
