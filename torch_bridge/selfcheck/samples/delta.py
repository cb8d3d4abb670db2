"""Samples for `ops.families.delta`."""

from collections.abc import Iterator

import torch

from torch_bridge.selfcheck.samples.base import Noise, Sample


def samples(noise: Noise) -> Iterator[Sample]:
    length, heads, size = 150, 4, 128
    slot, lengths = torch.arange(length), torch.tensor([[length], [100]])
    keys, values = (2, length, 2, size), (2, length, heads, size)
    decay, beta = -noise.float32(*values[:3]).abs() / 8, noise.float32(*values[:3]).sigmoid()
    rule = noise(*keys), noise(*keys) + 1, noise(*values), decay, beta
    state = noise.float32(2, heads, size, size)
    layout = {"mask": slot < lengths, "initial_state": state}
    documents = {"segment_ids": slot.minimum(lengths - 1) // 70}
    yield Sample("delta_scan", "padding", rule, layout)
    yield Sample("delta_scan", "padding and documents", rule, layout | documents)
    yield Sample("delta_step", "1 token", (*(part[:, 0] for part in rule), state))
