"""Samples for `ops.families.attention`."""

from collections.abc import Iterator

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from torch_bridge.selfcheck.samples.base import (
    HEAD_WIDTH,
    HEADS,
    KV_HEADS,
    Noise,
    Sample,
)


def samples(noise: Noise) -> Iterator[Sample]:
    # Kernels work in blocks of up to 512 keys, so the masks hide keys on both sides of that.
    slots, length = 768, 701
    k, v = (noise(2, slots, KV_HEADS, HEAD_WIDTH) for _ in range(2))
    slot = torch.arange(length)
    mask = torch.stack([slot >= 530, (slot < 40) | (slot >= 600)])
    documents = torch.stack([slot // 250, slot // 640])
    for operator, queries, label, visible in (
        ("prefill_attention", length, "causal", None),
        ("prefill_attention", 90, "causal after a cache", None),
        ("prefill_attention", length, "padding", visible_keys(length, mask)),
        ("prefill_attention", 90, "documents after a cache", visible_keys(90, None, documents)),
        ("decode_attention", 1, "causal", None),
        ("decode_attention", 1, "padding", visible_keys(1, mask)),
        ("decode_attention", 1, "documents", visible_keys(1, None, documents)),
    ):
        q = noise(2, queries, HEADS, HEAD_WIDTH)
        yield Sample(operator, f"{label}, {length} keys", (q, k, v, 0.25, length, visible))


def visible_keys(
    queries: int,
    mask: Bool[Tensor, "batch keys"] | None = None,
    segment_ids: Int[Tensor, "batch keys"] | None = None,
) -> Bool[Tensor, "batch queries keys"] | None:
    """True where a query sees a key, or None if causality alone decides.

    The queries are the last of the keys. A padded query sees itself, since a row that sees
    nothing gives NaN on some devices and costs accuracy on an NPU.
    """
    given = mask if mask is not None else segment_ids
    if given is None:
        return None
    slots = torch.arange(given.shape[1])
    distance = slots[-queries:, None] - slots
    visible = distance >= 0
    if mask is not None:
        visible = visible & mask[:, None, :]
    if segment_ids is not None:
        visible = visible & (segment_ids[:, -queries:, None] == segment_ids[:, None, :])
    return visible | (distance == 0)
