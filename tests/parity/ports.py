"""A port of the shared model with names of its own, and blocks that behave in awkward ways."""

import dataclasses
from typing import NamedTuple

import torch
from torch import nn

from tests.parity.models import twin

TAPS = {"embedding": "embed", "layers.*": "blocks.*", "final_norm": "norm"}


class Block(nn.Module):
    """`run` calls it as its port would, and gives the hidden states as (batch, seq, hidden)."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, **layout):
        return self.layer(x, **layout)

    def run(self, x, layout):
        return self(x, **layout)


class Port(nn.Module):
    def __init__(self, block=Block, stored=None, **options):
        super().__init__()
        model = twin(stored, **options)
        weight = {name: model.float_weight(name).to(model.dtype) for name in model.weights()}
        self.embed = nn.Embedding.from_pretrained(weight["embedding"])
        self.blocks = nn.ModuleList(map(block, model.layers))
        self.norm = nn.RMSNorm(model.config.hidden_size, model.config.output_norm.eps)
        self.norm.weight = nn.Parameter(weight["final_norm_scale"])
        self.head = nn.Parameter(weight["head"])

    def forward(self, tokens, mask=None, segment_ids=None):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block.run(x, {"mask": mask, "segment_ids": segment_ids})
        return self.norm(x) @ self.head.T


class Pair(NamedTuple):
    weights: torch.Tensor
    hidden: torch.Tensor


@dataclasses.dataclass(frozen=True)
class Frozen:
    hidden: torch.Tensor


class InTuple(Block):
    def forward(self, x, **layout):
        return Pair(torch.ones(3), self.layer(x, **layout))

    def run(self, x, layout):
        return self(x, **layout).hidden


class ByKeyword(Block):
    def forward(self, *, layout, states):
        return {"loss": None, "out": self.layer(states, **layout)}

    def run(self, x, layout):
        return self(layout=layout, states=x)["out"]


class InDataclass(InTuple):
    def forward(self, x, **layout):
        return Frozen(self.layer(x, **layout))


class InPlace(Block):
    """Its caller ignores its result, and the next block overwrites it."""

    def forward(self, x, **layout):
        return x.copy_(self.layer(x, **layout))

    def run(self, x, layout):
        self(x, **layout)
        return x


class SeqFirst(Block):
    def forward(self, x, **layout):
        return self.layer(x, **layout).transpose(0, 1).contiguous()

    def run(self, x, layout):
        return self(x, **layout).transpose(0, 1)


class ChannelsFirst(Block):
    def forward(self, x, **layout):
        return self.layer(x, **layout).mT

    def run(self, x, layout):
        return self(x, **layout).mT


class Unpadded(Block):
    """It returns only the real tokens, as one list."""

    def forward(self, x, **layout):
        y = self.layer(x, **layout)
        return y.flatten(0, 1) if layout["mask"] is None else y[layout["mask"]]

    def run(self, x, layout):
        y = self(x, **layout)
        return y.view_as(x) if layout["mask"] is None else x.index_put((layout["mask"],), y)


AWKWARD = [Block, InTuple, ByKeyword, InDataclass, InPlace, SeqFirst, ChannelsFirst, Unpadded]
