"""The config of the dense MLP."""

from typing import ClassVar, Literal, Self

from jaxmodel.config.branches.base import BranchConfig
from jaxmodel.config.branches.shard import Shard
from jaxmodel.config.fields import AUTO, AutoSize, Bias, Positive, or_auto
from jaxmodel.config.mesh import MeshConfig
from jaxmodel.config.specs import Axes, Experts, WeightTable
from jaxmodel.support.errors import require

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]


class MLPConfig(BranchConfig):
    """`down(act(gate_scale * gate(x)) * up(x))` if gated, else `down(act(up(x)))`.

    The default is SwiGLU, four times as wide as the hidden size. "gelu" is the exact form, and
    "relu2" is the squared ReLU.
    """

    kind: ClassVar[str] = "mlp"
    width: AutoSize = AUTO
    activation: Activation = "silu"
    gated: bool = True
    bias: Bias = False
    gate_scale: Positive = 1.0

    def _validate(self) -> None:
        require(self.gated or self.gate_scale == 1, "gate_scale needs gated = true")

    def resolve(self, hidden_size: int) -> Self:
        return self.replace(width=or_auto(self.width, 4 * hidden_size))

    def declare_weights(
        self,
        table: WeightTable,
        prefix: str = "",
        experts: Experts | None = None,
        embed: Axes | None = None,
    ) -> None:
        embed = embed or table.embed
        width = {"expert_mlp" if experts else "mlp": self.width}
        for name in ("gate", "up") if self.gated else ("up",):
            table.linear(prefix + name, embed, width, self.bias, experts=experts)
        table.linear(f"{prefix}down", width, embed, self.bias, experts=experts)

    @property
    def mixes_tokens(self) -> bool:
        return False

    def mixing_flops(self, seq_len: int) -> float:
        return 0

    def check_mesh(self, mesh: MeshConfig) -> None:
        """A width that tp does not divide is replicated."""

    def local(self, shard: Shard, axis: str = "mlp") -> Self:
        return self.replace(width=shard.cut(axis, self.width))

    def summary(self) -> str:
        return f"width {self.width}, {'gated ' if self.gated else ''}{self.activation}"
