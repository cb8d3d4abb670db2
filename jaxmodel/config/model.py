"""The config of a layer and of the whole language model."""

import functools
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self, TypeVar

from jaxmodel.config.base import Config
from jaxmodel.config.branches import (
    KINDS,
    AttentionConfig,
    BranchConfig,
    DeltaConfig,
    Mamba2Config,
    MLPConfig,
    MoEConfig,
)
from jaxmodel.config.fields import (
    MAX_LAYERS,
    Bias,
    ForLayers,
    ForSpeed,
    ForTraining,
    Indirect,
    Length,
    OneOf,
    Positive,
    Rate,
    Rewrite,
    Size,
)
from jaxmodel.config.mesh import MeshConfig
from jaxmodel.config.mtp import MTPConfig
from jaxmodel.config.norm import NormConfig
from jaxmodel.config.patterns import SYMBOL_OF, SYMBOLS, parse_pattern
from jaxmodel.config.rope import LengthScaling
from jaxmodel.config.specs import InitConfig
from jaxmodel.support.errors import InputError, require

SomeBranch = TypeVar("SomeBranch", bound=BranchConfig)


class LayerConfig(Config):
    """`h + sum(branch(norm(h)))`, over at most one branch of each kind."""

    branches: ForLayers[tuple[Annotated[BranchConfig, OneOf(KINDS)], ...]]
    shared_norm: bool = False

    def _validate(self) -> None:
        kinds = [branch.kind for branch in self.branches]
        require(kinds, "a layer needs at least one branch")
        require(len(set(kinds)) == len(kinds), f"a layer's branches must differ in kind: {kinds}")

    @property
    def name(self) -> str:
        """The kinds of the branches, such as "mamba2" or "mamba1+moe"."""
        return "+".join(branch.kind for branch in self.branches)

    @property
    def norm_names(self) -> tuple[str, ...]:
        """The name of the norm in front of each branch."""
        return tuple(
            "norm" if index == 0 or self.shared_norm else f"{branch.kind}_norm"
            for index, branch in enumerate(self.branches)
        )

    def function_fields(self) -> dict[str, Any]:
        return {"shared_norm": self.shared_norm and len(self.branches) > 1}

    def resolve(self, hidden_size: int) -> Self:
        return self.replace(branches=tuple(_resolved(b, hidden_size) for b in self.branches))


class ModelConfig(Config):
    """A language model: embedding, layers, final norm and head.

    Give `pattern`, whose symbols M, G, *, - and E stand for `mamba2`, `delta`, `attention`, `mlp`
    and `moe`, or give `layers`. Either way, `stack` holds the layers with all sizes filled in.

    Attributes:
        final_norm: True for one like `norm`, false for none, or a config of its own.
        max_length: The longest sequence that the model is meant for; generation stops there.
        learned_positions: Add a learned embedding for each of `max_length` positions.
        rope_length: Pins longrope's factors and the dynamic base to those of this length. Unset,
            a row or a packed document chooses by its length, a cache by its capacity, and a
            prompt in `generate` by its length with the new tokens.
        mtp: Blocks for multi-token prediction, which add a loss in training.
        dropout: On the embedding and on each branch's output, in training.
        residual_fp32: Keep the residual in float32 when computing in a 16-bit type.
    """

    hidden_size: Size
    vocab_size: Size = 256
    pattern: ForLayers[str | None] = None
    layers: ForLayers[tuple[LayerConfig, ...] | None] = None
    mamba2: ForLayers[Mamba2Config] = Mamba2Config()
    delta: ForLayers[DeltaConfig] = DeltaConfig()
    attention: ForLayers[AttentionConfig] = AttentionConfig()
    mlp: ForLayers[MLPConfig] = MLPConfig()
    moe: ForLayers[MoEConfig] = MoEConfig()
    norm: NormConfig = NormConfig()
    final_norm: NormConfig | bool = True
    tied_head: Annotated[bool, Rewrite.SWITCH_OFF] = False
    head_bias: Bias = False
    max_length: ForTraining[Length | None] = None
    learned_positions: bool = False
    rope_length: Indirect[Length | None] = None
    embedding_scale: Positive = 1.0
    logit_scale: Positive = 1.0
    mtp: MTPConfig | None = None
    dropout: ForTraining[Rate] = 0.0
    residual_fp32: ForSpeed[bool] = False
    init: ForTraining[InitConfig] = InitConfig()

    def _validate(self) -> None:
        require(
            (self.pattern is None) != (self.layers is None),
            'give either pattern (such as "M*-E") or layers',
        )
        if self.layers is not None:
            require(
                0 < len(self.layers) <= MAX_LAYERS,
                f"layers must hold from 1 to {MAX_LAYERS} layers, not {len(self.layers)}",
            )
            for kind in SYMBOLS.values():
                require(
                    getattr(self, kind) == getattr(ModelConfig, kind),
                    f"{kind} only serves a pattern; with layers, set it in each layer's branches",
                )
        require(self.max_length or not self.learned_positions, "learned_positions needs max_length")
        if self.mtp and not self.mtp.pattern:
            object.__setattr__(self, "mtp", self.mtp.replace(pattern=_last_block(self.stack)))
        self.mtp_stack  # noqa: B018 - resolving the layers checks their sizes

    @functools.cached_property
    def stack(self) -> tuple[LayerConfig, ...]:
        """One entry for each layer, with every derived size filled in."""
        layers = self.layers
        if layers is None:
            kinds = (SYMBOLS[symbol] for symbol in parse_pattern(self.pattern or ""))
            layers = tuple(LayerConfig(branches=(getattr(self, kind),)) for kind in kinds)
        resolved = {layer: layer.resolve(self.hidden_size) for layer in dict.fromkeys(layers)}
        return tuple(resolved[layer] for layer in layers)

    @functools.cached_property
    def mtp_stack(self) -> tuple[LayerConfig, ...]:
        """The layers of one block of multi-token prediction, if there is one."""
        last = {branch.kind: branch for layer in self.stack for branch in layer.branches}
        kinds = [SYMBOLS[symbol] for symbol in parse_pattern(self.mtp.pattern)] if self.mtp else []
        branches = (last.get(k) or _resolved(getattr(self, k), self.hidden_size) for k in kinds)
        return tuple(LayerConfig(branches=(branch,)) for branch in branches)

    def mtp_block(self, depth: int) -> int:
        """The index of the block that serves a depth of multi-token prediction, counted from 1."""
        if self.mtp is None:
            raise InputError("the model has no multi-token prediction; its config has no mtp")
        most = self.mtp.depth
        require(depth in range(1, most + 1), f"depth must be from 1 to {most}, not {depth!r}")
        return min(depth, self.mtp.blocks) - 1

    def named_layers(self) -> dict[str, LayerConfig]:
        """Every layer by the start of its weights' names: "layers.3", or "mtp.0.layers.1"."""
        blocks = range(self.mtp.blocks if self.mtp else 0)
        stacks = {"": self.stack} | {f"mtp.{block}.": self.mtp_stack for block in blocks}
        return {f"{p}layers.{i}": x for p, stack in stacks.items() for i, x in enumerate(stack)}

    @property
    def output_norm(self) -> NormConfig | None:
        """The norm after the last layer, if there is one."""
        return self.norm if self.final_norm is True else self.final_norm or None

    @functools.cached_property
    def length_scalings(self) -> tuple[LengthScaling, ...]:
        """The rotary scalings on which `rope_length` bears."""
        scalings = (rope.scaling for branch in self.distinct_branches for rope in branch.ropes)
        return tuple(dict.fromkeys(s for s in scalings if isinstance(s, LengthScaling)))

    @property
    def rope_seq_len(self) -> int | None:
        """The `seq_len` of every rotary table, or None if each sequence goes by its own."""
        return self.rope_length if self.length_scalings else 0

    @property
    def distinct_branches(self) -> list[BranchConfig]:
        """Each resolved branch once, in layer order."""
        layers = dict.fromkeys(self.stack + self.mtp_stack)
        return list(dict.fromkeys(branch for layer in layers for branch in layer.branches))

    def function_fields(self) -> dict[str, Any]:
        return super().function_fields() | {"final_norm": self.output_norm}

    def check_mesh(self, mesh: MeshConfig) -> None:
        """Raise unless this mesh divides the model's heads and experts."""
        for branch in self.distinct_branches:
            branch.check_mesh(mesh)

    def branches(self, kind: type[SomeBranch]) -> Iterator[SomeBranch]:
        """Every branch of one kind, in layer order."""
        return (b for layer in self.stack for b in layer.branches if isinstance(b, kind))

    def branch(self, kind: type[SomeBranch]) -> SomeBranch:
        """The first branch of a kind or, with none in the stack, what a pattern would get."""
        unused = getattr(self, kind.kind, None) or kind()
        return next(self.branches(kind), None) or _resolved(unused, self.hidden_size)

    def with_kernels(self, implementation: Literal["auto", "reference"]) -> Self:
        """A copy with this for every kernel. "reference" is slow, and has every derivative."""
        require(implementation in ("auto", "reference"), 'kernels must be "auto" or "reference"')
        config = self
        for kind in {type(b) for b in self.distinct_branches if hasattr(b, "implementation")}:
            config = config.with_branches(kind, implementation=implementation)
        return config

    def with_branches(self, kind: type[BranchConfig], **changes: object) -> Self:
        """A copy in which every branch of one kind has these fields changed."""
        if self.layers is None:
            current = getattr(self, kind.kind, None)
            return self.replace(**{kind.kind: current.replace(**changes)}) if current else self

        def changed(layer: LayerConfig) -> LayerConfig:
            branches = [b.replace(**changes) if isinstance(b, kind) else b for b in layer.branches]
            return layer.replace(branches=branches)

        return self.replace(layers=[changed(layer) for layer in self.layers])


def _resolved(branch: SomeBranch, hidden_size: int) -> SomeBranch:
    try:
        return branch.resolve(hidden_size)
    except InputError as error:
        raise InputError(f"{branch.kind}: {error}") from None


def _last_block(stack: tuple[LayerConfig, ...]) -> str:
    """The default pattern of multi-token prediction. It has only kinds that the stack has."""
    branches = [branch for layer in stack for branch in layer.branches if branch.kind in SYMBOL_OF]
    last = {branch.mixes_tokens: SYMBOL_OF[branch.kind] for branch in branches}
    attends = any(branch.kind == "attention" for branch in branches)
    return ("*" if attends else last.get(True, "")) + last.get(False, "")
