"""What the samples are made of."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

WIDTH, HEADS, KV_HEADS, HEAD_WIDTH, EXPERTS = 256, 6, 2, 64, 8


class Sample(NamedTuple):
    """One call, on the CPU. `args` are those of the operator's plain version."""

    operator: str
    label: str
    args: tuple[Any, ...]
    options: dict[str, Any] | None = None


class Noise:
    """Seeded normal values, in the type of the activations."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self.generator = dtype, torch.Generator().manual_seed(0)

    def float32(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator)

    def __call__(self, *shape: int, std: float = 1.0) -> Tensor:
        return (std * self.float32(*shape)).to(self.dtype)
