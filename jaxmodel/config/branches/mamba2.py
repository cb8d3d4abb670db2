"""The config of the Mamba2 mixer."""

import math
from typing import Any, ClassVar, Literal, Self

from jaxmodel.config.branches.mixer import MixerConfig, require_ordered
from jaxmodel.config.branches.shard import Shard
from jaxmodel.config.fields import (
    AUTO,
    AutoSize,
    Bound,
    ForSpeed,
    ForTraining,
    Positive,
    Size,
    or_auto,
)
from jaxmodel.config.mesh import MeshConfig
from jaxmodel.config.specs import ONES, Init, WeightTable
from jaxmodel.support.errors import require

ScanImplementation = Literal["auto", "associative", "sequential", "reference", "pallas"]


class Mamba2Config(MixerConfig):
    """The Mamba2 mixer (arXiv 2405.21060).

    Attributes:
        d_ssm: The part of `d_inner` that is scanned, all by default. The rest is a gated MLP.
        groups: How many B and C there are. Neighbouring heads share one.
        d_per_channel: One skip weight D for each channel, in place of each head.
        norm: The gated RMSNorm after the scan. Without it, the gate applies alone.
        norm_group_size: `d_ssm / groups` by default.
        dt_limit: The clamp on the step, after softplus. MindSpeed trains with (0.001, 0.1).
        section_scales: Factors on z, x, B, C and dt, straight after their projections.
        a_init_range: `-A` starts uniform in this range.
        conv_init: The conv starts uniform within this bound; `d_conv ** -0.5` by default.
    """

    kind: ClassVar[str] = "mamba2"
    d_ssm: AutoSize = AUTO
    head_dim: Size = 64
    d_state: Size = 128
    groups: Size = 1
    d_per_channel: bool = False
    norm: bool = True
    norm_before_gate: bool = False
    norm_eps: Positive = 1e-5
    norm_group_size: AutoSize = AUTO
    dt_limit: tuple[Bound, Bound] = (0.0, math.inf)
    section_scales: tuple[Positive, Positive, Positive, Positive, Positive] = (1, 1, 1, 1, 1)
    implementation: ForSpeed[ScanImplementation] = "auto"
    a_init_range: ForTraining[tuple[Positive, Positive]] = (1.0, 16.0)
    conv_init: ForTraining[Positive | None] = None

    def _validate(self) -> None:
        super()._validate()
        require_ordered("dt_limit", self.dt_limit)
        require_ordered("a_init_range", self.a_init_range)
        require(self.dt_limit[0] < math.inf, "the lower dt_limit must be finite")

    @property
    def heads(self) -> int:
        return self.d_ssm // self.head_dim

    @property
    def d_mlp(self) -> int:
        return self.d_inner - self.d_ssm

    def resolve(self, hidden_size: int) -> Self:
        d_inner = self._inner(hidden_size)
        d_ssm = or_auto(self.d_ssm, d_inner)
        require(0 < d_ssm <= d_inner, f"d_ssm ({d_ssm}) must be from 1 to d_inner ({d_inner})")
        heads, spare = divmod(d_ssm, self.head_dim)
        require(not spare, f"head_dim ({self.head_dim}) must divide d_ssm ({d_ssm})")
        require(heads % self.groups == 0, f"groups ({self.groups}) must divide heads ({heads})")
        run = or_auto(self.norm_group_size, d_ssm // self.groups)
        require(d_ssm % run == 0, f"norm_group_size ({run}) must divide d_ssm ({d_ssm})")
        return self.replace(d_inner=d_inner, d_ssm=d_ssm, norm_group_size=run)

    def function_fields(self) -> dict[str, Any]:
        unused = () if self.norm else ("norm_before_gate", "norm_eps", "norm_group_size")
        return {name: x for name, x in super().function_fields().items() if name not in unused}

    def declare_weights(self, table: WeightTable) -> None:
        heads = {"heads": self.heads}
        channels = heads | {"head_dim": self.head_dim}
        groups = {"groups": self.groups, "state": self.d_state}
        table.linear("z_proj", table.embed, channels, self.in_bias)
        for name, axes in (("x", channels), ("B", groups), ("C", groups)):
            table.linear(f"{name}_proj", table.embed, axes, self.in_bias)
            table.conv(f"{name}_conv", self.d_conv, axes, self.conv_bias, self.conv_init)
        table.linear("dt_proj", table.embed, heads, self.in_bias)
        self._declare_dt_bias(table, heads)
        table.vector("A_log", heads, Init("log_of_uniform", self.a_init_range), float32=True)
        table.vector("D", channels if self.d_per_channel else heads, ONES, float32=True)
        if self.norm:
            table.vector("norm_scale", channels, ONES)
        output = table.linear_init(self.d_inner, True, mixer=True)
        table.linear("out_proj", channels, table.embed, self.out_bias, init=output)
        if self.d_mlp:
            width = {"mlp": self.d_mlp}
            table.linear("mlp_gate", table.embed, width, self.in_bias)
            table.linear("mlp_up", table.embed, width, self.in_bias)
            table.linear("mlp_down", width, table.embed, init=output)

    def mixing_flops(self, seq_len: int) -> float:
        """The plain recurrence: one multiply-add to write each state entry, and one to read it."""
        return 4 * self.d_ssm * self.d_state

    def check_mesh(self, mesh: MeshConfig) -> None:
        mesh.require_divides_heads(self.heads, self.groups, "mamba2 heads")

    def local(self, shard: Shard) -> Self:
        """`norm_group_size` stays, so a group of the norm may span several ranks."""
        heads, groups = shard.cut_heads(self.heads, "groups", self.groups)
        d_ssm = heads * self.head_dim
        return self.replace(
            d_ssm=d_ssm, d_inner=d_ssm + shard.cut("mlp", self.d_mlp), groups=groups
        )

    def summary(self) -> str:
        return f"{self.heads} heads of {self.head_dim}, state {self.d_state}, groups {self.groups}"
