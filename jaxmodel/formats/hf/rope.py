"""Rotary settings, in transformers 4's spelling and in 5's."""

import dataclasses
from typing import Any

from jaxmodel.config import (
    DynamicScaling,
    LinearScaling,
    Llama3Scaling,
    LongRopeScaling,
    RopeConfig,
    YarnScaling,
)
from jaxmodel.config._base import require
from jaxmodel.config.rope import Scaling
from jaxmodel.formats.hf.family import Fields
from jaxmodel.formats.settings import Settings

_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")
_ORIGINAL = "original_max_position_embeddings"
_PARTIAL = "partial_rotary_factor"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rope:
    """The rule for a family's rotary embedding. It follows the rules of attention.

    Attributes:
        partial: The default share of each head that rotates; None where all of it must.
        pinned: transformers overrides a top-level `partial_rotary_factor` with the default.
        switch: A key that must be "rope" for there to be any rotation.
        phi3: Only longrope is allowed, it has older names, and the original length has a default.
    """

    theta: float = 10000.0
    partial: float | None = None
    pinned: bool = False
    interleaved: bool = False
    switch: str | None = None
    phi3: bool = False

    def read(self, settings: Settings, fields: Fields) -> Fields:
        settings.ignore("rope_theta", "rope_scaling", "rope_parameters", _PARTIAL, _ORIGINAL)
        if self.switch and settings.choice(self.switch, ("rope", "nope"), "nope") == "nope":
            return {"attention.rope": None}
        rope = settings.child("rope_scaling" if settings.raw("rope_scaling") else "rope_parameters")
        base = rope.number("rope_theta", settings.number("rope_theta", self.theta))
        top = None if self.pinned else settings.number(_PARTIAL, self.partial or 1.0)
        share = rope.number(_PARTIAL, top or self.partial)
        if share != 1 and self.partial is None:
            (rope if _PARTIAL in rope else settings).refuse(
                _PARTIAL, "in this family, rotating part"
            )
        head_dim = (
            fields["attention.head_dim"] or fields["hidden_size"] // fields["attention.heads"]
        )
        scaling = self._read_scaling(settings, rope, fields["max_length"])
        if unknown := rope.unknown():
            rope.refuse(unknown[0].partition(".")[2], "this rotary setting")
        read: Fields = {
            "attention.rope.base": base,
            "attention.rope.width": None if share == 1 else int(head_dim * share),
            "attention.rope.interleaved": self.interleaved,
            "attention.rope.scaling": scaling,
        }
        if isinstance(scaling, LongRopeScaling):
            # transformers chooses by each input's length. Ours is fixed, so follow short inputs.
            read["rope_length"] = length = scaling.original_length
            if scaling.long_factors != scaling.short_factors:
                settings.notes.append(
                    f"longrope uses its short factors, as transformers does up to {length} tokens; "
                    "for longer texts, load the model with a larger rope_length"
                )
        return read

    def _read_scaling(self, settings: Settings, rope: Settings, longest: int) -> Scaling | None:
        names = ("default", "longrope", "su", "yarn") if self.phi3 else _TYPES
        kind = rope.choice(rope.spelled("rope_type", "type"), names, "default")
        original = rope.length(_ORIGINAL, longest)
        original = settings.length(_ORIGINAL, 4096 if self.phi3 else original)
        if kind == "default":
            rope.only("factor", 1, what="a factor without a rope_type")
            return None
        if kind == "linear":
            return LinearScaling(factor=rope.number("factor"))
        if kind == "dynamic":
            return DynamicScaling(factor=rope.number("factor"), original_length=longest)
        if kind == "llama3":
            return Llama3Scaling(
                factor=rope.number("factor"),
                low_freq_factor=rope.number("low_freq_factor"),
                high_freq_factor=rope.number("high_freq_factor"),
                original_length=original,
            )
        factor = rope.number("factor", longest / original)
        if kind == "yarn" and not self.phi3:
            return _read_yarn(rope, factor, original)
        magnitude = rope.number(
            "attention_factor", LongRopeScaling.gain(factor * original, original)
        )
        return LongRopeScaling(
            long_factors=rope.numbers("long_factor"),
            short_factors=rope.numbers("short_factor"),
            original_length=original,
            long_magnitude=magnitude,
            short_magnitude=magnitude,
        )

    def write(self, fields: Fields) -> dict[str, Any]:
        rope: RopeConfig | None = fields.get("attention.rope")
        keys: dict[str, Any] = {self.switch: "rope" if rope else "nope"} if self.switch else {}
        if rope is None:
            return keys
        head_dim, length = fields["attention.head_dim"], fields["rope_length"]
        scaling = _scaling_keys(rope, length or fields["max_length"] or 0)
        if self.phi3:
            require(
                scaling["rope_type"] in ("default", "longrope"),
                f"attention.rope.scaling is {scaling['rope_type']}, where it has only longrope",
            )
            require(
                not rope.scaling or head_dim * fields["attention.heads"] == fields["hidden_size"],
                f"attention.head_dim is {head_dim}, where with longrope it has hidden_size / heads",
            )
            keys[_ORIGINAL] = scaling.get(_ORIGINAL, fields["max_length"] or 4096)
        if isinstance(rope.scaling, DynamicScaling) and scaling["rope_type"] == "dynamic":
            keys["max_position_embeddings"] = rope.scaling.original_length
        shared = {"rope_theta": scaling.pop("rope_theta", rope.base)}
        if self.partial is not None:
            # They round the product down, so a share that falls just short would lose a channel.
            share = rope.width / head_dim
            shared[_PARTIAL] = share if int(head_dim * share) == rope.width else share + 1e-9
        keys |= shared | {"rope_parameters": scaling | shared}
        if scaling["rope_type"] != "default":
            keys["rope_scaling"] = scaling | shared | {"type": scaling["rope_type"]}
        return keys


def _read_yarn(rope: Settings, factor: float, original: int) -> YarnScaling:
    rope.ignore("finetuned")
    upper, lower = (rope.number(key, 0, zero=True) for key in ("mscale", "mscale_all_dim"))
    magnitude = None
    if upper and lower:
        magnitude = YarnScaling.gain(factor, upper) / YarnScaling.gain(factor, lower)
    if rope.raw("attention_factor") is not None:
        magnitude = rope.number("attention_factor")
    return YarnScaling(
        factor=factor,
        original_length=original,
        beta_fast=rope.number("beta_fast", 0, zero=True) or 32.0,
        beta_slow=rope.number("beta_slow", 0, zero=True) or 1.0,
        magnitude=magnitude,
        truncate=rope.flag("truncate", True),
    )


def _scaling_keys(rope: RopeConfig, length: int) -> dict[str, Any]:
    """The scaling as it acts at our fixed `length`. transformers would choose by each input's."""
    scaling = rope.scaling
    keys: dict[str, Any] = {"rope_type": scaling.kind if scaling else "default"}
    match scaling:
        case DynamicScaling() if length > scaling.original_length:
            frequencies, _ = scaling.table(rope.base, rope.width, length)
            base = float(frequencies[1] ** (-rope.width / 2)) if rope.width > 2 else rope.base
            return {"rope_type": "default", "rope_theta": base}
        case LinearScaling() | DynamicScaling():
            keys["factor"] = scaling.factor
        case Llama3Scaling():
            for name in ("factor", "low_freq_factor", "high_freq_factor"):
                keys[name] = getattr(scaling, name)
            keys[_ORIGINAL] = scaling.original_length
        case YarnScaling():
            for name in ("factor", "beta_fast", "beta_slow", "truncate"):
                keys[name] = getattr(scaling, name)
            keys["attention_factor"] = scaling.magnitude or scaling.gain(scaling.factor)
            keys[_ORIGINAL] = scaling.original_length
        case LongRopeScaling():
            long = length > scaling.original_length
            keys["long_factor"] = list(scaling.long_factors)
            keys["short_factor"] = list(scaling.long_factors if long else scaling.short_factors)
            keys["attention_factor"] = scaling.long_magnitude if long else scaling.short_magnitude
            keys[_ORIGINAL] = scaling.original_length
    return keys
