"""Choosing the Hugging Face family that can express a model."""

import dataclasses
from typing import Any

from jaxmodel.config import ModelConfig, MoEConfig
from jaxmodel.config.compare import differences
from jaxmodel.formats.hf import deepseek, delta, hybrid, mamba, transformer
from jaxmodel.formats.hf.family import Family
from jaxmodel.formats.settings import Settings
from jaxmodel.support.errors import InputError, suggestion

FAMILIES = {
    family.model_type: family
    for module in (transformer, mamba, hybrid, delta, deepseek)
    for family in module.FAMILIES
}
"""In the order of preference for export."""

_LATENT = "attention.latent"


@dataclasses.dataclass(frozen=True)
class Attempt:
    """The result of writing a model's config as one family, and reading it back.

    Attributes:
        config: What `keys` read back as.
        changes: The settings that differ, and that rewriting the weights compensates for.
        obstacles: The differences that prevent the export.
        distance: 0 if the family has the model's layers in their order, and more if not.
    """

    family: Family
    keys: dict[str, Any]
    config: ModelConfig
    changes: tuple[str, ...] = ()
    obstacles: tuple[str, ...] = ()
    distance: int = 0

    @property
    def cost(self) -> tuple[bool, int]:
        """A family that is named for its experts is the last choice for a model without any."""
        dense = not any(self.config.branches(MoEConfig))
        return dense and self.family.model_type.endswith("moe"), len(self.changes)


def attempt(config: ModelConfig, family: Family) -> Attempt:
    kinds = {branch.kind for branch in config.distinct_branches}
    if foreign := sorted(kinds - set(family.names.branches)):
        reason = f"it has no {' or '.join(foreign)} layers"
        return Attempt(family, {}, config, obstacles=(reason,), distance=2 + len(foreign))
    try:
        keys = family.write_config(config)
        read_back = family.read_config(Settings(keys))
    except InputError as error:
        return Attempt(family, {}, config, obstacles=(str(error),), distance=1)
    found = differences(config, read_back)
    return Attempt(
        family,
        keys,
        read_back,
        changes=tuple(d.setting for d in found if d.adaptable),
        obstacles=tuple(str(d) for d in found if not d.adaptable),
        distance=2 * any(d.setting.startswith("layer ") or d.setting == _LATENT for d in found),
    )


def choose_family(config: ModelConfig, family: str | None = None, origin: object = None) -> Attempt:
    """The `family` asked for, else the one it came from, else the one that changes least."""
    if family is not None and family not in FAMILIES:
        raise InputError(f"there is no family {family!r}; {suggestion(family, FAMILIES)}")
    attempts = [attempt(config, FAMILIES[name]) for name in ([family] if family else FAMILIES)]
    if fitting := [a for a in attempts if not a.obstacles]:
        return min(fitting, key=lambda a: (a.family.model_type != origin, *a.cost))
    opening = "this family cannot" if family else "no Hugging Face family can"
    raise InputError(f"{opening} express the model: {_reasons(attempts)}")


def fitting_families(config: ModelConfig) -> tuple[list[str], str | None]:
    """The families that can express the model, the nearest first, or else why none can."""
    attempts = [attempt(config, family) for family in FAMILIES.values()]
    fitting = sorted((a for a in attempts if not a.obstacles), key=lambda a: a.cost)
    if not fitting:
        return [], f"no Hugging Face family: {_reasons(attempts)}"
    return [a.family.model_type for a in fitting], None


def _reasons(attempts: list[Attempt]) -> str:
    """The obstacles of the two nearest families."""
    nearest = sorted(attempts, key=lambda a: (a.distance, len(a.obstacles)))[:2]
    reasons = [
        f"for {a.family.model_type}, {', and '.join(a.obstacles[:3])}"
        for a in nearest
        if a is nearest[0] or a.distance <= 2
    ]
    return "; ".join(reasons)
