"""The config of attention."""

from typing import Any, ClassVar, Literal, Self

from jaxmodel.config.branches.base import BranchConfig
from jaxmodel.config.branches.latent import LatentConfig
from jaxmodel.config.branches.shard import Shard
from jaxmodel.config.fields import (
    AUTO,
    AutoSize,
    Bias,
    ForSpeed,
    ForTraining,
    Length,
    Positive,
    Rate,
    Size,
    or_auto,
)
from jaxmodel.config.mesh import MeshConfig
from jaxmodel.config.norm import NormConfig
from jaxmodel.config.rope import RopeConfig
from jaxmodel.config.specs import WeightTable
from jaxmodel.support.errors import require

AttentionImplementation = Literal["auto", "reference", "xla", "splash", "cudnn"]


class AttentionConfig(BranchConfig):
    """Causal attention: grouped-query or, with `latent`, multi-latent.

    Attributes:
        kv_heads: As many as `heads` by default. Neighbouring query heads share one.
        head_dim: Of queries and keys. By default `hidden_size / heads`, plus `latent.rope_dim`.
        window: If set, a token sees only this many tokens, itself among them.
        gate: Multiply the heads' output by the sigmoid of a projection of the input.
        qkv_bias: With `latent`, the biases are on the projections into the latents.
        qk_norm: A norm over each query and key head, before the rotation.
        scale: The factor on the scores; `head_dim ** -0.5` by default.
        key_scale: A factor on the keys, straight after their projection.
        dropout: On the attention weights, in training.
        implementation: "xla" and "reference" run anywhere, "splash" on a TPU in bfloat16, and
            "cudnn" on an NVIDIA GPU in 16 bits. "auto" chooses by platform, type and call.
    """

    kind: ClassVar[str] = "attention"
    heads: Size = 4
    kv_heads: AutoSize = AUTO
    head_dim: AutoSize = AUTO
    rope: RopeConfig | None = RopeConfig()
    window: Length | None = None
    latent: LatentConfig | None = None
    gate: bool = False
    qkv_bias: Bias = False
    out_bias: Bias = False
    qk_norm: NormConfig | None = None
    scale: Positive | None = None
    key_scale: Positive = 1.0
    dropout: ForTraining[Rate] = 0.0
    implementation: ForSpeed[AttentionImplementation] = "auto"

    def _validate(self) -> None:
        require(
            self.heads % or_auto(self.kv_heads, 1) == 0,
            f"kv_heads ({self.kv_heads}) must divide heads ({self.heads})",
        )
        if self.latent:
            require(
                self.kv_heads in (AUTO, self.heads) and not self.qk_norm and self.key_scale == 1,
                "latent attention has no kv_heads, qk_norm or key_scale; leave them out",
            )

    @property
    def score_scale(self) -> float:
        return self.scale or self.head_dim**-0.5

    @property
    def value_dim(self) -> int:
        return self.latent.value_dim if self.latent else self.head_dim

    def resolve(self, hidden_size: int) -> Self:
        require(
            self.head_dim != AUTO or hidden_size % self.heads == 0,
            f"heads ({self.heads}) must divide hidden_size ({hidden_size}), or set head_dim",
        )
        latent, shared = self.latent, self.latent.rope_dim if self.latent else 0
        head_dim = or_auto(self.head_dim, hidden_size // self.heads + shared)
        require(head_dim > shared, f"head_dim ({head_dim}) must exceed latent.rope_dim ({shared})")
        return self.replace(
            head_dim=head_dim,
            kv_heads=or_auto(self.kv_heads, self.heads),
            rope=self.rope and self.rope.resolve(shared or head_dim),
            latent=latent
            and latent.replace(value_dim=or_auto(latent.value_dim, head_dim - shared)),
        )

    def function_fields(self) -> dict[str, Any]:
        return super().function_fields() | {"scale": self.score_scale}

    def declare_weights(self, table: WeightTable) -> None:
        channels = {"head_dim": self.head_dim}
        if self.latent:
            self._declare_latent_weights(table, self.latent)
        else:
            heads, kv_heads = {"heads": self.heads}, {"kv_heads": self.kv_heads}
            for name, axes in (("q", heads), ("k", kv_heads), ("v", kv_heads)):
                table.linear(f"{name}_proj", table.embed, axes | channels, self.qkv_bias)
        values = {"heads": self.heads, "head_dim": self.value_dim}
        table.linear("out_proj", values, table.embed, self.out_bias)
        if self.gate:
            table.linear("gate_proj", table.embed, values, self.qkv_bias and not self.latent)
        if self.qk_norm:
            table.norm("q_norm", channels, self.qk_norm)
            table.norm("k_norm", channels, self.qk_norm)

    def _declare_latent_weights(self, table: WeightTable, latent: LatentConfig) -> None:
        for name, rank in (("q", latent.q_rank), ("kv", latent.kv_rank)):
            if rank:
                table.linear(f"{name}_down", table.embed, {"rank": rank}, self.qkv_bias)
            if rank and latent.norm:
                table.norm(f"{name}_norm", {"rank": rank}, latent.norm)
        table.linear("k_rope", table.embed, {"head_dim": latent.rope_dim}, self.qkv_bias)
        for name, rank, width in (
            ("q", latent.q_rank, self.head_dim),
            ("k", latent.kv_rank, self.head_dim - latent.rope_dim),
            ("v", latent.kv_rank, latent.value_dim),
        ):
            inputs = {"rank": rank} if rank else table.embed
            outputs = {"heads": self.heads, "head_dim": width}
            table.linear(f"{name}_proj", inputs, outputs, absorbed=name != "q")

    @property
    def mixes_tokens(self) -> bool:
        return True

    def cached_tokens(self, max_length: int) -> int:
        return min(self.window or max_length, max_length)

    def absorbs(self, queries: int) -> bool:
        """Whether so few queries cost less on the cached latents than on their keys and values."""
        assert self.latent
        rank, widths = self.latent.kv_rank, self.head_dim + self.value_dim
        return (
            queries == 1 or queries * (2 * (rank + self.latent.rope_dim) - widths) < rank * widths
        )

    def mixing_flops(self, seq_len: int) -> float:
        """Scores and values, over the keys that a token sees on average."""
        most = self.cached_tokens(seq_len)
        seen = most - most * (most - 1) / (2 * seq_len)
        return 2 * self.heads * (self.head_dim + self.value_dim) * seen

    def check_mesh(self, mesh: MeshConfig) -> None:
        mesh.require_divides_heads(self.heads, self.kv_heads, "attention heads")

    def local(self, shard: Shard) -> Self:
        heads, kv_heads = shard.cut_heads(self.heads, "kv_heads", self.kv_heads)
        return self.replace(heads=heads, kv_heads=kv_heads)

    def summary(self) -> str:
        rope = self.rope
        scaling = f" {rope.scaling.kind}" if rope and rope.scaling else ""
        rotary = f"rotary{scaling} on {rope.width}" if rope else "no rotary"
        keys = f"latent {self.latent.kv_rank}" if self.latent else f"{self.kv_heads} KV"
        extras = ", gated" * self.gate + (f", window {self.window}" if self.window else "")
        return f"{self.heads} heads of {self.head_dim}, {keys}, {rotary}{extras}"
