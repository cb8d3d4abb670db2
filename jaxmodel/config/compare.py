"""The settings in which two configs differ, and what each difference changes.

Export, resuming a run and parity all compare configs here. An exporter writes its best attempt at
the other format's config, reads it back with the importer, and compares the two. So none keeps a
list of what its format cannot do, and a new field is refused by name until a format learns it.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxmodel.config.base import Config, fields_of
from jaxmodel.config.fields import Effect, Rewrite
from jaxmodel.config.model import LayerConfig, ModelConfig
from jaxmodel.config.rope import LengthScaling, RopeConfig


@dataclasses.dataclass(frozen=True)
class Difference:
    """One setting that differs, such as "attention.rope.base".

    Attributes:
        layers: The layers in which it differs. It is empty for a setting of the whole model.
    """

    setting: str
    ours: Any
    theirs: Any
    effect: Effect = Effect.FUNCTION
    rewrite: Rewrite | None = None
    layers: tuple[int, ...] = ()

    @property
    def adaptable(self) -> bool:
        """Whether other weights give our function under their value; see `formats.adapting`."""
        switch = Rewrite.SWITCH_OFF if self.ours else Rewrite.SWITCH_ON
        return self.rewrite in (switch, Rewrite.EITHER_WAY)

    def __str__(self) -> str:
        return f"{self.setting} is {_shown(self.ours)}, where it has {_shown(self.theirs)}"


def _shown(value: object) -> str:
    if isinstance(value, Config):
        return value.kind or "set"
    if isinstance(value, bool) or value is None:
        return str(value).lower()
    return str(value)


def all_differences(ours: ModelConfig, theirs: ModelConfig) -> list[Difference]:
    """Every setting that differs, however the layers were given.

    Where a layer is of another kind, that is the one difference.
    """
    kinds = [[layer.name for layer in config.stack] for config in (ours, theirs)]
    for index in range(max(map(len, kinds))):
        mine, other = (names[index] if index < len(names) else "absent" for names in kinds)
        if mine != other:
            return [Difference(f"layer {index}", mine, other)]
    pairs: dict[tuple[LayerConfig, LayerConfig], list[int]] = {}
    for index, pair in enumerate(zip(ours.stack, theirs.stack, strict=True)):
        pairs.setdefault(pair, []).append(index)
    comparison = _Comparison(ours.rope_length, theirs.rope_length)
    found = list(comparison.fields(ours, theirs))
    for pair, indices in pairs.items():
        found += (dataclasses.replace(d, layers=tuple(indices)) for d in comparison.layers(*pair))
    if [x.name for x in ours.mtp_stack] == [x.name for x in theirs.mtp_stack]:
        for pair in zip(ours.mtp_stack, theirs.mtp_stack, strict=True):
            found += () if pair in pairs else comparison.layers(*pair)
    found = [_with_window_effect(_with_latent_rewrite(d), ours, theirs) for d in found]
    if comparison.rope_length_matters:
        found = [difference for difference in found if difference.setting != "rope_length"]
        found.append(Difference("rope_length", ours.rope_length, theirs.rope_length))
    return found


def _with_latent_rewrite(found: Difference) -> Difference:
    """Only its norm reads a latent, so scaling the latent's matrix makes up for another epsilon."""
    if found.setting != "attention.latent.norm.eps":
        return found
    return dataclasses.replace(found, rewrite=Rewrite.EITHER_WAY)


def _with_window_effect(found: Difference, ours: ModelConfig, theirs: ModelConfig) -> Difference:
    """A window that spans all of a model's `max_length` is the same as none."""
    if found.setting != "attention.window":
        return found
    pairs = (found.ours, ours.max_length), (found.theirs, theirs.max_length)
    hides = any(window and window < (length or math.inf) for window, length in pairs)
    return found if hides else dataclasses.replace(found, effect=Effect.INDIRECT)


def differences(ours: ModelConfig, theirs: ModelConfig) -> list[Difference]:
    """The settings that differ and change the function, each once."""
    found = (d for d in all_differences(ours, theirs) if d.effect is Effect.FUNCTION)
    return list({difference.setting: difference for difference in found}.values())


def obstacles(ours: ModelConfig, theirs: ModelConfig) -> list[Difference]:
    """The `differences` that no change of weights makes up for."""
    return [difference for difference in differences(ours, theirs) if not difference.adaptable]


def field_differences(ours: Config, theirs: Config) -> list[Difference]:
    """The same for two configs that are not models, such as those of two runs."""
    return list(_Comparison().fields(ours, theirs))


@dataclasses.dataclass
class _Comparison:
    """A walk over two configs, whose rotary tables are pinned to these lengths."""

    our_length: int | None = None
    their_length: int | None = None
    rope_length_matters: bool = False

    def layers(self, ours: LayerConfig, theirs: LayerConfig) -> Iterator[Difference]:
        yield from self.fields(ours, theirs)
        for mine, other in zip(ours.branches, theirs.branches, strict=True):
            yield from self.fields(mine, other, f"{mine.kind}.")

    def fields(
        self, ours: Config, theirs: Config, prefix: str = "", within: Effect = Effect.FUNCTION
    ) -> Iterator[Difference]:
        """`within` is the effect of the field that holds these two configs."""
        functions = self._functions(ours, theirs) if within is Effect.FUNCTION else {}
        for name, field in fields_of(type(ours)).items():
            if field.effect is Effect.LAYERS:
                continue
            if name in functions and not _same_value(*functions[name]):
                (mine, other), effect = functions[name], Effect.FUNCTION
                if isinstance(mine, str):  # A choice is shown as it was given.
                    mine, other = getattr(ours, name), getattr(theirs, name)
            else:
                mine, other = getattr(ours, name), getattr(theirs, name)
                effect = field.effect if within is Effect.FUNCTION else within
                if effect is Effect.FUNCTION:  # One function, spelled in two ways.
                    effect = Effect.INDIRECT
            if isinstance(mine, Config) and type(mine) is type(other):
                yield from self.fields(mine, other, f"{prefix}{name}.", effect)
            elif mine != other:
                yield Difference(prefix + name, mine, other, effect, field.rewrite)

    def _functions(self, ours: Config, theirs: Config) -> dict[str, tuple[Any, Any]]:
        """Both values of each field that can make the two functions differ."""
        mine, other = ours.function_fields(), theirs.function_fields()
        names = [name for name in mine if name in other]
        if isinstance(ours, RopeConfig) and isinstance(theirs, RopeConfig):
            lengths = self.our_length, self.their_length
            if _same_angles(ours, theirs, *lengths):
                names = ["interleaved"]
            elif theirs.scaling and not _same_angles(ours, ours, *lengths):
                self.rope_length_matters = True
        return {name: (mine[name], other[name]) for name in names}


def _same_value(a: object, b: object) -> bool:
    """False for nested configs, since even equal ones may give different rotary tables."""
    if isinstance(a, Config):
        return False
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=1e-12)
    return a == b


def _same_angles(
    ours: RopeConfig, theirs: RopeConfig, our_length: int | None, their_length: int | None
) -> bool:
    """Whether the tables agree to float32's last place at every length, however they are spelled.

    A table is constant up to its original length. From there on it is constant too, or its
    stretch is linear in the length, so two more lengths settle it.
    """
    if ours.width != theirs.width:
        return False
    scalings = (rope.scaling for rope in (ours, theirs))
    originals = [s.original_length for s in scalings if isinstance(s, LengthScaling)]
    for length in (1, *(n for start in originals for n in (start, start + 1, 2 * start + 1))):
        mine: tuple = ours.table(ours.width, our_length or length)
        other: tuple = theirs.table(theirs.width, their_length or length)
        if not all(np.allclose(a, b, rtol=2e-7, atol=0) for a, b in zip(mine, other, strict=True)):
            return False
    return True
