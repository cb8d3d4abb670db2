"""What all the fused operators ask, on Atlas A2 and A3.

A limit function takes an operator's arguments and returns the limit that they break, or None. It
reads only shapes and types. The choice must be made before the launch, because a kernel's error
surfaces at some later call.
"""

import torch
from torch import Tensor

Version = tuple[int, ...]

OLDEST: Version = (2, 7, 1)
"""The oldest torch_npu whose operators have the arguments used here."""

HALVES = (torch.float16, torch.bfloat16)
_FLOATS = (*HALVES, torch.float32)


def first_broken(*rules: tuple[bool, str]) -> str | None:
    return next((reason for holds, reason in rules if not holds), None)


def chip(soc: int) -> str | None:
    """`soc` is in the 220s for A2 and in the 250s for A3."""
    return None if soc // 10 in (22, 25) else f"the chip (SoC version {soc}) is not an A2 or A3"


def tensors(*inputs: Tensor) -> str | None:
    """What every operator asks of its tensors."""
    return first_broken(
        (all(x.numel() for x in inputs), "an input is empty"),
        (all(x.ndim <= 8 for x in inputs), "an input has more than 8 axes"),
        (inputs[0].dtype in _FLOATS, "the input is not float32, bfloat16 or float16"),
        (
            not (torch.is_grad_enabled() and any(x.requires_grad for x in inputs)),
            "gradients are needed",
        ),
    )
