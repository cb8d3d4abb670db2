"""Samples for `ops.families.int8`."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torch_bridge.selfcheck.samples.base import EXPERTS, WIDTH, Noise, Sample
from torch_bridge.selfcheck.samples.experts import routed_rows


def samples(noise: Noise) -> Iterator[Sample]:
    def quantized(*each: int, inputs: int, outputs: int) -> tuple[Tensor, Tensor]:
        values = (40 * noise.float32(*each, outputs, inputs)).clamp(-127, 127).to(torch.int8)
        return values.mT, noise(*each, outputs, std=1e-3).abs() + 1e-4

    for label, tokens, inputs, outputs in (
        ("300 tokens", 300, WIDTH, 200),
        ("1 token", 1, WIDTH, 200),
        ("1 token, 66000 outputs", 1, 32, 66_000),
    ):
        weight = quantized(inputs=inputs, outputs=outputs)
        yield Sample("int8_matmul", label, (noise(1, tokens, inputs), *weight))
    weights = quantized(EXPERTS, inputs=WIDTH, outputs=192)
    for label, rows, *groups in routed_rows(noise):
        yield Sample("int8_grouped_matmul", label, (rows, *weights, *groups))
