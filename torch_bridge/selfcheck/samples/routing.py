"""Samples for `ops.families.routing`."""

from collections.abc import Iterator

import torch

from torch_bridge.ops.routing import Groups
from torch_bridge.selfcheck.samples.base import EXPERTS, Noise, Sample


def samples(noise: Noise) -> Iterator[Sample]:
    if noise.dtype != torch.float32:  # Routing is float32 in every model.
        return
    for label, tokens, k in (("1100 tokens, top 2", 1100, 2), ("1 token, top 1", 1, 1)):
        yield Sample("gating", label, (noise(tokens, EXPERTS), k))
    logits, bias = noise(77, 64), noise(64, std=0.2)
    yield Sample("sigmoid_top_k", "bias", (logits, bias, 6, None))
    yield Sample("sigmoid_top_k", "groups by their best", (logits, None, 6, Groups(8, 3, 1)))
    yield Sample(
        "sigmoid_top_k", "bias, groups by their best two", (logits, bias, 6, Groups(8, 3, 2))
    )
