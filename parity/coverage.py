"""What follows when a candidate shows only some of the tap points."""

from collections.abc import Collection
from typing import NamedTuple

from jaxmodel.config import ModelConfig
from parity.taps import branch_taps, tap_points


class Gap(NamedTuple):
    """What ran before a tap point without being compared.

    Attributes:
        names: The layers, embedding or norm between the last compared tap point and this one.
        layers: How many layers ran since the residual last had JAX's value. They add their rounding
            to this tap point even in an isolated check.
    """

    names: list[str]
    layers: int


def gaps(config: ModelConfig, compared: Collection[str], start: str | None) -> dict[str, Gap]:
    """The gap before each compared tap point, for a candidate that begins at `start`'s input."""
    branches, taps = branch_taps(config), list(tap_points(config))
    names = [tap.name for tap in taps]
    first = min(i for i, name in enumerate(names) if f"{name}.".startswith(f"{start or names[0]}."))
    found: dict[str, Gap] = {}
    skipped: list[str] = []
    layers = 0
    for name in names[first:]:
        if name in compared:
            found[name], skipped = Gap(skipped, layers), []
        if name in branches:
            continue
        own = [branch for branch in branches if branch.rpartition(".")[0] == name]
        if name in compared:
            layers = 0
        else:
            skipped = [*skipped, name]
            layers += any(branch not in compared for branch in own)
    return found
