"""The plain choice of experts within their best groups."""

import math
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from torch_bridge.ops.experts import top_k

Scores = Float[Tensor, "tokens experts"]


class Groups(NamedTuple):
    """A token chooses within `kept` of `total` groups, each worth its best `ranked` scores."""

    total: int
    kept: int
    ranked: int


def top_k_in_groups(scores: Scores, k: int, groups: Groups | None) -> Int[Tensor, "tokens k"]:
    if groups is None:
        return top_k(scores, k)
    grouped = scores.unflatten(-1, (groups.total, -1))
    worth = grouped.topk(groups.ranked).values.sum(-1)
    excluded = torch.ones_like(worth).scatter(-1, top_k(worth, groups.kept), 0.0).bool()
    return top_k(grouped.masked_fill(excluded.unsqueeze(-1), -math.inf).flatten(-2), k)


def sigmoid_scores(logits: Scores, bias: Float[Tensor, " experts"] | None) -> Scores:
    return logits.sigmoid() if bias is None else logits.sigmoid() + bias


def sigmoid_top_k(
    logits: Scores, bias: Float[Tensor, " experts"] | None, k: int, groups: Groups | None
) -> Int[Tensor, "tokens k"]:
    return top_k_in_groups(sigmoid_scores(logits, bias), k, groups)
