"""Matmuls with weights, and the weights' memory layout. Only a CPU needs these special cases.

A matmul with few rows is bound by memory. BLAS streams its left operand but first copies its
right one, and may give a thin product to one core. So there the weight goes on the left, with
its outputs split into one band for each thread.

Up to three rows are quicker still as a batch of tiny products, each with four outputs that lie a
quarter of the matrix apart. A thread then reads four long runs of memory, which the CPU's
prefetcher keeps up with, where BLAS would start a new short run for every output.

MKL's AVX-512 kernels, which it gives only to Intel's CPUs, shift these limits. They stream the
weight by themselves for up to three rows, or fifteen if it has few inputs, and keep tiny products
quick for up to fifteen.
"""

import functools
import math
from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from torch_bridge.ops.processor import HAS_AVX512, IS_XEON

Product = Callable[[Tensor], Tensor]
"""A product with one weight, for rows of one shape and type. Its views are already made."""

# Only MKL does a batch of tiny products in one call.
_HAS_BATCHED_BLAS = torch.backends.mkl.is_available()
_RUNS = 4
_MAX_STREAMED_ROWS, _MAX_ROWS_FOR_RUNS = (3, 15) if _HAS_BATCHED_BLAS and IS_XEON else (0, 3)
_MIN_INPUTS_FOR_RUNS = 512
_FLOAT32_BLOCK_SIZE = 2**20
_FEW_ROWS = 32
# A smaller matrix is read in the time that a second thread takes to start.
_MIN_SIZE_FOR_BANDS = 2**16
# From this size, outputs that do not divide into equal bands (as in a vocabulary of 50257) are
# worth a second matmul for the remainder.
_MIN_SIZE_FOR_REMAINDER = 2**21


def to_fastest_layout(
    weight: Float[Tensor, "*each inputs outputs"],
) -> Float[Tensor, "*each inputs outputs"]:
    """The same matrix in its device's fastest layout: column-major on a CPU, else row-major."""
    return weight.mT.contiguous().mT if weight.is_cpu else weight.contiguous()


def matmul(
    x: Float[Tensor, "*rows inputs"], weight: Float[Tensor, "inputs outputs"]
) -> Float[Tensor, "*rows outputs"]:
    """`x @ weight`, in the form that is fastest for this many rows and `to_fastest_layout`."""
    return _fastest_product(x, weight)(x)


def _fastest_product(x: Tensor, weight: Tensor) -> Product:
    inputs, outputs = weight.shape
    rows = x.numel() // inputs
    if x.is_cpu and x.dtype != torch.float32:
        # Without AVX-512, PyTorch has a quick 16-bit kernel for a single row only.
        if rows > 2 and not (HAS_AVX512 and x.dtype == torch.bfloat16):
            return functools.partial(_in_float32, weight=weight)
    elif x.is_cpu and _streamed_rows(inputs) < rows <= _FEW_ROWS and _is_large(weight):
        in_runs = rows <= _MAX_ROWS_FOR_RUNS and _suits_runs(weight)
        if remainder := _remainder(weight, _RUNS if in_runs else torch.get_num_threads()):
            most, rest = _fastest_product(x, weight[:, :-remainder]), weight[:, -remainder:]
            return lambda x: torch.cat([most(x), x @ rest], -1)
        return (_in_runs if in_runs else _in_bands)(weight, rows, (*x.shape[:-1], outputs))
    return lambda x: x @ weight


def _streamed_rows(inputs: int) -> int:
    """Up to this many rows, the plain product is the fastest."""
    is_short = _MAX_STREAMED_ROWS and inputs < _MIN_INPUTS_FOR_RUNS
    return _MAX_ROWS_FOR_RUNS if is_short else _MAX_STREAMED_ROWS


def _in_float32(x: Tensor, weight: Tensor) -> Tensor:
    x32, blocks = x.float(), weight.split(max(_FLOAT32_BLOCK_SIZE // len(weight), 256), 1)
    return torch.cat([matmul(x32, block.float()).to(x.dtype) for block in blocks], -1)


def _in_runs(weight: Tensor, rows: int, shape: tuple[int, ...]) -> Product:
    runs, inputs = _runs(weight), len(weight)
    repeated = (len(runs), rows, inputs), (0, inputs, 1)

    def multiply(x: Tensor) -> Tensor:
        product = torch.bmm(x.contiguous().as_strided(*repeated), runs)
        return product.permute(1, 2, 0).contiguous().view(*shape)

    return multiply


def _in_bands(weight: Tensor, rows: int, shape: tuple[int, ...]) -> Product:
    bands, inputs = _bands(weight), len(weight)
    columns = (len(bands), inputs, rows), (0, 1, inputs)

    def multiply(x: Tensor) -> Tensor:
        product = torch.bmm(bands, x.contiguous().as_strided(*columns))
        return (product.permute(2, 0, 1).contiguous() if rows > 1 else product).view(*shape)

    return multiply


class RepeatedMatmul:
    """`matmul` for a caller that passes the same weight again and again.

    In decoding, each weight that is read pushes Python and PyTorch out of the CPU's caches, and
    choosing the form and making its views then takes a tenth of the time. So this keeps both.
    """

    def __init__(self) -> None:
        self._last: tuple[Tensor, torch.Size, Product] | None = None

    def __call__(
        self, x: Float[Tensor, "*rows inputs"], weight: Float[Tensor, "inputs outputs"]
    ) -> Float[Tensor, "*rows outputs"]:
        last = self._last
        if last and last[0] is weight and last[1] == x.shape:
            return last[2](x)
        product = _fastest_product(x, weight)
        self._last = None if weight.requires_grad else (weight, x.shape, product)
        return product(x)

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), ()


def cpu_grouped_matmul(
    x: Float[Tensor, "rows inputs"],
    weights: Float[Tensor, "experts inputs outputs"],
    counts: list[int],
) -> Float[Tensor, "rows outputs"]:
    """Each expert's `counts` rows times that expert's matrix."""
    used = [index for index, count in enumerate(counts) if count]
    sizes = [counts[index] for index in used]
    if x.dtype != torch.float32 or x.requires_grad or weights.requires_grad:
        return _expert_by_expert(x, weights, used, sizes)
    (rows, inputs), outputs = x.shape, weights.shape[2]
    if max(sizes) > _streamed_rows(inputs) and rows <= _FEW_ROWS * len(used) and _is_large(weights):
        if _MAX_STREAMED_ROWS > 0 and _suits_runs(weights):  # Then bands are slowest for few rows.
            return _expert_by_expert(x, weights, used, sizes)
        if rows == len(used) and _suits_runs(weights):
            return _one_row_each(x.contiguous(), weights, used)
        bands = _bands(weights)
        columns = x.T.expand(bands.shape[1], inputs, -1)
        runs = zip(used, columns.split_with_sizes(sizes, 2), strict=True)
        products = [torch.bmm(bands[index], run).permute(2, 0, 1) for index, run in runs]
        return torch.cat(products).flatten(1)
    y = x.new_empty(rows, outputs)
    runs_and_outputs = zip(used, x.split_with_sizes(sizes), y.split_with_sizes(sizes), strict=True)
    for index, run, out in runs_and_outputs:
        torch.mm(run, weights[index], out=out)
    return y


def _expert_by_expert(x: Tensor, weights: Tensor, used: list[int], sizes: list[int]) -> Tensor:
    """Each expert in the form that `matmul` chooses for its rows."""
    runs = zip(used, x.split_with_sizes(sizes), strict=True)
    return torch.cat([matmul(run, weights[index]) for index, run in runs])


def _bands(weight: Tensor) -> Float[Tensor, "*each bands band inputs"]:
    *each, inputs, outputs = weight.shape
    return weight.mT.view(*each, math.gcd(outputs, torch.get_num_threads()), -1, inputs)


def _remainder(weight: Float[Tensor, "inputs outputs"], parts: int) -> int:
    """How many outputs get a matmul of their own, so that the rest divide into equal parts."""
    outputs = weight.shape[1]
    return outputs % parts if outputs > parts and weight.numel() >= _MIN_SIZE_FOR_REMAINDER else 0


def _is_large(weight: Float[Tensor, "*each inputs outputs"]) -> bool:
    return weight.shape[-2] * weight.shape[-1] >= _MIN_SIZE_FOR_BANDS


def _suits_runs(weight: Float[Tensor, "*each inputs outputs"]) -> bool:
    is_large = weight.shape[-2] >= _MIN_INPUTS_FOR_RUNS and _is_large(weight)
    return _HAS_BATCHED_BLAS and is_large and weight.stride(-2) == 1 and not weight.requires_grad


def _runs(weight: Tensor) -> Float[Tensor, "*each products inputs runs"]:
    """Product i has the outputs i, i + products, i + 2 * products and so on."""
    *each, inputs, outputs = weight.shape
    return weight.view(*each, inputs, math.gcd(outputs, _RUNS), -1).movedim(-1, -3)


def _one_row_each(
    x: Float[Tensor, "rows inputs"],
    weights: Float[Tensor, "experts inputs outputs"],
    used: list[int],
) -> Float[Tensor, "rows outputs"]:
    """Row i of a contiguous `x` times the matrix `used[i]`, as in decoding one token."""
    runs, (rows, inputs) = _runs(weights), x.shape
    repeated = x.as_strided((rows, runs.shape[1], 1, inputs), (inputs, 0, inputs, 1)).unbind()
    products = list(map(torch.bmm, repeated, [runs[index] for index in used]))
    return torch.stack(products).permute(0, 3, 1, 2).contiguous().view(rows, -1)
