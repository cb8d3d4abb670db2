"""Plain matmuls with int8 weights. A weight is its value times a scale for each output.

Activations stay floats, so a result does not depend on the batch or on how the ranks cut it.

PyTorch's int8 matmuls for a CPU round the activations to 8 or 16 bits. Its quantised embedding bag
does not: it sums rows of bytes, each times a float32. With a row for each input, that is the
product. So a CPU holds a matrix packed as that kernel reads it: uint8, each value plus 128, and
each row ending in the float32 factor and offset that undo this.
"""

import functools
import math

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int, Integer
from torch import Tensor

from torch_bridge.ops import experts, pages
from torch_bridge.ops.elementwise import cast
from torch_bridge.ops.processor import IS_XEON

_OFFSET, _ROW_END = 128, 8
# The kernel walks along all the rows of a bag at once, and a core prefetches only so many streams.
_BAG = 32 if IS_XEON else 16
_FEW_ROWS = 4  # For more, it is cheaper to convert the weights to floats.
_BLOCK_SIZE = 2**21  # Of a float32 temporary, so that it stays in the cache.


def packed(
    values: Integer[Tensor, "*each inputs outputs"],
) -> Integer[Tensor, "*each inputs outputs+8"]:
    """A matrix in the CPU's form."""
    table = pages.empty((*values.shape[:-1], values.shape[-1] + _ROW_END), torch.uint8)
    unpadded(table).copy_(signed(values).view(torch.uint8)).bitwise_xor_(_OFFSET)
    table[..., -_ROW_END:] = torch.tensor([1, -_OFFSET], dtype=torch.float32).view(torch.uint8)
    return table


def unpadded(weight: Tensor) -> Tensor:
    """A view of a matrix's values: a packed one without the ends of its rows."""
    return weight[..., :-_ROW_END] if weight.dtype == torch.uint8 else weight


def signed(values: Integer[Tensor, "*shape"]) -> Int[Tensor, "*shape"]:
    """Values of either form as int8."""
    return (values ^ _OFFSET).view(torch.int8) if values.dtype == torch.uint8 else values


def matmul(
    x: Float[Tensor, "*rows inputs"],
    weight: Integer[Tensor, "inputs width"],
    scales: Float[Tensor, " outputs"],
) -> Float[Tensor, "*rows outputs"]:
    """`x @ (weight * scales)`, where `weight` is int8 or packed."""
    if not x.is_cpu:  # Scaled first, since a sum of unscaled products can overflow float16.
        return x @ (signed(unpadded(weight)) * scales)
    x32, inputs = cast(x, torch.float32), x.shape[-1]
    if _suits_bags(x, weight, x.numel() // inputs, 1):
        y = _sum_bags(x32, weight)
    else:
        y = _converted_product(x32.reshape(-1, inputs), weight).view(*x.shape[:-1], len(scales))
    return cast(y.mul_(scales), x.dtype)


def grouped_matmul(
    x: Float[Tensor, "rows inputs"],
    weights: Integer[Tensor, "experts inputs width"],
    scales: Float[Tensor, "experts outputs"],
    counts: Int[Tensor, " experts"],
    foreign: Bool[Tensor, "rows 1"] | None = None,
) -> Float[Tensor, "rows outputs"]:
    """`experts.grouped_matmul` with weights that are int8 or packed."""
    if not x.is_cpu:
        y = experts.tiled_matmul(x, signed(unpadded(weights)), counts, scales)
        return experts.zeroed(y, foreign)
    sizes = counts.tolist()
    used, rows = [index for index, size in enumerate(sizes) if size], sum(sizes)
    if not rows:
        return x.new_zeros(len(x), scales.shape[1])
    if _suits_bags(x, weights, rows, len(used)):
        ids = torch.repeat_interleave(counts.int(), output_size=rows)
        y = _sum_bags(x[:rows].float(), weights.flatten(0, 1), ids[:, None] * x.shape[1])
        y = cast(y.mul_(scales.index_select(0, ids)), x.dtype)
    else:
        runs = x[:rows].split_with_sizes(sizes)
        y = torch.cat([matmul(runs[index], weights[index], scales[index]) for index in used])
    return y if foreign is None else F.pad(y, (0, 0, 0, len(x) - rows))


def _suits_bags(x: Tensor, weight: Tensor, rows: int, matrices: int) -> bool:
    return weight.dtype == torch.uint8 and 0 < rows <= _FEW_ROWS * matrices and not x.requires_grad


def _converted_product(x: Float[Tensor, "rows inputs"], weight: Tensor) -> Tensor:
    """A block of outputs at a time, with a band for each thread: BLAS may leave one idle."""
    inputs, threads = len(weight), torch.get_num_threads()
    products: list[Tensor] = []
    for block in unpadded(weight).split(max(_BLOCK_SIZE // inputs // 64, 4) * 64, 1):
        bands = math.gcd(block.shape[1], threads)
        floats = signed(block).float().unflatten(1, (bands, -1)).transpose(0, 1)
        products += torch.bmm(x.expand(bands, -1, -1), floats).unbind()
    return torch.cat(products, 1)


def _sum_bags(x: Tensor, table: Tensor, starts: Int[Tensor, "rows 1"] | None = None) -> Tensor:
    """Each row of `x` times the rows of the table from its start, which is 0 by default."""
    *each, inputs = x.shape
    rows, outputs = x.numel() // inputs, table.shape[1] - _ROW_END
    most = _BAG * max(_BLOCK_SIZE // (rows * outputs), 8)
    if inputs > most:
        firsts = range(0, inputs, most)
        parts = (_sum_bags(x[..., i : i + most], table[i:], starts) for i in firsts)
        return functools.reduce(Tensor.add_, parts)
    indices, offsets = _bags(rows, inputs)
    if starts is not None:
        indices = (indices.view(rows, inputs) + starts).view(-1)
    sums = torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default(
        table, indices, offsets, per_sample_weights=x.contiguous().view(-1)
    )
    return sums.view(*each, -1, outputs).sum(-2)


@functools.lru_cache(maxsize=256)
def _bags(rows: int, inputs: int) -> tuple[Tensor, Tensor]:
    """Each row's inputs in turn, and where among them each bag starts."""
    indices = torch.arange(inputs, dtype=torch.int32).repeat(rows)
    return indices, (indices % _BAG == 0).nonzero().flatten().int()
