"""Rotary embeddings. Layers with equal configs share a call's cos and sin."""

import functools

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from jaxmodel.config import DynamicScaling, LongRopeScaling, RopeConfig
from torch_bridge.layers.call import Call
from torch_bridge.ops import Operators

Heads = Float[Tensor, "batch seq heads width"]


class Rotary:
    """Rotates each pair of channels by `position * frequency`, in (batch, seq, heads, width).

    The frequencies are those for `seq_len` or, if that is None, for each sequence's own length.
    They are not a buffer, because a cast would round it: in 16 bits the angles are off by whole
    radians at position 4096.
    """

    def __init__(
        self,
        ops: Operators,
        config: RopeConfig,
        head_dim: int,
        seq_len: int | None,
        device: torch.device,
    ) -> None:
        self._ops, self._config, self._seq_len = ops, config.resolve(head_dim), seq_len
        self._key = repr(self._config)  # Quicker to hash than the config.
        _table(self._config, seq_len or 0, device)  # Copied now, so that no call waits for it.

    def __call__(self, x: Heads, call: Call) -> Heads:
        if self._key not in call.shared:
            seq_len = call.sequence_lengths if self._seq_len is None else self._seq_len
            frequencies, magnitude = _table(self._config, seq_len, call.device)
            angles = call.positions.unsqueeze(-1).float() * frequencies
            call.shared[self._key] = angles.cos(), angles.sin(), magnitude
        cos, sin, magnitude = call.shared[self._key]
        return self._ops.rotary(
            x, cos, sin, interleaved=self._config.interleaved, magnitude=magnitude
        )


def _table(
    config: RopeConfig, seq_len: int | Tensor, device: torch.device
) -> tuple[Tensor, float | Tensor]:
    """`config.table`, for lengths that may differ from token to token."""
    if not isinstance(seq_len, Tensor):
        return _table_on(device, config, _shortest_alike(config, seq_len))
    lengths = seq_len.unsqueeze(-1)
    short, magnitude = _table_on(device, config, 0)
    match config.scaling:
        case LongRopeScaling(original_length=original):
            long, long_magnitude = _table_on(device, config, original + 1)
            past = lengths > original
            frequencies = torch.where(past, long, short)
            if long_magnitude == magnitude:
                return frequencies, magnitude
            return frequencies, magnitude + (long_magnitude - magnitude) * past.unsqueeze(-1)
        case DynamicScaling(factor=factor, original_length=original):
            stretch = (lengths - original).clamp(min=0) * (factor / original) + 1
            return short * stretch ** _exponents_on(device, config.width), magnitude
    return short, magnitude


def _shortest_alike(config: RopeConfig, seq_len: int) -> int:
    """The least length with the same table, so that few tables are kept."""
    match config.scaling:
        case LongRopeScaling(original_length=original) if seq_len > original:
            return original + 1
        case DynamicScaling(original_length=original) if seq_len > original:
            return seq_len
    return 0


@functools.cache
def _table_on(device: torch.device, config: RopeConfig, seq_len: int) -> tuple[Tensor, float]:
    """Kept for good: a copy to an NPU makes the host wait, and a graph may hold the address."""
    frequencies, magnitude = config.table(config.width, seq_len)
    return torch.from_numpy(frequencies).to(device), magnitude


@functools.cache
def _exponents_on(device: torch.device, width: int) -> Tensor:
    return torch.from_numpy(DynamicScaling.exponents(width).astype(np.float32)).to(device)
