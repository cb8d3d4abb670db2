"""The matmul with a weight, and the weight's order in memory. Only a CPU needs this care."""

import torch
from jaxtyping import Float
from torch import Tensor

_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
# Without AVX-512, PyTorch has a quick 16-bit kernel for a single row only.
_NATIVE = {torch.float32, torch.bfloat16} if _HAS_AVX512 else {torch.float32}
_WIDENED_AT_ONCE = 2**20


def arranged(
    weight: Float[Tensor, "*each inputs outputs"],
) -> Float[Tensor, "*each inputs outputs"]:
    """The same matrix, in the order that its device reads fastest when decoding.

    A CPU streams float32 fastest along the longer axis, and 16-bit types along the inputs.
    """
    inputs, outputs = weight.shape[-2:]
    if weight.is_cpu and (inputs > outputs or weight.dtype != torch.float32):
        return weight.mT.contiguous().mT
    return weight.contiguous()


def matmul(
    x: Float[Tensor, "*rows inputs"], weight: Float[Tensor, "inputs outputs"]
) -> Float[Tensor, "*rows outputs"]:
    """`x @ weight`. Where a CPU is slow in a 16-bit type, it multiplies blocks in float32."""
    if x.dtype in _NATIVE or not x.is_cpu or x.numel() <= 2 * len(weight):
        return x @ weight
    wide, blocks = x.float(), weight.split(max(_WIDENED_AT_ONCE // len(weight), 256), 1)
    return torch.cat([(wide @ block.float()).to(x.dtype) for block in blocks], -1)
