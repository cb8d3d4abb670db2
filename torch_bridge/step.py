"""One decode step on a cache, in a form that a device can replay. It knows nothing of sampling."""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from jaxmodel.config import ModelConfig
from torch_bridge.cache import Cache
from torch_bridge.graphs import SUPPORT, Graphs, can_replay, say_eager
from torch_bridge.ops import comparing
from torch_bridge.ranks import Ranks

SHORTEST_SPAN = 256
"""A replayed step attends to this many cache slots at first, and twice as many when they fill."""

_TRIAL_STEPS = 4
_VERDICTS: weakref.WeakKeyDictionary[nn.Module, dict[torch.device, bool]] = (
    weakref.WeakKeyDictionary()
)


class Decoder(NamedTuple):
    """What decoding needs of a model.

    Attributes:
        feed: Adds (tokens, mask) to a cache, and gives each row's last hidden state or, with
            `last=False`, all of them. Its other keywords are those of `Call`.
        project: From hidden states to logits.
    """

    config: ModelConfig
    device: torch.device
    dtype: torch.dtype
    ranks: Ranks
    module: nn.Module
    init_cache: Callable[[int, int], Cache]
    feed: Callable[..., Float[Tensor, "batch #seq hidden"]]
    project: Callable[[Tensor], Float[Tensor, "batch vocab"]]

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")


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
        self._wants_graph = graph
        self._first_rows = {len(tokens): (cache, tokens)}

    @functools.cached_property
    def _graphs(self) -> Graphs | None:
        model = self._model
        if not self._wants_graph or not can_replay(model.device, model.module, model.ranks):
            return None
        return Graphs(model.device) if _is_proven(model) else None

    @torch.inference_mode()
    def __call__(self, rows: int | None = None, variant: Hashable = None) -> Tensor:
        """Step the first `rows` rows, or all. `variant` tells apart the ways that `then` works."""
        rows = rows or len(self._tokens)
        if rows not in self._first_rows:
            self._first_rows[rows] = self._cache.rows(0, rows), self._tokens[:rows]
        (cache, tokens), graphs, config = self._first_rows[rows], self._graphs, self._model.config

        def run(span: int | None = None) -> Tensor:
            return self._then(_logits(self._model, tokens, cache, span))

        if not (graphs and graphs.usable):
            return run()
        lengths = cache.lengths_after(np.ones(rows, np.int64))
        longest = int(lengths.max())
        if config.learned_positions and longest > (config.max_length or longest):
            return run()  # Only packed rows may get here, which takes a read to tell.
        span = min(max(1 << (longest - 1).bit_length(), SHORTEST_SPAN), cache.most_tokens_kept)
        key = rows, span, variant, cache.has_documents, cache.rope_lengths
        result = graphs.run(key, functools.partial(run, span))
        cache.host_length[:] = lengths
        return result


def _logits(model: Decoder, tokens: Tensor, cache: Cache, span: int | None) -> Tensor:
    return model.project(model.feed(tokens, None, cache, span=span)[:, 0])


def _is_proven(model: Decoder) -> bool:
    if not SUPPORT[model.device.type].unproven:
        return True
    verdicts = _VERDICTS.setdefault(model.module, {})
    if model.device not in verdicts:
        verdicts[model.device] = _passes_trial(model)
    return verdicts[model.device]


def _passes_trial(model: Decoder) -> bool:
    """Whether a few replayed steps on a tiny cache give the logits of eager ones."""

    def steps(run: Callable[[Callable[[], Tensor]], Tensor]) -> list[Tensor]:
        tokens = torch.zeros(2, 1, dtype=torch.int64, device=model.device)
        cache, logits = model.init_cache(len(tokens), _TRIAL_STEPS), []
        for token in range(_TRIAL_STEPS):
            tokens.fill_(token % model.config.vocab_size)
            result = run(functools.partial(_logits, model, tokens, cache, _TRIAL_STEPS))
            logits.append(result.to("cpu", copy=True).double().nan_to_num(0, 0, 0))
        return logits

    graphs = Graphs(model.device)
    want, got = steps(lambda work: work()), steps(functools.partial(graphs.run, "trial"))
    _, problem = comparing.difference(got, want, comparing.TOLERANCES[model.dtype])
    if problem:
        say_eager(f"replays differed from eager steps in a trial ({problem})")
    return graphs.usable and not problem
