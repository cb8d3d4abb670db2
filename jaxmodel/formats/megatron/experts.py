"""Which experts a rank holds, and the three forms in which it stores them."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import numpy as np

from jaxmodel.config import MoEConfig
from jaxmodel.formats.megatron.keys import EXPERT, expert_key
from jaxmodel.support.errors import require

Form = Literal["sequential", "grouped", "te_grouped"]
Placement = Literal["cut", "tp_extend_ep"]

GROUPED = re.compile(r"(.+\.experts\.)weight([12])")
_TE_GROUPED = re.compile(r"(.+\.experts\.)linear_fc([12])\.weight([0-9]{1,9})")


@dataclasses.dataclass(frozen=True)
class ExpertLayout:
    """`experts` over `ep` expert ranks, each made of `etp` tensor ranks."""

    experts: int
    ep: int
    etp: int
    placement: Placement

    @property
    def shards_per_expert(self) -> int:
        """Into how many tensor-parallel shards each expert is split."""
        return self.etp if self.placement == "cut" else 1

    @property
    def per_rank(self) -> int:
        return self.experts * self.shards_per_expert // (self.ep * self.etp)

    def held_by(self, tp_rank: int, ep_rank: int) -> tuple[range, int]:
        """A rank's experts, and the index of its shard of each."""
        inner = tp_rank % self.etp
        group, shard_index = (
            (ep_rank, inner) if self.placement == "cut" else (ep_rank * self.etp + inner, 0)
        )
        return range(group * self.per_rank, (group + 1) * self.per_rank), shard_index


def is_expert(key: str) -> bool:
    return any(form.fullmatch(key) for form in (EXPERT, GROUPED, _TE_GROUPED))


def unpacked(
    key: str, array: np.ndarray, moe: MoEConfig, layout: ExpertLayout, hidden: int, source: object
) -> Iterator[tuple[str, int, str, np.ndarray]]:
    """Views of one stored tensor: (prefix, local expert, matrix, its (out, in) weight)."""
    if match := EXPERT.fullmatch(key):
        yield match[1], int(match[2]), match[3], array
    elif match := _TE_GROUPED.fullmatch(key):
        yield match[1], int(match[3]), match[2], array
    elif match := GROUPED.fullmatch(key):
        count, width = layout.per_rank, moe.expert.width // layout.shards_per_expert
        first = match[2] == "1"
        wide = count * width * (1 + moe.expert.gated)
        shape = (hidden, wide) if first else (count * width, hidden)
        require(
            array.shape == shape,
            f"{source}: {key} has the shape {array.shape}, and the flags need {shape}; "
            "check that they belong to these weights",
        )
        # weight1 has shape (hidden, experts * width), but is laid out (experts, hidden, width).
        stack = array.reshape((count, hidden, -1) if first else (count, -1, hidden))
        for local in range(count):
            yield match[1], local, match[2], stack[local].T


def packed(
    prefix: str, matrix: int, weights: Sequence[np.ndarray], form: Form
) -> Mapping[str, np.ndarray]:
    """The stored tensors for one rank's (out, in) weights of one matrix."""
    if form == "sequential":
        return {expert_key(prefix, local, matrix): w for local, w in enumerate(weights)}
    if form == "te_grouped":
        return {f"{prefix}linear_fc{matrix}.weight{local}": w for local, w in enumerate(weights)}
    stack = np.stack([weight.T for weight in weights])
    shape = (stack.shape[1], -1) if matrix == 1 else (-1, stack.shape[2])
    return {f"{prefix}weight{matrix}": stack.reshape(shape)}
