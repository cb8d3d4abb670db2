"""The one module through which every matmul with a weight goes, and the embedding's lookup.

Only these know whether a weight is in int8, and whether the ranks each hold a part of it.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Self

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from torch_bridge.layers.quantization import scaled_together, scales_name
from torch_bridge.layers.weights import JoinedWeights, WeightedModule, joined_biases
from torch_bridge.ops import int8
from torch_bridge.ops.experts import zeroed
from torch_bridge.ops.matmul import RepeatedMatmul


@dataclasses.dataclass
class ExpertRows:
    """Describes rows that `Operators.permute` has sorted by expert.

    Attributes:
        counts: How many rows each of this rank's experts has.
        total: How many rows there are.
        has_foreign: Whether rows of other ranks' experts may follow those.
    """

    counts: Int[Tensor, " experts"]
    total: int
    has_foreign: bool = False

    @cached_property
    def foreign(self) -> Bool[Tensor, "rows 1"] | None:
        """True on the rows of other ranks' experts."""
        return self._indices >= self.counts.sum() if self.has_foreign else None

    @cached_property
    def expert_ids(self) -> Int[Tensor, " rows"]:
        """The expert of each row; for a foreign row, the last."""
        return (self._indices >= self.counts.cumsum(0, dtype=torch.int32)[:-1]).sum(1)

    @cached_property
    def _indices(self) -> Int[Tensor, "rows 1"]:
        return torch.arange(self.total, device=self.counts.device).unsqueeze(1)


class Linear(nn.Module):
    """`x @ W + b`, from (..., inputs) to (..., outputs).

    `W` is the named weights of `owner`, concatenated along their outputs, and `b` their biases,
    if they have any. The weights' specs say which axes are inputs. The parameters stay the
    owner's, so that they keep their stored names, and they move with the owner.

    Weights that each expert has take rows that are sorted by expert, and their `ExpertRows`.
    An embedding serves as the head: `W` is its transpose, and the result is float32.

    Where the ranks cut the inputs, it adds up their products; where they cut the vocabulary, it
    gathers the logits. Other outputs that are cut stay so.

    Args:
        bias_of: The weights whose biases it adds, if not `names`: a tied head has its own.
        reduce: If false, it gives this rank's term of that sum, and leaves the adding to its owner.

    Attributes:
        widths: How many outputs each of `names` has, to split the result by.
    """

    def __init__(
        self,
        owner: WeightedModule,
        *names: str,
        bias_of: Sequence[str] | None = None,
        reduce: bool = True,
    ) -> None:
        super().__init__()
        spec = owner.specs[names[0]]
        if spec.role not in ("matrix", "embedding"):
            raise ValueError(f"{names[0]} is a {spec.role}, and Linear takes matrices")
        self.names, self._ops, self._ranks = names, owner.ops, owner.ranks
        self._per_expert, self._is_head = spec.per_expert, spec.role == "embedding"
        self._weight, self._matmul = JoinedWeights(owner, names), RepeatedMatmul()
        scales = [scales_name(name) for name in names]
        self._scales = JoinedWeights(owner, scales) if scales[0] in owner.params else None
        self._bias = joined_biases(owner, bias_of or names)
        self.widths = self._weight.widths
        is_term = not self._is_head and owner.shard.cuts(*spec.inputs)
        self._reduces, self._gathers = (
            is_term and reduce,
            self._is_head and owner.shard.cuts("vocab"),
        )
        if is_term and not reduce and owner.ranks.index:
            self._bias = None  # Only the first rank's term has it.

    def forward(
        self, x: Float[Tensor, "*rows inputs"], rows: ExpertRows | None = None
    ) -> Float[Tensor, "*rows outputs"]:
        if self._per_expert != (rows is not None):
            raise TypeError(f"{self.names}: pass ExpertRows for experts' weights, and only there")
        if rows is not None:
            return self._per_expert_product(x, rows)
        if self._scales is None:
            y = self._matmul(x, self._weight())
        else:
            y = self._ops.int8_matmul(x, self._weight(), self._scales())
        if self._reduces:
            y = self._ranks.all_reduce(y)
        if self._is_head:
            y = y.float()
        if self._bias is not None:
            y = y + self._bias()
        return self._ranks.all_gather(y) if self._gathers else y

    def _per_expert_product(self, x: Tensor, rows: ExpertRows) -> Tensor:
        groups = rows.counts, rows.foreign
        if self._scales is None:
            y = self._ops.grouped_matmul(x, self._weight(), *groups)
        else:
            y = self._ops.int8_grouped_matmul(x, self._weight(), self._scales(), *groups)
        if self._reduces:
            y = self._ranks.all_reduce(y)
        if self._bias is None:
            return y
        return y + zeroed(self._bias().index_select(0, rows.expert_ids), rows.foreign)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._matmul = RepeatedMatmul()  # It would keep the weight alive on the old device.
        return super()._apply(fn, recurse)

    def extra_repr(self) -> str:
        return ", ".join(self.names)


def look_up(
    owner: WeightedModule, name: str, ids: Int[Tensor, "*ids"]
) -> Float[Tensor, "*ids width"]:
    """The rows of an embedding, from whichever rank holds them."""
    held = owner.shard.held.get(owner.specs[name].axes[0])
    if held is None:
        return _rows(owner, name, ids)
    local = ids - held.start
    own = local.clamp(0, len(held) - 1)
    return owner.ranks.all_reduce(
        _rows(owner, name, own).masked_fill((own != local).unsqueeze(-1), 0)
    )


def _rows(owner: WeightedModule, name: str, ids: Tensor) -> Tensor:
    table, scales = owner.params[name], owner.params.get(scales_name(name))
    if scales is None:
        return F.embedding(ids, table)
    values, factors = (x.index_select(0, ids.flatten()) for x in (table, scales))
    return (int8.signed(values) * factors.unsqueeze(1)).view(*ids.shape, -1)


def as_floats(owner: WeightedModule, name: str) -> Tensor:
    """A float32 copy of a weight; in int8, its values times their scales."""
    spec, scales = owner.specs[name], owner.params.get(scales_name(name))
    if scales is None:
        return owner.params[name].detach().to(torch.float32, copy=True)
    spread = tuple(None if axis in scaled_together(spec) else slice(None) for axis in spec.axes)
    return int8.signed(owner.params[name]) * scales.float()[spread]
