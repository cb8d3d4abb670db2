"""Plain operators of a mixture of experts: gating, sorting rows by expert, grouped matmul."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from torch_bridge.ops.matmul import cpu_grouped_matmul


def top_k(scores: Float[Tensor, "*batch experts"], k: int) -> Int[Tensor, "*batch k"]:
    """The indices of the k largest scores, best first. Ties go to the lower index, as in JAX."""
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :k]


def gating(
    logits: Float[Tensor, "tokens experts"], k: int
) -> tuple[Float[Tensor, "tokens k"], Int[Tensor, "tokens k"]]:
    """The k largest values of a softmax over all experts, not renormalised, and their experts."""
    chosen = top_k(logits, k)
    return logits.softmax(-1).gather(-1, chosen), chosen


def count_rows(chosen: Int[Tensor, "*shape"], experts: int) -> Int[Tensor, " experts"]:
    """How often each expert is chosen. `bincount` would wait for the host."""
    flat = chosen.flatten().long()
    ones = torch.ones_like(flat, dtype=torch.int32)  # An NPU scatters int64 on its slow cores.
    return ones.new_zeros(experts).scatter_add_(0, flat, ones).long()


def permute(
    x: Float[Tensor, "tokens width"], chosen: Int[Tensor, "tokens k"]
) -> tuple[Float[Tensor, "tokens*k width"], Int[Tensor, " tokens*k"]]:
    """A copy of each token for each choice, sorted by expert, and the row each choice went to."""
    order = chosen.flatten().float().argsort(stable=True)  # An NPU sorts integers slowly.
    rows = torch.arange(order.shape[0], dtype=torch.int32, device=x.device)
    return x.index_select(0, order // chosen.shape[1]), torch.scatter(rows, 0, order, rows)


def unpermute(
    rows: Float[Tensor, "tokens*k width"],
    row_indices: Int[Tensor, " tokens*k"],
    gates: Float[Tensor, "tokens k"],
) -> Float[Tensor, "tokens width"]:
    """Each token's rows, weighted by its gates and summed."""
    if rows.is_cpu and rows.dtype == gates.dtype == torch.float32:  # One pass in place of three.
        return F.embedding_bag(
            row_indices.view(gates.shape), rows, mode="sum", per_sample_weights=gates
        )
    by_token = rows.index_select(0, row_indices).view(*gates.shape, rows.shape[1])
    return (by_token * gates.unsqueeze(-1)).sum(1).to(rows.dtype)


def grouped_matmul(
    x: Float[Tensor, "rows inputs"],
    weights: Float[Tensor, "experts inputs outputs"],
    counts: Int[Tensor, " experts"],
    foreign: Bool[Tensor, "rows 1"] | None = None,
) -> Float[Tensor, "rows outputs"]:
    """Multiply each expert's rows by its matrix. `foreign` marks the rest, which give zeros."""
    if not x.shape[0]:
        return x @ weights[0]
    if not x.is_cpu:
        return zeroed(tiled_matmul(x, weights, counts), foreign)
    sizes = counts.tolist()
    if foreign is None:
        return cpu_grouped_matmul(x, weights, sizes)
    rows = sum(sizes)
    y = cpu_grouped_matmul(x[:rows], weights, sizes) if rows else x[:0] @ weights[0]
    return F.pad(y, (0, 0, 0, len(x) - rows))


def zeroed(
    rows: Float[Tensor, "rows width"], foreign: Bool[Tensor, "rows 1"] | None
) -> Float[Tensor, "rows width"]:
    """A kernel leaves foreign rows unwritten, and a gate of zero would not clear a NaN there."""
    return rows if foreign is None else rows.masked_fill(foreign, 0)


def tiled_matmul(
    x: Float[Tensor, "rows inputs"],
    weights: Shaped[Tensor, "experts inputs outputs"],
    counts: Int[Tensor, " experts"],
    scales: Float[Tensor, "experts outputs"] | None = None,
) -> Float[Tensor, "rows outputs"]:
    """`grouped_matmul` with fixed shapes, so that the host never reads the counts.

    Each expert's rows are padded to whole tiles of the mean count. That makes at most two tiles
    an expert, and so at most twice the work and a temporary of twice the weights.
    Weights that are int8 come with `scales`.
    """
    rows, experts = len(x), len(weights)
    size = -(-rows // experts)
    tiles = min(rows, rows // size + experts)
    counts = counts.int()
    padded = (counts + (size - 1)) // size * size
    ends, padded_ends = counts.cumsum(0, dtype=torch.int32), padded.cumsum(0, dtype=torch.int32)
    row = torch.arange(rows, device=x.device)
    shift = (padded_ends - padded) - (ends - counts)
    slot = row + shift.index_select(0, (row[:, None] >= ends[:-1]).sum(1))
    tile_starts = torch.arange(tiles, device=x.device) * size
    tile_experts = (tile_starts[:, None] >= padded_ends[:-1]).sum(1)
    spread = x.new_zeros(tiles * size, x.shape[1]).index_copy(0, slot, x)
    matrices = weights.index_select(0, tile_experts)
    if scales is not None:
        matrices = matrices * scales.index_select(0, tile_experts).unsqueeze(1)
    product = torch.bmm(spread.view(tiles, size, -1), matrices)
    return product.flatten(0, 1).index_select(0, slot)
