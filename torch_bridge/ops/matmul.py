"""The matmul with a weight, and the weight's order in memory. Only a CPU needs this care.

A few rows wait for memory, not arithmetic. BLAS streams its left operand but first copies its
right one, and may give a thin product to one core. So there the weight goes on the left, cut
into a band for each thread.
"""

import math

import torch
from jaxtyping import Float
from torch import Tensor

# Without AVX-512, PyTorch has a quick 16-bit kernel for a single row only.
_HAS_BFLOAT16 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_WIDENED_AT_ONCE = 2**20
_FEW_ROWS = 32
_LEAST_BANDED = 2**16  # A smaller matrix is read in the time that a second thread takes to start.
_LEAST_TRIMMED = 2**21  # From here, as for a vocabulary of 50257, equal bands repay a second call.


def arranged(
    weight: Float[Tensor, "*each inputs outputs"],
) -> Float[Tensor, "*each inputs outputs"]:
    """The same matrix, in the order that its device reads fastest: a CPU, along the inputs."""
    return weight.mT.contiguous().mT if weight.is_cpu else weight.contiguous()


def matmul(
    x: Float[Tensor, "*rows inputs"], weight: Float[Tensor, "inputs outputs"]
) -> Float[Tensor, "*rows outputs"]:
    """`x @ weight`, in the form that is fastest for this many rows of an `arranged` weight."""
    if not x.is_cpu:
        return x @ weight
    inputs, outputs = weight.shape
    rows = x.numel() // inputs
    if x.dtype != torch.float32:
        if rows <= 2 or (_HAS_BFLOAT16 and x.dtype == torch.bfloat16):
            return x @ weight
        wide, blocks = x.float(), weight.split(max(_WIDENED_AT_ONCE // inputs, 256), 1)
        return torch.cat([matmul(wide, block.float()).to(x.dtype) for block in blocks], -1)
    if rows > _FEW_ROWS or inputs * outputs < _LEAST_BANDED:
        return x @ weight
    odd = outputs % torch.get_num_threads()
    if 0 < odd < outputs and inputs * outputs >= _LEAST_TRIMMED:
        return torch.cat([matmul(x, weight[:, :-odd]), x @ weight[:, -odd:]], -1)
    product = torch.bmm(*_banded(x.reshape(rows, inputs), weight))
    if rows > 1:
        product = product.permute(2, 0, 1).contiguous()
    return product.view(*x.shape[:-1], outputs)


def matmul_runs(
    x: Float[Tensor, "rows inputs"],
    weights: Float[Tensor, "experts inputs outputs"],
    counts: list[int],
) -> Float[Tensor, "rows outputs"]:
    """Each run of rows times its own matrix, on a CPU."""
    used, sizes = zip(*(pair for pair in enumerate(counts) if pair[1]), strict=True)
    if x.dtype != torch.float32 or x.requires_grad or weights.requires_grad:
        runs = zip(used, x.split_with_sizes(sizes), strict=True)
        return torch.cat([matmul(run, weights[index]) for index, run in runs])
    _, inputs, outputs = weights.shape
    if len(x) <= _FEW_ROWS * len(used) and inputs * outputs >= _LEAST_BANDED:
        bands, columns = _banded(x, weights)
        runs = zip(used, columns.split_with_sizes(sizes, 2), strict=True)
        products = [torch.bmm(bands[index], run).permute(2, 0, 1) for index, run in runs]
        return torch.cat(products).flatten(1)
    y = x.new_empty(len(x), outputs)
    for index, run, out in zip(used, x.split(sizes), y.split(sizes), strict=True):
        torch.mm(run, weights[index], out=out)
    return y


def _banded(
    x: Float[Tensor, "rows inputs"], weight: Float[Tensor, "*each inputs outputs"]
) -> tuple[Float[Tensor, "*each bands band inputs"], Float[Tensor, "bands inputs rows"]]:
    """Views whose `bmm` is the transposed product."""
    *each, inputs, outputs = weight.shape
    bands = math.gcd(outputs, torch.get_num_threads())
    return weight.mT.view(*each, bands, -1, inputs), x.T.expand(bands, inputs, -1)
