"""Samples for `ops.families.latent`."""

from collections.abc import Iterator

from torch_bridge.selfcheck.samples.base import Noise, Sample


def samples(noise: Noise) -> Iterator[Sample]:
    q, latents = noise(2, 1, 16, 576), noise(2, 701, 1, 576)
    yield Sample("latent_attention", "701 keys", (q, latents, 512, 0.1, None))
