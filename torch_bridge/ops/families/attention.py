"""Attention, for prefill and for decoding."""

import functools

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from torch_bridge.ops import attention
from torch_bridge.ops.limits import HALVES, Version, first_broken
from torch_bridge.ops.operator import Operator
from torch_bridge.ops.paths import Dispatcher

_GIVEN_MASK, _CAUSAL_FROM_LAST_KEY = 1, 3  # Values of `sparse_mode`.
_CAUSAL_MASK_SIZE = 2048


class AttentionOperators(Dispatcher):
    def attention(
        self,
        q: Float[Tensor, "batch queries heads width"],
        k: Float[Tensor, "batch slots kv_heads width"],
        v: Float[Tensor, "batch slots kv_heads width"],
        *,
        scale: float,
        length: int | None = None,
        visible: Bool[Tensor, "batch queries length"] | None = None,
    ) -> Float[Tensor, "batch queries heads width"]:
        """Causal grouped-query attention, for prefill and for decoding.

        Args:
            k: With `v`, the whole preallocated cache, not a slice of it.
            length: How many slots are filled; all by default. The queries are the last of them.
            visible: True where a query sees a key. None means plainly causal.
        """
        length = k.shape[1] if length is None else length
        operator = DECODE_ATTENTION if q.shape[1] == 1 else PREFILL_ATTENTION
        return self._run(operator, q, k, v, scale, length, visible)


@functools.cache
def _causal_mask(device: torch.device) -> Tensor:
    """The mask that the causal modes expect, at this one size whatever the length."""
    size = (_CAUSAL_MASK_SIZE, _CAUSAL_MASK_SIZE)
    return torch.ones(size, dtype=torch.bool, device=device).triu(1)


def _attention_limits(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    return first_broken(
        (q.dtype == k.dtype == v.dtype, "queries, keys and values differ in type"),
        (k.shape == v.shape, "keys and values differ in shape"),
        (q.shape[2] <= 256, "more than 256 heads"),
    )


def _fused_prefill_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, length: int, visible: Tensor | None
) -> Tensor:
    # In these kernels a true entry hides a key, the opposite of PyTorch's convention.
    return torch.ops.npu.npu_fusion_attention(
        q,
        k[:, :length],
        v[:, :length],
        head_num=q.shape[2],
        input_layout="BSND",
        atten_mask=_causal_mask(q.device) if visible is None else ~visible.unsqueeze(1),
        scale=scale,
        sparse_mode=_CAUSAL_FROM_LAST_KEY if visible is None else _GIVEN_MASK,
    )[0]


def _prefill_attention_limits(
    version: Version,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    length: int,
    visible: Tensor | None,
) -> str | None:
    return _attention_limits(q, k, v) or first_broken(
        (q.shape[3] <= 768, "heads are wider than 768"),
        (length <= 1_000_000, "more than a million keys"),
    )


PREFILL_ATTENTION = Operator(
    "prefill_attention", attention.attention, _fused_prefill_attention, _prefill_attention_limits
)


def _fused_decode_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, length: int, visible: Tensor | None
) -> Tensor:
    masked = None
    if visible is not None:
        masked = ~F.pad(visible, (0, k.shape[1] - length)).unsqueeze(1)
    return torch.ops.npu.npu_fused_infer_attention_score(
        q.contiguous(),
        k,
        v,
        atten_mask=masked,
        actual_seq_lengths_kv=[length] * len(q),
        num_heads=q.shape[2],
        num_key_value_heads=k.shape[2],
        scale=scale,
        input_layout="BSND",
    )[0]


def _decode_attention_limits(
    version: Version,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    length: int,
    visible: Tensor | None,
) -> str | None:
    heads, width = q.shape[2:]
    return _attention_limits(q, k, v) or first_broken(
        (q.dtype in HALVES, "the kernel takes only bfloat16 and float16"),
        (k.is_contiguous() and v.is_contiguous(), "the cache is not contiguous"),
        (heads <= 64 * k.shape[2], "more than 64 heads share their keys"),
        (width <= 512 and width % 16 == 0, "the head width is not a multiple of 16 up to 512"),
        (k.shape[1] <= 262_144, "the cache has more than 262144 slots"),
        (len(q) <= 65_536, "the batch has more than 65536 rows"),
    )


DECODE_ATTENTION = Operator(
    "decode_attention", attention.attention, _fused_decode_attention, _decode_attention_limits
)
