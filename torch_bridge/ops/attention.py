"""Plain causal attention over a preallocated cache."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor


def attention(
    q: Float[Tensor, "batch queries heads width"],
    k: Float[Tensor, "batch slots kv_heads width"],
    v: Float[Tensor, "batch slots kv_heads width"],
    scale: float,
    length: int,
    visible: Bool[Tensor, "batch queries length"] | None,
) -> Float[Tensor, "batch queries heads width"]:
    """Attend to the first `length` slots, the last of which belong to the queries."""
    if not q.is_cpu and q.device.type == "npu":
        return matmul_attention(q, k, v, scale, length, visible)
    shape = batch, queries, heads, width = q.shape
    k, v = _heads_first(k, length), _heads_first(v, length)
    mask = None if visible is None else visible.unsqueeze(1)
    if queries == 1:
        # Heads that share keys become rows of one matmul, so the cache is read once.
        rows = q.reshape(batch, k.shape[1], -1, width)
        if mask is not None:
            mask = mask.expand(-1, -1, rows.shape[2], -1)
        return F.scaled_dot_product_attention(rows, k, v, mask, scale=scale).reshape(shape)
    if mask is None and queries < length:
        mask = _distance(queries, length, q.device) >= 0  # is_causal aligns to the first key
    grouped = heads != k.shape[1]
    return F.scaled_dot_product_attention(
        q.transpose(1, 2), k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=grouped
    ).transpose(1, 2)


def matmul_attention(
    q: Float[Tensor, "batch queries heads width"],
    k: Float[Tensor, "batch slots kv_heads width"],
    v: Float[Tensor, "batch slots kv_heads width"],
    scale: float,
    length: int,
    visible: Bool[Tensor, "batch queries length"] | None,
) -> Float[Tensor, "batch queries heads width"]:
    """`attention` written out, in float32.

    On an NPU, `scaled_dot_product_attention` launches the fused kernel, so it could neither
    replace that kernel nor check it.
    """
    batch, queries, heads, width = q.shape
    k, v = (part[:, :length].transpose(1, 2).float() for part in (k, v))
    rows = (q.float() * scale).transpose(1, 2).reshape(batch, k.shape[1], -1, width)
    scores = (rows @ k.mT).view(batch, heads, queries, length)
    masked = _distance(queries, length, q.device) < 0 if visible is None else ~visible.unsqueeze(1)
    weights = scores.masked_fill(masked, -torch.inf).softmax(-1).view(*rows.shape[:3], length)
    return (weights @ v).view(batch, heads, queries, width).transpose(1, 2).to(q.dtype)


def _heads_first(
    x: Float[Tensor, "batch slots heads width"], length: int
) -> Float[Tensor, "batch heads length width"]:
    """`x[:, :length].transpose(1, 2)` in one call, which shows in decoding."""
    (batch, _, heads, width), (row, slot, head, channel) = x.shape, x.stride()
    return x.as_strided((batch, heads, length, width), (row, head, slot, channel))


def _distance(queries: int, keys: int, device: torch.device) -> Int[Tensor, "queries keys"]:
    slots = torch.arange(keys, device=device, dtype=torch.int32)
    return slots[keys - queries :, None] - slots
