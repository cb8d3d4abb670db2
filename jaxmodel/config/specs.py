"""How a weight is declared: its shape, logical axes, role and initial value.

A matrix has its input axes first. The bias of `w` is `w_bias`, and the norm `n` has `n_scale` and,
for LayerNorm, `n_bias`.
"""

import dataclasses
import math
from typing import Any, Literal, NamedTuple

from jaxmodel.config.base import Config
from jaxmodel.config.fields import Positive
from jaxmodel.config.norm import NormConfig

Axes = dict[str, int]
"""Logical axis names and their sizes, in order. `config.mesh.RULES` maps them to a mesh."""

Role = Literal["matrix", "conv", "vector", "embedding"]


class InitConfig(Config):
    """Initial weights. The embedding is normal with deviation `std` in both schemes.

    "megatron" draws linear weights normal with `std`, and divides those that write to the
    residual by sqrt(layers). "fan_in", as in state-spaces Mamba and BlackMamba, draws them
    uniform within `fan_in ** -0.5`, and divides only a mixer's output by sqrt(layers).
    """

    scheme: Literal["megatron", "fan_in"] = "megatron"
    std: Positive = 0.02


@dataclasses.dataclass(frozen=True)
class Init:
    """A distribution and its arguments.

    constant(value), normal(std), uniform(low, high), log_of_uniform(low, high),
    log_of_index() along the last axis from 1, and step_bias(low, high, floor), the inverse
    softplus of a log-uniform step.
    """

    distribution: Literal[
        "constant", "normal", "uniform", "log_of_uniform", "log_of_index", "step_bias"
    ]
    args: tuple[float, ...] = ()


ZEROS, ONES = Init("constant", (0.0,)), Init("constant", (1.0,))


def uniform_within(bound: float) -> Init:
    return Init("uniform", (-bound, bound))


@dataclasses.dataclass(frozen=True)
class WeightSpec:
    """One weight. Weight decay, FLOP counts and checkpoint layouts read its role and its axes.

    Attributes:
        role: A "matrix" multiplies activations, a "conv" is a depthwise kernel, and a "vector"
            acts on each channel alone. An "embedding", as the head is too, has a row for each id.
        inputs: The axes that are summed over or looked up.
        outputs: The axes of the channels that it gives.
        top_k: If set, the first axis counts experts, of which a token passes through this many.
        float32: It keeps that type in a 16-bit model.
        routes: It chooses experts or weighs them, so by default it gets no adapter.
        absorbed: Decoding multiplies by it head by head, outside a linear layer, so int8 leaves it.
        trainable: Gradients apply to it. Otherwise its branch updates it by a rule of its own.
        frozen: This run leaves it as it is.
        adapter_scale: If it has an adapter, the factor on that.
    """

    shape: tuple[int, ...]
    axes: tuple[str, ...]
    init: Init
    role: Role
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    top_k: int | None = None
    float32: bool = False
    routes: bool = False
    absorbed: bool = False
    trainable: bool = True
    frozen: bool = False
    adapter_scale: float | None = None

    @property
    def trains(self) -> bool:
        return self.trainable and not self.frozen

    @property
    def is_adapter(self) -> bool:
        """Whether it is one of an adapter's two factors."""
        return "adapter" in self.axes

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def fan_in(self) -> int:
        return math.prod(self.shape[self.axes.index(axis)] for axis in self.inputs)

    @property
    def fan_out(self) -> int:
        return math.prod(self.shape[self.axes.index(axis)] for axis in self.outputs)

    @property
    def per_expert(self) -> bool:
        return self.top_k is not None

    @property
    def active_size(self) -> int:
        """How much of it one token passes through."""
        return self.size // self.shape[0] * self.top_k if self.top_k else self.size

    @property
    def decay(self) -> bool:
        """Whether weight decay applies."""
        return self.role != "vector"


Specs = dict[str, WeightSpec]


class Experts(NamedTuple):
    """A weight that each of `total` experts has, of which a token passes through `top_k`."""

    total: int
    top_k: int


class WeightTable:
    """Collects the weights of one part of a model, in `specs`.

    Attributes:
        embed: The axis of the residual stream.
    """

    def __init__(self, hidden_size: int, layers: int, init: InitConfig) -> None:
        self.embed: Axes = {"embed": hidden_size}
        self.specs: Specs = {}
        self._layers, self._init = layers, init

    def vector(
        self, name: str, axes: Axes, init: Init, *, extra: Axes | None = None, **traits: Any
    ) -> None:
        """A value for each channel of `axes` or, with `extra` axes, several."""
        self._add(name, axes | (extra or {}), init, "vector", {}, axes, **traits)

    def linear(
        self,
        name: str,
        inputs: Axes,
        outputs: Axes,
        bias: bool = False,
        *,
        init: Init | None = None,
        **traits: Any,
    ) -> None:
        """A matrix and, if asked for, its bias. Traits are `experts` and `WeightSpec`'s flags."""
        init = init or self.linear_init(math.prod(inputs.values()), "embed" in outputs)
        self._add(name, inputs | outputs, init, "matrix", inputs, outputs, **traits)
        if bias:
            self.vector(f"{name}_bias", outputs, ZEROS, **traits)

    def linear_init(self, fan_in: int, to_residual: bool, mixer: bool = False) -> Init:
        """A matrix's initial value under the model's `InitConfig`."""
        depth = math.sqrt(self._layers)
        if self._init.scheme == "fan_in":
            return uniform_within(fan_in**-0.5 / (depth if mixer else 1))
        return Init("normal", (self._init.std / (depth if to_residual else 1),))

    def conv(
        self, name: str, taps: int, channels: Axes, bias: bool, bound: float | None = None
    ) -> None:
        """A depthwise kernel, which starts uniform within `bound` or `taps ** -0.5`."""
        default, axis = taps**-0.5, {"taps": taps}
        self._add(name, axis | channels, uniform_within(bound or default), "conv", axis, channels)
        if bias:
            self.vector(f"{name}_bias", channels, uniform_within(default))

    def norm(self, name: str, axes: Axes, norm: NormConfig) -> None:
        self.vector(f"{name}_scale", axes, ZEROS if norm.zero_centered else ONES)
        if norm.type == "layer":
            self.vector(f"{name}_bias", axes, ZEROS)

    def embedding(self, name: str, rows: Axes, *, head: bool = False) -> None:
        """A row for each id. Ids look their rows up or, in a `head`, are scored by them."""
        inputs, outputs = (self.embed, rows) if head else (rows, self.embed)
        init = Init("normal", (self._init.std,))
        self._add(name, rows | self.embed, init, "embedding", inputs, outputs)

    def _add(
        self,
        name: str,
        axes: Axes,
        init: Init,
        role: Role,
        inputs: Axes,
        outputs: Axes,
        *,
        experts: Experts | None = None,
        **traits: Any,
    ) -> None:
        if experts:
            axes, traits = {"experts": experts.total} | axes, traits | {"top_k": experts.top_k}
        shape = tuple(axes.values())
        self.specs[name] = WeightSpec(
            shape, tuple(axes), init, role, tuple(inputs), tuple(outputs), **traits
        )
