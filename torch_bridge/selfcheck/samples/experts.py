"""Samples for `ops.families.experts`."""

from collections.abc import Iterator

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
        yield Sample("grouped_matmul", label, (rows, weights, experts.count_rows(chosen, EXPERTS)))
