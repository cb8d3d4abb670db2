"""Samples for `ops.families.elementwise`."""

from collections.abc import Iterator

from torch_bridge.selfcheck.samples.base import (
    HEAD_WIDTH,
    HEADS,
    WIDTH,
    Noise,
    Sample,
)


def samples(noise: Noise) -> Iterator[Sample]:
    x, other, scale = noise(2, 77, WIDTH), noise(2, 77, WIDTH), noise(WIDTH)
    yield Sample("rms_norm", "rows", (x, scale, 1e-5))
    yield Sample("rms_norm", "groups, large epsilon", (noise(2, 77, 4, 96), noise(96), 0.5))
    yield Sample("add_rms_norm", "rows", (x, other, scale, 0.5))
    yield Sample("layer_norm", "rows", (x, scale, noise(WIDTH), 1e-5))
    heads = noise(2, 77, HEADS, HEAD_WIDTH)
    for label, rows, width, interleaved in (
        ("halves", 1, HEAD_WIDTH, False),
        ("positions for each row", 2, HEAD_WIDTH, False),
        ("interleaved, part of a head", 1, HEAD_WIDTH // 2, True),
    ):
        angles = 3 * noise.float32(rows, 77, width // 2)
        yield Sample("rotary", label, (heads[..., :width], angles.cos(), angles.sin(), interleaved))
    yield Sample("swiglu", "rows", (x, other))
    # The two forms differ by under 5e-4, which only shows beside small outputs.
    negative = -noise(2, 77, WIDTH, std=2).abs()
    for label, tanh in (("exact", False), ("tanh", True)):
        yield Sample("gelu", label, (x, tanh))
        yield Sample("gelu", f"{label}, below zero", (negative, tanh))
