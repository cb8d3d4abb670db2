"""What every kind of branch must declare."""

import abc
import typing
from typing import Self

from jaxmodel.config.base import Config, fields_of
from jaxmodel.config.branches.shard import Shard
from jaxmodel.config.fields import Positive
from jaxmodel.config.mesh import RULES, MeshConfig, Rules
from jaxmodel.config.rope import RopeConfig
from jaxmodel.config.specs import WeightTable


class BranchConfig(Config, abc.ABC):
    """A branch adds `output_scale * f(input_scale * norm(h))` to the residual `h`.

    A subclass names its `kind`. All methods but `resolve` are called on a resolved config.
    """

    input_scale: Positive = 1.0
    output_scale: Positive = 1.0

    @abc.abstractmethod
    def resolve(self, hidden_size: int) -> Self:
        """This config with every derived size filled in and checked."""

    @abc.abstractmethod
    def declare_weights(self, table: WeightTable) -> None:
        """Add the branch's weights to the table."""

    @property
    @abc.abstractmethod
    def mixes_tokens(self) -> bool:
        """Whether, on a cache, one token's output can depend on another token."""

    @abc.abstractmethod
    def mixing_flops(self, seq_len: int) -> float:
        """The forward FLOPs of a token, beyond those of the weights' matmuls and convs."""

    @abc.abstractmethod
    def check_mesh(self, mesh: MeshConfig) -> None:
        """Raise `InputError` unless the branch can be sharded over this mesh."""

    @abc.abstractmethod
    def summary(self) -> str:
        """Its main sizes, as `jaxmodel describe` shows them."""

    def axis_rules(self, mesh: MeshConfig) -> Rules:
        """The mesh axes that shard each logical axis of its weights."""
        return RULES

    def local(self, shard: Shard) -> Self:
        """Cut its axes in `shard`, and give the config of that rank's part. By default none is."""
        return self

    def cached_tokens(self, max_length: int) -> int:
        """The length up to which its state grows, in a cache for `max_length` tokens."""
        return max_length

    @property
    def ropes(self) -> list[RopeConfig]:
        """The rotary embeddings among its fields."""
        values = (getattr(self, name) for name in fields_of(type(self)))
        return [value for value in values if isinstance(value, RopeConfig)]

    @classmethod
    def implementations(cls) -> tuple[str, ...]:
        """The kernels that its `implementation` field can name, if it has that field."""
        field = fields_of(cls).get("implementation")
        return typing.get_args(field.type) if field else ()
