"""RoPE settings, under the keys of both transformers 4 and transformers 5."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from jaxmodel.config import (
    DynamicScaling,
    LinearScaling,
    Llama3Scaling,
    LongRopeScaling,
    ModelConfig,
    RopeConfig,
    YarnScaling,
)
from jaxmodel.config.rope import LengthScaling, Scaling
from jaxmodel.formats.hf.family import Fields
from jaxmodel.formats.hf.rules import attention_head_dim
from jaxmodel.formats.settings import Settings
from jaxmodel.support.errors import require

_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")
_ORIGINAL = "original_max_position_embeddings"
_PARTIAL = "partial_rotary_factor"
_MAX_POSITIONS = "max_position_embeddings"
_MSCALES = ("short_mscale", "long_mscale")  # vLLM reads these, and no `attention_factor`.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rope:
    """The rule for a family's rotary embedding. List it after the rules of attention.

    Attributes:
        partial: The default share of each head that rotates; None where all of it must.
        ignores_partial: transformers replaces a top-level `partial_rotary_factor` by the default.
        interleaved: The family's pairing of channels, or the key that is true by default for it.
        switch: A key that must be "rope" for there to be any rotation.
        phi3: Only longrope is allowed, it has older names, and the original length has a default.
        phimoe: Only longrope is allowed, and each of its lists has a magnitude of its own.
        no_effect: Rotary keys that change nothing for text.
    """

    theta: float = 10000.0
    partial: float | None = None
    ignores_partial: bool = False
    interleaved: bool | str = False
    switch: str | None = None
    phi3: bool = False
    phimoe: bool = False
    no_effect: tuple[str, ...] = ()

    def read(self, settings: Settings, fields: Fields) -> Fields:
        settings.ignore("rope_theta", "rope_scaling", "rope_parameters", _PARTIAL, _ORIGINAL)
        if self.switch and settings.choice(self.switch, ("rope", "nope"), "nope") == "nope":
            return {"attention.rope": None}
        rope = settings.child("rope_scaling" if settings.raw("rope_scaling") else "rope_parameters")
        base = rope.number("rope_theta", settings.number("rope_theta", self.theta))
        top = None if self.ignores_partial else settings.number(_PARTIAL, self.partial or 1.0)
        share = rope.number(_PARTIAL, top or self.partial)
        if share != 1 and self.partial is None:
            (rope if _PARTIAL in rope else settings).refuse(
                _PARTIAL, "in this family, rotating part"
            )
        head_dim = attention_head_dim(fields)
        scaling = self._read_scaling(settings, rope, fields["max_length"])
        rope.ignore(*self.no_effect)
        if unknown := rope.unknown():
            rope.refuse(unknown[0].partition(".")[2], "this rotary setting")
        interleaved = self.interleaved
        if isinstance(interleaved, str):
            interleaved = settings.flag(interleaved, True)
        read: Fields = {
            "attention.rope.base": base,
            "attention.rope.width": None if share == 1 else int(head_dim * share),
            "attention.rope.interleaved": interleaved,
            "attention.rope.scaling": scaling,
        }
        if isinstance(scaling, YarnScaling) and "attention.latent.rope_dim" in fields:
            gain = scaling.gain(scaling.factor, rope.number("mscale_all_dim", 0, zero=True))
            read["attention.scale"] = gain**2 * fields["attention.head_dim"] ** -0.5
        if isinstance(scaling, DynamicScaling):
            read["max_length"] = _dynamic_max_length(settings, scaling.original_length)
        return read

    def _read_scaling(
        self, settings: Settings, rope: Settings, max_positions: int
    ) -> Scaling | None:
        names: tuple[str, ...] = ("default", "longrope", "su", "yarn") if self.phi3 else _TYPES
        names = ("default", "longrope") if self.phimoe else names
        kind = rope.choice(rope.spelled("rope_type", "type"), names, "default")
        original = rope.length(_ORIGINAL, max_positions)
        original = settings.length(_ORIGINAL, 4096 if self.phi3 else original)
        if kind == "default":
            rope.only("factor", 1, what="a factor without a rope_type")
            return None
        if kind == "linear":
            return LinearScaling(factor=rope.number("factor"))
        if kind == "dynamic":
            return DynamicScaling(factor=rope.number("factor"), original_length=max_positions)
        if kind == "llama3":
            return Llama3Scaling(
                factor=rope.number("factor"),
                low_freq_factor=rope.number("low_freq_factor"),
                high_freq_factor=rope.number("high_freq_factor"),
                original_length=original,
            )
        factor = rope.number("factor", max_positions / original)
        if kind == "yarn" and not self.phi3:
            return _read_yarn(rope, factor, original)
        magnitude = rope.number(
            "attention_factor", LongRopeScaling.gain(factor * original, original)
        )
        short, long = (rope.number(key, None if self.phimoe else magnitude) for key in _MSCALES)
        for key, given in zip(_MSCALES, (short, long), strict=True):
            if not self.phimoe and not math.isclose(given, magnitude):
                rope.refuse(key, f"a magnitude other than transformers' {magnitude:g}")
        return LongRopeScaling(
            long_factors=rope.numbers("long_factor"),
            short_factors=rope.numbers("short_factor"),
            original_length=original,
            long_magnitude=long if self.phimoe else magnitude,
            short_magnitude=short if self.phimoe else magnitude,
        )

    def write(self, fields: Fields) -> dict[str, Any]:
        rope: RopeConfig | None = fields.get("attention.rope")
        keys: dict[str, Any] = {self.switch: "rope" if rope else "nope"} if self.switch else {}
        if rope is None:
            return keys
        head_dim, length = fields["attention.head_dim"], fields["rope_length"]
        max_positions = fields["max_length"]
        if isinstance(rope.scaling, LengthScaling):
            keys[_MAX_POSITIONS] = max_positions = _max_positions(
                rope.scaling, length, max_positions
            )
        if isinstance(self.interleaved, str):
            keys[self.interleaved] = rope.interleaved
        scaling = _scaling_keys(rope, length, max_positions, self.phimoe)
        if isinstance(rope.scaling, YarnScaling) and fields["attention.latent"]:
            scaling |= _mscale_keys(rope.scaling, fields["attention"].score_scale * head_dim**0.5)
        if scaling["rope_type"] == "longrope":
            keys[_ORIGINAL] = scaling[_ORIGINAL]  # transformers 4 looks for it only here.
        if self.phi3:
            require(
                scaling["rope_type"] in ("default", "longrope"),
                f"attention.rope.scaling is {scaling['rope_type']}, where it has only longrope",
            )
            require(
                not rope.scaling or head_dim * fields["attention.heads"] == fields["hidden_size"],
                f"attention.head_dim is {head_dim}, where with longrope it has hidden_size / heads",
            )
            keys.setdefault(_ORIGINAL, max_positions or 4096)
        shared = {"rope_theta": scaling.pop("rope_theta", rope.base)}
        if self.partial is not None:
            # transformers rounds head_dim * share down, which could lose a channel.
            share = rope.width / head_dim
            shared[_PARTIAL] = share if int(head_dim * share) == rope.width else share + 1e-9
        keys |= shared | {"rope_parameters": scaling | shared}
        if self.phi3 and scaling["rope_type"] == "longrope" and "attention_factor" not in scaling:
            # Phi-3 in transformers 4 refuses any other key.
            lists = {key: scaling[key] for key in ("short_factor", "long_factor")}
            keys["rope_scaling"] = {"type": "longrope"} | lists
        elif scaling["rope_type"] != "default":
            keys["rope_scaling"] = scaling | shared | {"type": scaling["rope_type"]}
        return keys


def rope_notices(config: ModelConfig, family: str) -> Iterator[str]:
    """The notices for exporting this model's rotary scaling as this family."""
    length = config.rope_length
    for scaling in config.length_scalings:
        if not isinstance(scaling, LongRopeScaling):
            continue
        positions = _max_positions(scaling, length, config.max_length)
        keys = _longrope_keys(scaling, length, positions, family == "phimoe")
        if family == "phimoe" and not length and scaling.long_factors != scaling.short_factors:
            yield "transformers 5 never applies the long factors of a phimoe"
        if family == "phi3" and "attention_factor" in keys:
            yield "this phi3 needs transformers 5: transformers 4 refuses its longrope magnitude"
        if length and scaling.long_factors != scaling.short_factors:
            kept = "long" if length > scaling.original_length else "short"
            yield (
                f"rope_length = {length} pins longrope's {kept} factors, so the export has them in "
                "both lists; to keep the two, make it null in a native folder's config.json"
            )


def _dynamic_max_length(settings: Settings, original: int) -> int | None:
    """`max_length` under dynamic scaling, for which `max_position_embeddings` is no limit.

    Only a window in a family without them sets one: beyond it, transformers' cache would differ.
    """
    if settings.raw("sliding_window") is None or not settings.raw("use_sliding_window", True):
        return None
    return max(settings.length("sliding_window"), original)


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


def _mscale_keys(yarn: YarnScaling, boost: float) -> dict[str, float]:
    """Yarn's two magnitudes in latent attention, whose scores are `boost` times the usual."""
    if yarn.factor <= 1:
        return {}
    gains = (yarn.magnitude or yarn.gain(yarn.factor)) * boost**0.5, boost**0.5
    mscale, all_dim = (round((g - 1) / (yarn.gain(yarn.factor) - 1), 13) for g in gains)
    return {"mscale": mscale, "mscale_all_dim": abs(all_dim)} if min(mscale, all_dim) >= 0 else {}


def _max_positions(scaling: LengthScaling, length: int | None, limit: int | None) -> int:
    """`max_position_embeddings`: where dynamic scaling starts, or else how far the model goes."""
    original = scaling.original_length
    if isinstance(scaling, DynamicScaling):
        return (limit or max(length, original)) if length else original
    return limit or max(length or original, round(original * max(scaling.long_factors)))


def _scaling_keys(
    rope: RopeConfig, length: int | None, max_positions: int, two_magnitudes: bool
) -> dict[str, Any]:
    """The scaling's keys. Given a `length`, they make every input use that length's table."""
    scaling = rope.scaling
    keys: dict[str, Any] = {"rope_type": scaling.kind if scaling else "default"}
    match scaling:
        case DynamicScaling() if length and length <= scaling.original_length:
            return {"rope_type": "default"}
        case DynamicScaling() if length:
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
            keys |= _longrope_keys(scaling, length, max_positions, two_magnitudes)
    return keys


def _longrope_keys(
    scaling: LongRopeScaling, length: int | None, max_positions: int, two_magnitudes: bool
) -> dict[str, Any]:
    original = scaling.original_length
    short = scaling.short_factors, scaling.short_magnitude
    long = scaling.long_factors, scaling.long_magnitude
    if length:
        short = long = long if length > original else short
    keys = {"short_factor": list(short[0]), "long_factor": list(long[0]), _ORIGINAL: original}
    if two_magnitudes:
        return keys | dict(zip(_MSCALES, (short[1], long[1]), strict=True))
    require(
        short[1] == long[1],
        f"longrope has the magnitudes {short[1]:g} and {long[1]:g}, where it has one for both "
        "lists (--rope-length pins one list)",
    )
    if not math.isclose(long[1], scaling.gain(max_positions, original), rel_tol=1e-12):
        keys |= dict.fromkeys(("attention_factor", *_MSCALES), long[1])
    return keys
