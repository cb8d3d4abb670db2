"""Samples for `ops.families.experts`."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torch_bridge.ops import experts
from torch_bridge.selfcheck.samples.base import (
    EXPERTS,
    WIDTH,
    Noise,
    Sample,
)


def samples(noise: Noise) -> Iterator[Sample]:
    weights = noise(EXPERTS, WIDTH, 192, std=WIDTH**-0.5)
    for label, tokens, k in (("1100 tokens, top 2", 1100, 2), ("1 token, top 1", 1, 1)):
        logits = noise.float32(tokens, EXPERTS)
        logits[:, 3] -= 20  # This expert gets no rows.
        gates, chosen = experts.gating(logits, k)
        x = noise(tokens, WIDTH)
        rows, row_indices = experts.permute(x, chosen)
        yield Sample("count_rows", label, (chosen, EXPERTS))
        yield Sample("permute", label, (x, chosen))
        yield Sample("unpermute", label, (noise(*rows.shape), row_indices, gates))
    for label, rows, counts, foreign in routed_rows(noise):
        yield Sample("grouped_matmul", label, (rows, weights, counts, foreign))


def routed_rows(noise: Noise) -> Iterator[tuple[str, Tensor, Tensor, Tensor | None]]:
    """A label, rows, each expert's count of them, and which rows are other ranks'."""
    many, one = torch.tensor([310, 1, 655, 0, 128, 257, 449, 400]), torch.eye(EXPERTS).long()[5]
    for label, counts, others in (
        ("2200 rows", many, 0),
        ("1 row", one, 0),
        ("2200 rows of 3000", many, 800),
        ("1 row of 8", one, 7),
        ("0 rows of 2", 0 * one, 2),
    ):
        own = int(counts.sum())
        foreign = torch.arange(own + others).unsqueeze(1) >= own
        yield label, noise(own + others, WIDTH), counts, foreign if others else None
