"""Mamba2's gated norm, where a group of it has channels on several ranks."""

import math

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from torch_bridge.ranks import Ranks


def gated_rms_norm_over_ranks(
    ranks: Ranks,
    x: Float[Tensor, "*batch width"],
    gate: Float[Tensor, "*batch width"],
    scale: Float[Tensor, " width"],
    eps: float,
    *,
    group_size: int,
    norm_before_gate: bool,
) -> Float[Tensor, "*batch width"]:
    """This rank's channels of `Operators.gated_rms_norm` over the channels of all ranks."""
    opened = F.silu(gate.float())
    y = x.float() if norm_before_gate else x * opened
    # A run of channels lies within one rank and one group.
    run = math.gcd(x.shape[-1], group_size)
    y = y.unflatten(-1, (-1, run))
    squares = ranks.all_gather((y * y).sum(-1)).unflatten(-1, (-1, group_size // run))
    factors = (squares.sum(-1, keepdim=True) / group_size + eps).rsqrt().expand_as(squares)
    own = factors.flatten(-2).chunk(ranks.count, -1)[ranks.index]
    y = (y * own.unsqueeze(-1)).flatten(-2) * scale
    return (y * opened if norm_before_gate else y).to(gate.dtype)
