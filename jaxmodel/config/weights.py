"""Every weight, declared once: its name, shape, logical axes, initial value and weight decay.

Both frameworks and all formats build on this table. A linear weight has its input axes first.
The bias of `w` is `w_bias`, and the norm `n` has `n_scale` and, for LayerNorm, `n_bias`.
"""

import dataclasses
import math
from typing import Literal

from jaxmodel.config.dense import AttentionConfig, BranchConfig, MLPConfig, NormConfig
from jaxmodel.config.model import LayerConfig, ModelConfig
from jaxmodel.config.moe import MoEConfig
from jaxmodel.config.ssm import Mamba1Config, Mamba2Config, MixerConfig

Axes = dict[str, int]
"""Logical axis names and their sizes, in order."""


@dataclasses.dataclass(frozen=True)
class Init:
    """A distribution and its arguments.

    constant(value), normal(std), uniform(low, high), log_of_uniform(low, high),
    log_of_index() along the last axis from 1, and step_bias(low, high, floor), the inverse
    softplus of a log-uniform step.
    """

    law: Literal["constant", "normal", "uniform", "log_of_uniform", "log_of_index", "step_bias"]
    args: tuple[float, ...] = ()


@dataclasses.dataclass(frozen=True)
class WeightSpec:
    """One weight. `float32` ones keep that type in a 16-bit model."""

    shape: tuple[int, ...]
    axes: tuple[str, ...]
    init: Init
    decay: bool = False
    float32: bool = False
    trainable: bool = True

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Specs = dict[str, WeightSpec]

_ZEROS, _ONES = Init("constant", (0.0,)), Init("constant", (1.0,))


def _within(bound: float) -> Init:
    return Init("uniform", (-bound, bound))


class _Table:
    """Collects the weights of one part of a model."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.embed: Axes = {"embed": config.hidden_size}
        self.specs: Specs = {}

    def add(self, name: str, axes: Axes, init: Init, **traits: bool) -> None:
        self.specs[name] = WeightSpec(tuple(axes.values()), tuple(axes), init, **traits)

    def linear(
        self,
        name: str,
        inputs: Axes,
        outputs: Axes,
        bias: bool = False,
        *,
        each: Axes | None = None,
        init: Init | None = None,
        float32: bool = False,
    ) -> None:
        each = each or {}
        init = init or self.linear_init(math.prod(inputs.values()), "embed" in outputs)
        self.add(name, each | inputs | outputs, init, decay=True, float32=float32)
        if bias:
            self.add(f"{name}_bias", each | outputs, _ZEROS, float32=float32)

    def linear_init(self, fan_in: int, to_residual: bool, mixer: bool = False) -> Init:
        depth = math.sqrt(len(self.config.stack))
        if self.config.init.scheme == "fan_in":
            return _within(fan_in**-0.5 / (depth if mixer else 1))
        return Init("normal", (self.config.init.std / (depth if to_residual else 1),))

    def norm(self, name: str, axes: Axes, norm: NormConfig) -> None:
        self.add(f"{name}_scale", axes, _ZEROS if norm.zero_centered else _ONES)
        if norm.type == "layer":
            self.add(f"{name}_bias", axes, _ZEROS)

    def conv(self, name: str, axes: Axes, mixer: MixerConfig, bound: float | None = None) -> None:
        default = mixer.d_conv**-0.5
        self.add(name, {"taps": mixer.d_conv} | axes, _within(bound or default), decay=True)
        if mixer.conv_bias:
            self.add(f"{name}_bias", axes, _within(default))

    def step_bias(self, axes: Axes, mixer: MixerConfig) -> None:
        init = Init("step_bias", (*mixer.dt_init_range, mixer.dt_init_floor))
        self.add("dt_bias", axes, init, float32=True)

    def mlp(self, mlp: MLPConfig, prefix: str = "", each: Axes | None = None) -> None:
        width = {"expert_mlp" if each else "mlp": mlp.width}
        if mlp.gated:
            self.linear(f"{prefix}gate", self.embed, width, mlp.bias, each=each)
        self.linear(f"{prefix}up", self.embed, width, mlp.bias, each=each)
        self.linear(f"{prefix}down", width, self.embed, mlp.bias, each=each)

    def moe(self, moe: MoEConfig) -> None:
        choices = {"choices": moe.experts}
        self.linear("router", self.embed, choices, moe.router.bias, float32=True)
        if moe.router.expert_bias:
            self.add("expert_bias", choices, _ZEROS, float32=True, trainable=False)
        self.mlp(moe.expert, "experts_", {"experts": moe.experts})
        if moe.shared:
            self.mlp(moe.shared, "shared_")
        if moe.shared_gate:
            self.linear("shared_router", self.embed, {"choices": 1})

    def attention(self, attention: AttentionConfig) -> None:
        channels = {"head_dim": attention.head_dim}
        heads = {"heads": attention.heads} | channels
        kv_heads = {"kv_heads": attention.kv_heads} | channels
        for name, axes in (("q", heads), ("k", kv_heads), ("v", kv_heads)):
            self.linear(f"{name}_proj", self.embed, axes, attention.qkv_bias)
        self.linear("out_proj", heads, self.embed, attention.out_bias)
        if attention.qk_norm:
            self.norm("q_norm", channels, attention.qk_norm)
            self.norm("k_norm", channels, attention.qk_norm)

    def mamba2(self, mixer: Mamba2Config) -> None:
        heads = {"heads": mixer.heads}
        channels = heads | {"head_dim": mixer.head_dim}
        groups = {"groups": mixer.groups, "state": mixer.d_state}
        self.linear("z_proj", self.embed, channels, mixer.in_bias)
        for name, axes in (("x", channels), ("B", groups), ("C", groups)):
            self.linear(f"{name}_proj", self.embed, axes, mixer.in_bias)
            self.conv(f"{name}_conv", axes, mixer, mixer.conv_init)
        self.linear("dt_proj", self.embed, heads, mixer.in_bias)
        self.step_bias(heads, mixer)
        self.add("A_log", heads, Init("log_of_uniform", mixer.a_init_range), float32=True)
        self.add("D", channels if mixer.d_per_channel else heads, _ONES, float32=True)
        if mixer.norm:
            self.add("norm_scale", channels, _ONES)
        output = self.linear_init(mixer.d_inner, True, mixer=True)
        self.linear("out_proj", channels, self.embed, mixer.out_bias, init=output)
        if mixer.d_mlp:
            width = {"mlp": mixer.d_mlp}
            self.linear("mlp_gate", self.embed, width, mixer.in_bias)
            self.linear("mlp_up", self.embed, width, mixer.in_bias)
            self.linear("mlp_down", width, self.embed, init=output)

    def mamba1(self, mixer: Mamba1Config) -> None:
        channels, state = {"channels": mixer.d_inner}, {"state": mixer.d_state}
        rank = {"rank": mixer.dt_rank}
        self.linear("x_proj", self.embed, channels, mixer.in_bias)
        self.linear("z_proj", self.embed, channels, mixer.in_bias)
        self.conv("x_conv", channels, mixer)
        self.linear("dt_down", channels, rank)
        self.linear("B_proj", channels, state)
        self.linear("C_proj", channels, state)
        if mixer.inner_norm_eps:
            for name, axes in (("dt", rank), ("B", state), ("C", state)):
                self.add(f"{name}_norm_scale", axes, _ONES)
        bound = mixer.dt_init_scale * mixer.dt_rank**-0.5
        step = _within(bound) if mixer.dt_init == "random" else Init("constant", (bound,))
        self.linear("dt_proj", rank, channels, init=step)
        self.step_bias(channels, mixer)
        self.add("A_log", channels | state, Init("log_of_index"), float32=True)
        self.add("D", channels, _ONES, float32=True)
        output = self.linear_init(mixer.d_inner, True, mixer=True)
        self.linear("out_proj", channels, self.embed, mixer.out_bias, init=output)


def branch_specs(config: ModelConfig, branch: BranchConfig) -> Specs:
    """The weights of one resolved branch, such as `x_proj`."""
    table = _Table(config)
    getattr(table, branch.kind)(branch)
    return table.specs


def layer_specs(config: ModelConfig, layer: LayerConfig) -> Specs:
    """The weights of one resolved layer, such as `norm_scale` and `mamba2.x_proj`."""
    table = _Table(config)
    for norm, branch in zip(layer.norm_names, layer.branches, strict=True):
        table.norm(norm, table.embed, config.norm)
        table.specs |= prefixed(f"{branch.kind}.", branch_specs(config, branch))
    return table.specs


def stack_specs(config: ModelConfig) -> Specs:
    """The weights of the layers, such as `layers.0.mamba2.x_proj`, and of the final norm."""
    table = _Table(config)
    distinct = {layer: layer_specs(config, layer) for layer in set(config.stack)}
    for index, layer in enumerate(config.stack):
        table.specs |= prefixed(f"layers.{index}.", distinct[layer])
    if config.output_norm:
        table.norm("final_norm", table.embed, config.output_norm)
    return table.specs


def vocabulary_specs(config: ModelConfig) -> Specs:
    """The embeddings and the head. Like the embedding, the head has a row for each token."""
    table = _Table(config)
    vocab, normal = {"vocab": config.vocab_size}, Init("normal", (config.init.std,))
    table.add("embedding", vocab | table.embed, normal, decay=True)
    if config.learned_positions and config.max_length:
        table.add("positions", {"positions": config.max_length} | table.embed, normal, decay=True)
    if not config.tied_head:
        table.add("head", vocab | table.embed, normal, decay=True)
    if config.head_bias:
        table.add("head_bias", vocab, _ZEROS)
    return table.specs


def weight_specs(config: ModelConfig) -> Specs:
    """Every weight of the model, by the name that model folders and both frameworks use."""
    return vocabulary_specs(config) | stack_specs(config)


def prefixed(prefix: str, specs: Specs) -> Specs:
    return {prefix + name: spec for name, spec in specs.items()}
