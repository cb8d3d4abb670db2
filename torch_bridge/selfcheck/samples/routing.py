"""Samples for `ops.families.routing`."""

from collections.abc import Iterator

import torch

from torch_bridge.selfcheck.samples.base import EXPERTS, Noise, Sample


def samples(noise: Noise) -> Iterator[Sample]:
    if noise.dtype != torch.float32:  # Routing is float32 in every model.
        return
    for label, tokens, k in (("1100 tokens, top 2", 1100, 2), ("1 token, top 1", 1, 1)):
        yield Sample("gating", label, (noise(tokens, EXPERTS), k))
