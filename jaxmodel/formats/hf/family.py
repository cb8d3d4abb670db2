"""A Hugging Face `model_type`: rules between its config and ours, and its tensors' names."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol

from jaxmodel.config import AttentionConfig, LayerConfig, ModelConfig
from jaxmodel.config.base import Config
from jaxmodel.config.branches import KINDS
from jaxmodel.config.patterns import SYMBOL_OF, SYMBOLS
from jaxmodel.formats.namemap import Link, NameMap, norm, under
from jaxmodel.formats.settings import Settings

Fields = dict[str, Any]
"""A flattened `ModelConfig`, such as {"norm.eps": 1e-5, "attention.heads": 8}.

Each kind of branch has one set of values, and "layers" lists the layers' names, such as "mlp" or
"mamba2+attention". "windows" has the window of each attention layer in turn.
"""

BranchNames = Callable[[Any], list[Link]]
"""Gives a branch's tensor names, relative to its layer, from its config."""

HEAD = "lm_head.weight"


class Rule(Protocol):
    """Converts some settings in both directions. "Their keys" are those of `config.json`."""

    def read(self, settings: Settings, fields: Fields) -> Fields:
        """Our fields from their keys. `fields` holds what earlier rules have read."""

    def write(self, fields: Fields) -> dict[str, Any]:
        """Their keys from our fields, as a best effort. Export checks them by reading back."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class MTPNames:
    """Where a family keeps its blocks of multi-token prediction.

    Attributes:
        count_key: The key of `config.json` that counts them.
        root: What begins the names of their layers, which are numbered from 0. None means that
            they go on from the model's own layers.
        inputs: The norms of the embedding and of the hidden state, and the projection of both.
        at_top: Those and the final norm lie under "mtp.", not in the first and the last layer.
        copies: The names under which a block repeats the embedding and the head.
    """

    count_key: str = "num_nextn_predict_layers"
    root: str | None = None
    inputs: tuple[str, str, str] = ("enorm", "hnorm", "eh_proj")
    final_norm: str
    at_top: bool = False
    copies: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class TensorNames:
    """Where a family keeps its tensors.

    Attributes:
        norms: The norm before each of our layers within one of their blocks.
        branches: The names of each kind of branch, as on the hub.
        fused_experts: The experts' names in transformers 5's own state dict.
    """

    branches: Mapping[str, BranchNames]
    fused_experts: BranchNames | None = None
    mtp: MTPNames | None = None
    root: str = "model."
    embedding: str = "embed_tokens"
    final_norm: str = "norm"
    norms: tuple[str, ...] = ("input_layernorm", "post_attention_layernorm")

    @property
    def embedding_key(self) -> str:
        return f"{self.root}{self.embedding}.weight"

    def map(self, config: ModelConfig, *, fused: Collection[str] = ()) -> NameMap:
        """`fused` has the blocks, such as "model.layers.3.", whose experts are stacked."""
        blocks = [f"{self.root}layers.{i}." for i in range(self._blocks(config.stack))]
        links = [Link(self.embedding_key, "embedding"), *self._layers(config.stack, blocks, fused)]
        links += norm(self.root + self.final_norm, "final_norm")
        links += [Link(HEAD, "head"), Link("lm_head.bias", "head_bias")]
        for index in range(config.mtp.blocks if config.mtp else 0):
            links += under(f"mtp.{index}.", "", self._mtp(config, index, fused))
        return NameMap(config, links)

    def mtp_blocks(self, config: ModelConfig, index: int) -> list[str]:
        """What begins the names of each of their blocks within one depth of prediction."""
        assert self.mtp
        count, root = self._blocks(config.mtp_stack), self.mtp.root
        first = index * count + (0 if root else self._blocks(config.stack))
        return [f"{root or self.root + 'layers.'}{first + i}." for i in range(count)]

    def _blocks(self, layers: Sequence[LayerConfig]) -> int:
        return -(-len(layers) // len(self.norms))

    def _layers(
        self, layers: Sequence[LayerConfig], blocks: list[str], fused: Collection[str]
    ) -> Iterator[Link]:
        for index, layer in enumerate(layers):
            block, position = divmod(index, len(self.norms))
            links = norm(self.norms[position], "norm")
            for branch in layer.branches:
                stacked = blocks[block] in fused and branch.kind == "moe"
                names = (stacked and self.fused_experts) or self.branches[branch.kind]
                links += under(f"{branch.kind}.", "", names(branch))
            yield from under(f"layers.{index}.", blocks[block], links)

    def _mtp(self, config: ModelConfig, index: int, fused: Collection[str]) -> Iterator[Link]:
        assert self.mtp
        blocks, (embedding, hidden, projection) = self.mtp_blocks(config, index), self.mtp.inputs
        first, last = ("mtp.", "mtp.") if self.mtp.at_top else (blocks[0], blocks[-1])
        yield from norm(first + embedding, "embedding_norm") + norm(first + hidden, "hidden_norm")
        yield Link(f"{first}{projection}.weight", ("embedding_proj", "hidden_proj"), on_inputs=True)
        yield from self._layers(config.mtp_stack, blocks, fused)
        yield from norm(last + self.mtp.final_norm, "final_norm")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """One `model_type`.

    Attributes:
        fixed: Our fields that the family hard-codes, where they are not our defaults.
        no_effect: Keys found in its files that change nothing that transformers computes.
        wrapped: Its type is that of a model with a vision tower. The text model alone, which is
            what is read and written, has the type with "_text" after it.
    """

    model_type: str
    architecture: str
    rules: tuple[Rule, ...]
    names: TensorNames
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    no_effect: tuple[str, ...] = ()
    wrapped: bool = False

    def read_config(self, settings: Settings) -> ModelConfig:
        fields = dict(self.fixed)
        for rule in self.rules:
            fields |= rule.read(settings, fields)
        settings.ignore(*self.no_effect)
        return _build(fields)

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        fields = _flatten(config)
        keys: dict[str, Any] = {"architectures": [self.architecture], "model_type": self.model_type}
        keys["model_type"] += "_text" * self.wrapped
        for rule in self.rules:
            keys |= rule.write(fields)
        return keys


def _flatten(config: ModelConfig) -> Fields:
    def walk(prefix: str, part: Config) -> Iterator[tuple[str, Any]]:
        for field in dataclasses.fields(part):
            value = getattr(part, field.name)
            if prefix or field.name not in KINDS:
                yield prefix + field.name, value
                if isinstance(value, Config):
                    yield from walk(f"{prefix}{field.name}.", value)

    fields = dict(walk("", config))
    for layer in reversed(dict.fromkeys(config.stack + config.mtp_stack)):
        for branch in layer.branches:
            fields |= {branch.kind: branch, **dict(walk(f"{branch.kind}.", branch))}
    windows = [attention.window for attention in config.branches(AttentionConfig)]
    return fields | {"layers": [layer.name for layer in config.stack], "windows": windows}


def _build(fields: Fields) -> ModelConfig:
    nested: dict[str, Any] = {}
    for path, value in fields.items():
        *parents, name = path.split(".")
        table = nested
        for parent in parents:
            table = table.setdefault(parent, {})
        table[name] = value
    names, windows = nested.pop("layers"), nested.pop("windows", None) or [None]
    branches = {kind: {"kind": kind, **nested.pop(kind, {})} for kind in KINDS}
    if set(names) <= set(SYMBOL_OF) and len(set(windows)) == 1:
        branches["attention"]["window"] = windows[0]
        ahead = [SYMBOLS[symbol] for symbol in nested.get("mtp", {}).get("pattern", "")]
        used = {name: branches[name] for name in names + ahead}
        pattern = "".join(SYMBOL_OF[name] for name in names)
        return ModelConfig.from_dict({"pattern": pattern, **used, **nested})

    @functools.cache
    def layer(name: str, window: int | None) -> LayerConfig:
        own = branches | {"attention": branches["attention"] | {"window": window}}
        chosen = [own[kind] for kind in name.split("+")]
        return LayerConfig.from_dict({"branches": chosen, "shared_norm": "+" in name})

    each = itertools.cycle(windows)
    layers = [layer(name, next(each) if "attention" in name else None) for name in names]
    return ModelConfig.from_dict({"layers": layers, **nested})
