"""Samples for `ops.families.mixers`."""

from collections.abc import Iterator

import torch

from torch_bridge.selfcheck.samples.base import HEADS, WIDTH, Noise, Sample


def samples(noise: Noise) -> Iterator[Sample]:
    length, label = 300, "padding and documents"
    slot, lengths = torch.arange(length), torch.tensor([[length], [230]])
    documents = {"segment_ids": slot.minimum(lengths - 1) // 130}
    x, gate, past = noise(2, length, WIDTH), noise(2, length, WIDTH), noise(2, 3, WIDTH)
    taps = noise(4, WIDTH), noise(WIDTH)
    layout = documents | {"lengths": lengths[:, 0], "state": past}
    yield Sample("causal_conv", label, (x, *taps), layout)
    yield Sample("causal_conv", "one document", (x, *taps))
    yield Sample("conv_step", "1 token", (x[:, :1], *taps, past, torch.float32))
    yield Sample("gated_rms_norm", "groups", (x, gate, noise(WIDTH), 1e-5, 64, False))
    yield Sample(
        "gated_rms_norm", "norm first, large epsilon", (x, gate, noise(WIDTH), 0.5, WIDTH, True)
    )

    layout = documents | {"mask": slot < lengths}
    for name, channels, rates, groups, size in (
        ("mamba2", (HEADS, 64), (HEADS,), (2,), 128),
        ("mamba1", (96,), (96, 16), (), 16),
    ):
        x, dt = noise(2, length, *channels), noise(2, length, channels[0])
        A_log, state = noise.float32(*rates), noise.float32(2, *channels, size)
        B, C = (noise(2, length, *groups, size) for _ in range(2))
        D, dt_bias = noise.float32(channels[0]), noise.float32(channels[0]) - 4
        options = {"D": D, "dt_bias": dt_bias, "dt_softplus": True}
        start = {"initial_state": state}
        yield Sample(f"{name}_scan", label, (x, dt, A_log, B, C), options | layout | start)
        if name == "mamba2":  # In a step, its conv's result stays float32.
            x, B, C = x.float(), B.float(), C.float()
        first = x[:, 0], dt[:, 0], A_log, B[:, 0], C[:, 0]
        yield Sample(f"{name}_step", "1 token", (*first, state), options)
