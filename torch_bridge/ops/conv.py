"""The mixers' causal depthwise convolution, as shifted multiply-adds.

An NPU's `conv1d` rounds float32 inputs to HF32 by default, and knows nothing of documents.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor


def causal_conv(
    x: Float[Tensor, "batch seq channels"],
    weight: Float[Tensor, "taps channels"],
    bias: Float[Tensor, " channels"] | None = None,
    *,
    state: Float[Tensor, "batch taps-1 channels"] | None = None,
    mask: Bool[Tensor, "batch seq"] | None = None,
    segment_ids: Int[Tensor, "batch seq"] | None = None,
) -> tuple[Float[Tensor, "batch seq channels"], Float[Tensor, "batch taps-1 channels"]]:
    """`silu(conv(x) + bias)`, and the new state. The last tap meets the current token.

    Args:
        state: The inputs before `x`, oldest first. They belong to its first document.
        mask: True on real tokens. Padding may lie anywhere, and is skipped.
        segment_ids: As for `mamba2_scan`.
    """
    batch, _, channels = x.shape
    past = len(weight) - 1
    if state is None:
        state = x.new_zeros(batch, past, channels)
    inputs = torch.cat([state.to(x.dtype), x], 1)
    ids = segment_ids
    if ids is not None:
        ids = torch.cat([ids[:, :1].expand(-1, past), ids], 1)
    if mask is None:
        return _convolve(inputs, weight, bias, ids)
    # With the padding moved in front of the state, the real tokens are neighbours.
    order = F.pad(mask.float(), (past, 0), value=1.0).argsort(dim=1, stable=True)
    moved = order.unsqueeze(-1).expand_as(inputs)
    ids = None if ids is None else ids.gather(1, order)
    y, state = _convolve(inputs.gather(1, moved), weight, bias, ids)
    return torch.zeros_like(inputs).scatter(1, moved[:, past:], y)[:, past:], state


def _convolve(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor | None
) -> tuple[Tensor, Tensor]:
    past = len(weight) - 1
    length = inputs.shape[1] - past
    wide, weight = inputs.float(), weight.float()
    if length == 1 and ids is None:
        y = (wide * weight).sum(1, keepdim=True)
    else:
        y = wide[:, past:] * weight[past]
        for tap in range(past):
            shifted = wide[:, tap : tap + length]
            if ids is not None:
                shifted = shifted * (ids[:, tap : tap + length] == ids[:, past:]).unsqueeze(-1)
            y.addcmul_(shifted, weight[tap])
    if bias is not None:
        y.add_(bias)
    state = inputs[:, length:].clone()  # A view would keep the whole input alive.
    if ids is not None:
        state = state * (ids[:, length:] == ids[:, -1:]).unsqueeze(-1)
    return F.silu(y, inplace=True).to(dtype=inputs.dtype), state
