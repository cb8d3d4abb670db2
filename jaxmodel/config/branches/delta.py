"""The config of the gated delta rule."""

from typing import ClassVar, Literal, Self

from jaxmodel.config.branches.base import BranchConfig
from jaxmodel.config.branches.mixer import require_ordered
from jaxmodel.config.branches.shard import Shard
from jaxmodel.config.fields import (
    AUTO,
    AutoSize,
    Bias,
    ForSpeed,
    ForTraining,
    Positive,
    Size,
    or_auto,
)
from jaxmodel.config.mesh import MeshConfig
from jaxmodel.config.specs import ONES, Init, WeightTable
from jaxmodel.support.errors import require

DeltaImplementation = Literal["auto", "associative", "sequential", "reference"]


class DeltaConfig(BranchConfig):
    """The gated delta rule (Gated DeltaNet, arXiv 2412.06464), as in Qwen3-Next and Qwen3.5.

    Attributes:
        heads: Value heads, each with a (key_dim, head_dim) state.
        key_heads: As many as `heads` by default. Neighbouring value heads share one.
        key_dim: The width of queries and keys; `head_dim` by default.
        norm_eps: Of the gated RMSNorm over each head's output.
        chunk_size: Changes only rounding and speed.
        a_init_range: `exp(A_log)` starts uniform in this range, and `dt_bias` at 1.
    """

    kind: ClassVar[str] = "delta"
    heads: Size = 4
    key_heads: AutoSize = AUTO
    head_dim: Size = 128
    key_dim: AutoSize = AUTO
    d_conv: Size = 4
    conv_bias: Bias = False
    norm_eps: Positive = 1e-6
    chunk_size: ForSpeed[Size | None] = None
    implementation: ForSpeed[DeltaImplementation] = "auto"
    a_init_range: ForTraining[tuple[Positive, Positive]] = (0.01, 16.0)

    def _validate(self) -> None:
        require_ordered("a_init_range", self.a_init_range)
        require(
            self.heads % or_auto(self.key_heads, 1) == 0,
            f"key_heads ({self.key_heads}) must divide heads ({self.heads})",
        )

    def resolve(self, hidden_size: int) -> Self:
        return self.replace(
            key_heads=or_auto(self.key_heads, self.heads),
            key_dim=or_auto(self.key_dim, self.head_dim),
        )

    def declare_weights(self, table: WeightTable) -> None:
        heads, channels = {"heads": self.heads}, {"head_dim": self.head_dim}
        keys = {"groups": self.key_heads, "state": self.key_dim}
        for name, axes in (("q", keys), ("k", keys), ("v", heads | channels)):
            table.linear(f"{name}_proj", table.embed, axes)
            table.conv(f"{name}_conv", self.d_conv, axes, self.conv_bias)
        table.linear("z_proj", table.embed, heads | channels)
        table.linear("beta_proj", table.embed, heads)
        table.linear("dt_proj", table.embed, heads)
        table.vector("dt_bias", heads, ONES, float32=True)
        table.vector("A_log", heads, Init("log_of_uniform", self.a_init_range), float32=True)
        table.vector("norm_scale", channels, ONES)
        output = table.linear_init(self.heads * self.head_dim, True, mixer=True)
        table.linear("out_proj", heads | channels, table.embed, init=output)

    @property
    def mixes_tokens(self) -> bool:
        return True

    def mixing_flops(self, seq_len: int) -> float:
        """The plain recurrence: the key reads and writes each state entry; the query reads it."""
        return 6 * self.heads * self.head_dim * self.key_dim

    def check_mesh(self, mesh: MeshConfig) -> None:
        mesh.require_divides_heads(self.heads, self.key_heads, "delta heads")

    def local(self, shard: Shard) -> Self:
        heads, key_heads = shard.cut_heads(self.heads, "groups", self.key_heads)
        return self.replace(heads=heads, key_heads=key_heads)

    def summary(self) -> str:
        return f"{self.heads} heads of {self.head_dim}, {self.key_heads} keys of {self.key_dim}"
