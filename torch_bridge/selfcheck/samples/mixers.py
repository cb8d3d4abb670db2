"""Samples for `ops.families.mixers`."""

from collections.abc import Iterator

import torch

from torch_bridge.selfcheck.samples.base import (
    HEADS,
    WIDTH,
    Noise,
    Sample,
)


def samples(noise: Noise) -> Iterator[Sample]:
    length, size = 300, 16
    slot = torch.arange(length)
    lengths = torch.tensor([[length], [230]])
    documents = {"segment_ids": slot.minimum(lengths - 1) // 130}
    layout = documents | {"mask": slot < lengths}
    label = "padding and documents"
    conv = (noise(2, length, WIDTH), noise(4, WIDTH), noise(WIDTH))
    yield Sample("causal_conv", label, conv, documents | {"lengths": lengths[:, 0]})
    for name, channels, rates, groups in (
        ("mamba2", (HEADS, 32), (HEADS,), (2,)),
        ("mamba1", (96,), (96, size), ()),
    ):
        x, dt = noise(2, length, *channels), noise(2, length, channels[0], std=0.1).abs()
        A, state = -noise.float32(*rates).exp(), noise.float32(2, *channels, size)
        B, C = (noise(2, length, *groups, size) for _ in range(2))
        yield Sample(f"{name}_scan", label, (x, dt, A, B, C), layout | {"initial_state": state})
        yield Sample(f"{name}_step", "1 token", (x[:, 0], dt[:, 0], A, B[:, 0], C[:, 0], state))
    keys, values = (2, length, 2, size), (2, length, HEADS, 32)
    decay, beta = -noise.float32(*values[:3]).abs() / 8, noise.float32(*values[:3]).sigmoid()
    rule = noise(*keys), noise(*keys) + 1, noise(*values), decay, beta
    state = noise.float32(2, HEADS, size, 32)
    yield Sample("delta_scan", label, rule, layout | {"initial_state": state})
    yield Sample("delta_step", "1 token", (*(part[:, 0] for part in rule), state))
