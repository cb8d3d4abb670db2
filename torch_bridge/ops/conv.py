"""The mixers' causal depthwise convolution.

An NPU's `conv1d` rounds float32 inputs to HF32 by default, and knows nothing of documents. So it
serves only 16-bit rows of one document, and all others take shifted multiply-adds.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from torch_bridge.ops.elementwise import cast, constant


def causal_conv(
    x: Float[Tensor, "batch seq channels"],
    weight: Float[Tensor, "taps channels"],
    bias: Float[Tensor, " channels"] | None = None,
    *,
    state: Float[Tensor, "batch taps-1 channels"] | None = None,
    lengths: Int[Tensor, " batch"] | None = None,
    segment_ids: Int[Tensor, "batch seq"] | None = None,
) -> tuple[Float[Tensor, "batch seq channels"], Float[Tensor, "batch taps-1 channels"]]:
    """`silu(conv(x) + bias)`, and the new state. The last tap meets the current token.

    Args:
        state: The inputs before `x`, oldest first. They belong to its first document.
        lengths: Each row's number of real tokens, which come first.
        segment_ids: As for `mamba2_scan`.
    """
    batch, _, channels = x.shape
    past = weight.shape[0] - 1
    if state is None:
        state = x.new_zeros(batch, past, channels)
    inputs, ids = torch.cat([cast(state, x.dtype), x], 1), segment_ids
    if ids is not None:
        ids = torch.cat([ids[:, :1].expand(-1, past), ids], 1)
    if x.is_cpu or ids is not None or x.dtype == torch.float32:
        y = _convolve(inputs.float(), weight.float(), bias, ids)
    else:
        y = F.conv1d(inputs.mT, weight.T.unsqueeze(1), bias, groups=channels).mT.contiguous()
    return cast(F.silu(y, inplace=True), x.dtype), _last_inputs(inputs, past, lengths, ids)


def conv_step(
    x: Float[Tensor, "batch 1 channels"],
    weight: Float[Tensor, "taps channels"],
    bias: Float[Tensor, " channels"] | None,
    state: Float[Tensor, "batch taps-1 channels"],
    dtype: torch.dtype,
) -> Float[Tensor, "batch 1 channels"]:
    """`causal_conv` for one token, with a result of this type. It updates `state` in place."""
    window = torch.cat([state, x], 1)
    state.copy_(window[:, 1:])
    y = torch.addcmul(constant(0.0, x.device), window, weight).sum(1, keepdim=True)
    return cast(F.silu(y if bias is None else y.add_(bias), inplace=True), dtype)


def _convolve(inputs: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor | None) -> Tensor:
    past = weight.shape[0] - 1
    length = inputs.shape[1] - past
    own = inputs[:, past:], weight[past]
    y = torch.mul(*own) if bias is None else torch.addcmul(bias.float(), *own)
    for tap in range(past):
        shifted = inputs[:, tap : tap + length]
        if ids is not None:
            shifted = shifted * (ids[:, tap : tap + length] == ids[:, past:]).unsqueeze(-1)
        y.addcmul_(shifted, weight[tap])
    return y


def _last_inputs(inputs: Tensor, count: int, lengths: Tensor | None, ids: Tensor | None) -> Tensor:
    """Each row's last real inputs, with zeros for those of an earlier document."""
    same = None if ids is None else (ids == ids[:, -1:]).unsqueeze(-1).to(inputs.dtype)

    def last(x: Tensor) -> Tensor:
        if lengths is None:
            return x[:, x.shape[1] - count :].clone()  # A view would keep all of it alive.
        indices = lengths[:, None] + torch.arange(count, device=x.device)
        return x.gather(1, indices.unsqueeze(-1).expand(-1, -1, x.shape[2]))

    return last(inputs) if same is None else last(inputs) * last(same)
