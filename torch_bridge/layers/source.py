"""How stored weights reach a device: this rank's part of each, as floats or in int8."""

import dataclasses
from typing import Self, TypeVar

import torch
from torch import Tensor

from jaxmodel.config import MeshConfig, ModelConfig
from jaxmodel.config.branches import BranchConfig
from jaxmodel.config.branches.shard import Shard
from jaxmodel.config.specs import WeightSpec
from jaxmodel.config.weights import weight_specs
from jaxmodel.formats.stored import StoredModel
from jaxmodel.support.errors import InputError
from torch_bridge.layers import quantization
from torch_bridge.ops import Operators, pages
from torch_bridge.ranks import Ranks
from torch_bridge.tensors import view_as_tensor

SomeBranch = TypeVar("SomeBranch", bound=BranchConfig)


@dataclasses.dataclass(frozen=True)
class WeightSource:
    """Reads a module's weights, and says where and how the module runs.

    Attributes:
        int8: Whether the weights that take it are quantised.
        prefix: What the stored names of the module's weights begin with.
        shard: This rank's part of their axes.
    """

    stored: StoredModel
    device: torch.device
    dtype: torch.dtype
    ops: Operators
    ranks: Ranks
    int8: bool = False
    prefix: str = ""
    shard: Shard = dataclasses.field(default_factory=Shard)

    @property
    def config(self) -> ModelConfig:
        return self.stored.config

    def child(self, name: str) -> Self:
        """The source of the submodule with this name."""
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.", shard=Shard())

    def for_branch(self, config: SomeBranch) -> tuple[Self, SomeBranch]:
        """The source and the config of this rank's part of a branch."""
        index, count = self.ranks.index, self.ranks.count
        shard = Shard(index, count, config.axis_rules(MeshConfig(tp=count)))
        return dataclasses.replace(self.child(config.kind), shard=shard), config.local(shard)

    def for_vocabulary(self) -> Self:
        """The source of this rank's rows of the embedding and the head."""
        shard = Shard(self.ranks.index, self.ranks.count)
        shard.cut("vocab", self.config.vocab_size)
        return dataclasses.replace(self, shard=shard)

    def quantizes(self, spec: WeightSpec) -> bool:
        return self.int8 and quantization.takes_int8(spec)

    def defers(self, spec: WeightSpec) -> bool:
        """Whether a weight waits for its `JoinedWeights`, so that it is copied only once."""
        return spec.role == "matrix" and self.device.type == "cpu" and not self.quantizes(spec)

    def read(self, name: str, spec: WeightSpec) -> dict[str, Tensor]:
        """This rank's part of a weight, on the device, and its scales if it is quantised.

        What it `defers` is still as it was stored, perhaps in the file.
        """
        stored = view_as_tensor(self.stored.read_part(self.prefix + name, self.shard.slices(spec)))
        if (shape := tuple(stored.shape)) != spec.shape:
            raise InputError(f"{self.prefix}{name} must have the shape {spec.shape}, not {shape}")
        if self.defers(spec):
            return {name: stored}
        weight = _empty_on_host(spec, self.dtype_of(spec))
        if not self.quantizes(spec):
            return {name: weight.copy_(stored).to(self.device)}

        def over_ranks(largest: Tensor) -> Tensor:
            is_cut = self.shard.cuts(*quantization.scaled_together(spec))
            return self.ranks.maximum(largest.to(self.device)).cpu() if is_cut else largest

        scales = quantization.quantize(stored, spec, self.dtype, over_ranks, weight)
        return {
            name: weight.to(self.device),
            quantization.scales_name(name): scales.to(self.device),
        }

    def total_bytes(self) -> int:
        """The approximate size of this rank's weights."""
        shards = {"": self.for_vocabulary().shard}
        for name, layer in self.config.named_layers().items():
            shards |= {f"{name}.{b.kind}": self.for_branch(b)[0].shard for b in layer.branches}
        return sum(
            shards.get(name.rpartition(".")[0], Shard()).local_spec(spec).size
            * self.dtype_of(spec).itemsize
            for name, spec in weight_specs(self.config).items()
        )

    def whole_parts(self) -> list[str]:
        """The branches, and the vocabulary, that every rank holds whole."""
        branches = (
            b for b in self.config.distinct_branches if not self.for_branch(b)[0].shard.held
        )
        parts = list(dict.fromkeys(f"{branch.kind} ({branch.summary()})" for branch in branches))
        if not self.for_vocabulary().shard.held:
            parts.append(f"the vocabulary of {self.config.vocab_size}")
        return parts

    def dtype_of(self, spec: WeightSpec) -> torch.dtype:
        return torch.int8 if self.quantizes(spec) else torch.float32 if spec.float32 else self.dtype


def _empty_on_host(spec: WeightSpec, dtype: torch.dtype) -> Tensor:
    """A matrix is column-major, as most formats store it."""
    if spec.role != "matrix":
        return pages.empty(spec.shape, dtype)
    order = sorted(range(len(spec.axes)), key=lambda dim: spec.axes[dim] in spec.inputs)
    memory = pages.empty([spec.shape[dim] for dim in order], dtype)
    return memory.movedim(list(range(len(order))), order)
