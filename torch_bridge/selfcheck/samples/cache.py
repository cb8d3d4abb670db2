"""Samples for `ops.families.cache`."""

from collections.abc import Iterator

import torch

from torch_bridge.selfcheck.samples.base import HEAD_WIDTH, KV_HEADS, Noise, Sample


def samples(noise: Noise) -> Iterator[Sample]:
    slots = 1538
    for count in (2, 180):
        places = (slots - 1 - 773 * torch.arange(count)) % slots  # All different, and unordered.
        cache, new = (noise(rows, KV_HEADS, HEAD_WIDTH) for rows in (slots, count))
        yield Sample("write_cache", f"{count} of {slots} slots", (cache, places, new))
