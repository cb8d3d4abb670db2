"""The decoding cache."""

import copy
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from jaxmodel.config import LayerConfig
from jaxmodel.support.errors import InputError
from torch_bridge.device import memory_errors
from torch_bridge.ranks import Ranks

State = dict[str, Tensor]
"""One branch's part of a cache. A tensor's axes are the batch and then, if it grows, time."""

_MEMORY_ADVICE = "ask for fewer tokens or rows"


class CachedLayer(Protocol):
    """What a cache needs of a layer."""

    config: LayerConfig
    dtype: torch.dtype
    ranks: Ranks

    def empty_states(self, batch_size: int, max_length: int) -> dict[str, State]:
        """The state of each branch, by its kind."""


class Cache:
    """The KV cache and the recurrent states. It is allocated once, and calls write into it.

    Its tensors never move, the counters included, so a captured step can go on using them.

    Attributes:
        states: Keys, values, conv inputs and scan states. Their layout is private.
        length: How many real tokens each row has seen.
        host_length: A copy of `length` on the host, so that a step never waits for the device.
        has_documents: Whether any call so far gave segment ids.
        start: Where each row's current document began.
        segment: The segment id of that document.
        most_tokens_kept: The longest run of keys that any layer keeps; 1 without attention.
        rope_lengths: The length that selects each row's rotary table, in place of `max_length`.
    """

    def __init__(
        self,
        layers: Sequence[CachedLayer],
        batch_size: int,
        max_length: int,
        weights: Sequence[Tensor],
    ) -> None:
        """It lies on the device of `weights`, and must fit beside them."""
        device = weights[0].device
        if batch_size < 1 or max_length < 1:
            raise InputError(
                f"batch_size ({batch_size}) and max_length ({max_length}) must be at least 1"
            )
        what = f"a cache of {batch_size} x {max_length} tokens"
        sizes = [size for layer in layers for size in _state_sizes(layer, max_length)]
        if device.type == "cpu":
            needed = batch_size * sum(size.row_bytes for size in sizes)
            needed += sum(weight.nbytes for weight in weights)
            refusal = f"cpu has no memory for {what}, which with the weights"
            layers[0].ranks.require_host_memory(needed, refusal, _MEMORY_ADVICE)
        with memory_errors(device, what, _MEMORY_ADVICE):
            self.states = [layer.empty_states(batch_size, max_length) for layer in layers]
        self._layout = _layout(layers)
        self.max_length = max_length
        self.most_tokens_kept = max(size.tokens for size in sizes)
        self.length, self.start, self.segment = (
            torch.zeros(batch_size, dtype=torch.int64, device=device) for _ in range(3)
        )
        self.rope_lengths: Tensor | None = None
        self.host_length = np.zeros(batch_size, np.int64)
        self.has_documents = False
        self._grows = [grows for size in sizes for grows in size.grows]

    def rows(self, start: int, stop: int) -> "Cache":
        """Some rows as a cache of their own, in this one's memory."""
        view, part = copy.copy(self), slice(start, stop)
        view.states = [
            {kind: {name: x[part] for name, x in state.items()} for kind, state in layer.items()}
            for layer in self.states
        ]
        view.length, view.start, view.segment = (x[part] for x in self._counters)
        view.rope_lengths = None if self.rope_lengths is None else self.rope_lengths[part]
        view.host_length = self.host_length[part]
        return view

    def tensors_of(self, row: int, tokens: int) -> list[Tensor]:
        """Views of all that a row holds on the device, if no more than `tokens` were written."""
        tensors = (x for layer in self.states for state in layer.values() for x in state.values())
        views = [x[row] for x in (*self._counters, self.rope_lengths) if x is not None]
        for x, grows in zip(tensors, self._grows, strict=True):
            views.append(x[row, :tokens] if grows else x[row])
            if grows and tokens < x.shape[1] <= self.max_length:
                views.append(x[row, -1])  # A window's spare slot takes padding at any length.
        return views

    @property
    def _counters(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.length, self.start, self.segment

    def check_layers(self, layers: Sequence[CachedLayer]) -> None:
        if self._layout != _layout(layers):
            raise InputError("the cache was made for other layers; use this model's init_cache")

    def lengths_after(self, counts: np.ndarray) -> np.ndarray:
        """The rows' lengths with these new tokens, if they fit."""
        if len(counts) != len(self.host_length):
            raise InputError(f"the cache has {len(self.length)} rows, and the input {len(counts)}")
        lengths = self.host_length + counts
        if lengths.max() > self.max_length:
            raise InputError(
                f"the cache holds {self.max_length} tokens, and this call needs {lengths.max()}; "
                "make it with a larger max_length"
            )
        return lengths


def _layout(layers: Sequence[CachedLayer]) -> list[tuple]:
    return [(x.config, x.dtype, x.ranks.index, x.ranks.count) for x in layers]


class _StateSize(NamedTuple):
    row_bytes: int
    tokens: int
    grows: list[bool]


def _state_sizes(layer: CachedLayer, max_length: int) -> Iterator[_StateSize]:
    """The size of each branch's state. It is linear in the tokens kept, so two lengths give it."""
    short, long = layer.empty_states(1, 1), layer.empty_states(1, 2)
    for branch in layer.config.branches:
        one, two = (sum(x.nbytes for x in states[branch.kind].values()) for states in (short, long))
        tokens = branch.cached_tokens(max_length) if two > one else 1
        pairs = zip(short[branch.kind].values(), long[branch.kind].values(), strict=True)
        grows = [first.shape != second.shape for first, second in pairs]
        yield _StateSize(one + (two - one) * (tokens - 1), tokens, grows)
