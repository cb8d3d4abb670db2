"""The config of the Mamba-1 mixer."""

import math
from typing import ClassVar, Literal, Self

from jaxmodel.config.branches.mixer import MixerConfig
from jaxmodel.config.branches.shard import Shard
from jaxmodel.config.fields import (
    AUTO,
    AutoSize,
    ForSpeed,
    ForTraining,
    Positive,
    Size,
    or_auto,
)
from jaxmodel.config.mesh import MeshConfig
from jaxmodel.config.specs import ONES, Init, WeightTable, uniform_within
from jaxmodel.support.errors import require

SelectiveImplementation = Literal["auto", "associative", "sequential", "reference"]


class Mamba1Config(MixerConfig):
    """The Mamba-1 mixer (arXiv 2312.00752).

    Attributes:
        dt_rank: `ceil(hidden_size / 16)` by default.
        inner_norm_eps: If set, RMSNorms with this epsilon apply to dt, B and C, as in Jamba.
        inner_norm_scales: Those norms have weights. Falcon-Mamba's have none.
        dt_init: `dt_proj` starts uniform within, or equal to, `dt_init_scale / sqrt(dt_rank)`.
    """

    kind: ClassVar[str] = "mamba1"
    d_state: Size = 16
    dt_rank: AutoSize = AUTO
    inner_norm_eps: Positive | None = None
    inner_norm_scales: bool = True
    implementation: ForSpeed[SelectiveImplementation] = "auto"
    dt_init: ForTraining[Literal["random", "constant"]] = "random"
    dt_init_scale: ForTraining[Positive] = 1.0

    def _validate(self) -> None:
        super()._validate()
        require(
            self.inner_norm_eps or self.inner_norm_scales,
            "inner_norm_scales = false needs inner_norm_eps",
        )

    def resolve(self, hidden_size: int) -> Self:
        rank = or_auto(self.dt_rank, math.ceil(hidden_size / 16))
        return self.replace(d_inner=self._inner(hidden_size), dt_rank=rank)

    def declare_weights(self, table: WeightTable) -> None:
        channels, state = {"channels": self.d_inner}, {"state": self.d_state}
        rank = {"rank": self.dt_rank}
        table.linear("x_proj", table.embed, channels, self.in_bias)
        table.linear("z_proj", table.embed, channels, self.in_bias)
        table.conv("x_conv", self.d_conv, channels, self.conv_bias)
        table.linear("dt_down", channels, rank)
        table.linear("B_proj", channels, state)
        table.linear("C_proj", channels, state)
        if self.inner_norm_eps and self.inner_norm_scales:
            for name, axes in (("dt", rank), ("B", state), ("C", state)):
                table.vector(f"{name}_norm_scale", axes, ONES)
        bound = self.dt_init_scale * self.dt_rank**-0.5
        step = uniform_within(bound) if self.dt_init == "random" else Init("constant", (bound,))
        table.linear("dt_proj", rank, channels, init=step)
        self._declare_dt_bias(table, channels)
        table.vector("A_log", channels, Init("log_of_index"), extra=state, float32=True)
        table.vector("D", channels, ONES, float32=True)
        output = table.linear_init(self.d_inner, True, mixer=True)
        table.linear("out_proj", channels, table.embed, self.out_bias, init=output)

    def mixing_flops(self, seq_len: int) -> float:
        """The plain recurrence: one multiply-add to write each state entry, and one to read it."""
        return 4 * self.d_inner * self.d_state

    def check_mesh(self, mesh: MeshConfig) -> None:
        mesh.require_divides(["tp"], self.d_inner, "mamba1 channels")

    def local(self, shard: Shard) -> Self:
        return self.replace(d_inner=shard.cut("channels", self.d_inner))

    def summary(self) -> str:
        return f"{self.d_inner} channels, state {self.d_state}"
