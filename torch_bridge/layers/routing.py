"""From router logits to experts and gates, as in inference: no jitter, no Sinkhorn, no loss."""

import functools
import math

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from jaxmodel.config import RouterConfig
from torch_bridge.ops import Operators, top_k
from torch_bridge.ops.routing import Groups, Scores, top_k_in_groups

_PADDING = -1.0  # The priority of a padding token, below every gate.


def route(
    ops: Operators, logits: Scores, config: RouterConfig, bias: Tensor | None = None
) -> tuple[Float[Tensor, "tokens k"], Int[Tensor, "tokens k"]]:
    """Each token's gates and experts, best first."""
    unbiased = bias is None and not config.groups
    if config.score == "sparsemixer":
        gates, chosen = _sparsemixer(logits, config)
    elif unbiased and config.score != "sigmoid":
        gates, chosen = ops.gating(logits, config.top_k)
        if config.score == "softmax" or config.normalize:
            gates = gates / gates.sum(-1, keepdim=True)
    else:
        if unbiased:  # Logits order the experts as their sigmoids do, and never saturate into ties.
            chosen = top_k(logits, config.top_k)
        elif config.score == "sigmoid":
            chosen = ops.sigmoid_top_k(logits, bias, config.top_k, _groups(config))
        else:
            scores = selection_scores(logits, config, bias)
            chosen = top_k_in_groups(scores, config.top_k, _groups(config))
        if config.score == "softmax" or config.normalize:
            # From logarithms, since the scores of all the chosen experts may underflow.
            logs = logits.gather(-1, chosen)
            gates = (-F.softplus(-logs) if config.score == "sigmoid" else logs).softmax(-1)
        else:
            gates = _scores(logits, config).gather(-1, chosen)
    return (gates if config.scale == 1 else gates * config.scale), chosen


def _sparsemixer(logits: Scores, config: RouterConfig) -> tuple[Tensor, Tensor]:
    """Each of the best logits is gated against those near it that were not chosen before it."""
    chosen = top_k(logits, config.top_k)
    best, others = logits.gather(-1, chosen).unsqueeze(-1), logits.unsqueeze(-2)
    picks = (chosen.unsqueeze(-1) == torch.arange(logits.shape[-1], device=logits.device)).float()
    far = best - others > 2 * config.sparsemixer_eps * torch.maximum(others.abs(), best)
    gaps = (others - best).masked_fill(far | (picks.cumsum(-2) > picks), -math.inf)
    return gaps.exp().sum(-1).reciprocal(), chosen


def selection_scores(logits: Scores, config: RouterConfig, bias: Tensor | None = None) -> Scores:
    """The values by which experts and their groups are chosen."""
    values = _scores(logits, config)
    return values if bias is None else values + bias


def _groups(config: RouterConfig) -> Groups | None:
    if not (config.groups and config.top_groups) or config.groups == config.top_groups:
        return None
    return Groups(config.groups, config.top_groups, config.ranked_per_group)


def _scores(logits: Scores, config: RouterConfig) -> Scores:
    if config.score in ("softmax", "sparsemixer"):
        return logits
    return logits.sigmoid() if config.score == "sigmoid" else logits.softmax(-1)


def within_capacity(
    gates: Float[Tensor, "batch seq k"],
    chosen: Int[Tensor, "batch seq k"],
    mask: Bool[Tensor, "batch seq"] | None,
    experts: int,
    config: RouterConfig,
) -> Bool[Tensor, "batch seq k"]:
    """Which choices fit their expert's capacity. Padding neither uses capacity nor adds any."""
    assert config.capacity_factor
    batch, seq, k = chosen.shape
    rows = min(config.micro_batch, batch)
    missing_rows = -batch % rows

    def grouped(x: Tensor, fill: float) -> Tensor:
        """(groups, tokens, k), with a group's tokens in Megatron's order: position, then row."""
        x = F.pad(x, (0, 0, 0, 0, 0, missing_rows), value=fill)
        return x.reshape(-1, rows, seq, k).transpose(1, 2).flatten(1, 2)

    priorities = gates.detach() if config.drop_policy == "probs" else torch.zeros_like(gates)
    if mask is not None:
        priorities = priorities.masked_fill(~mask.unsqueeze(-1), _PADDING)
    priorities, choices = grouped(priorities, _PADDING), grouped(chosen, 0)
    empty = priorities.new_full((*priorities.shape[:2], experts), _PADDING)
    table = empty.scatter(2, choices, priorities)
    ranks = table.argsort(dim=1, descending=True, stable=True).float().argsort(dim=1)

    sizes = (rows * seq, k, experts, config.capacity_factor)
    if mask is None:
        capacities = _capacities(*sizes)
        capacity = priorities.new_full((len(priorities), 1, 1), capacities[-1])
        capacity[-1:].fill_(capacities[(rows - missing_rows) * seq])
    else:
        by_count = _capacities_on(gates.device, *sizes)
        capacity = by_count.index_select(0, (priorities[..., 0] != _PADDING).sum(1)).view(-1, 1, 1)
    kept = ranks.gather(2, choices) < capacity
    return kept.view(-1, seq, rows, k).transpose(1, 2).flatten(0, 1)[:batch]


def _capacities(max_tokens: int, k: int, experts: int, factor: float) -> np.ndarray:
    """The capacity for each number of tokens, from the host, since float32 could be one off."""
    tokens = np.arange(max_tokens + 1)
    return np.ceil(tokens * k / experts * factor).clip(max=tokens)


@functools.lru_cache(maxsize=64)
def _capacities_on(
    device: torch.device, max_tokens: int, k: int, experts: int, factor: float
) -> Tensor:
    """Cached, because a copy to an NPU makes the host wait."""
    return torch.from_numpy(_capacities(max_tokens, k, experts, factor).astype(np.float32)).to(
        device
    )
