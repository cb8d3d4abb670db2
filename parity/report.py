"""The findings of one comparison, and which of them is the cause."""

import dataclasses
import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from parity.metrics import Logits
from parity.taps import depth_order, layer_of

VERSION = 2
ALONE = ("alone", "cached")
"""The checks in which a layer was given JAX's input, so that its error is its own."""


@dataclasses.dataclass(frozen=True)
class Point:
    """One tap point.

    Attributes:
        errors: In each check, that of the token which uses most of its limit. None where
            near-ties or magnified rounding left no token to judge.
        tolerance: The least limit for a layer alone, as `accumulated_tolerance` is in other checks.
        limits: In each check, that token's limit.
    """

    name: str
    errors: dict[str, float | None]
    tolerance: float
    accumulated_tolerance: float
    limits: dict[str, float]

    def limit(self, check: str) -> float:
        return self.limits.get(check, self.least_limit(check))

    def least_limit(self, check: str) -> float:
        return self.tolerance if check in ALONE else self.accumulated_tolerance

    def fails(self, check: str) -> bool:
        return (self.errors.get(check) or 0) > self.limit(check)


@dataclasses.dataclass(frozen=True)
class Routing:
    """How many tokens chose other experts on identical input, and why."""

    name: str
    tokens: int
    near_ties: int
    faults: int


@dataclasses.dataclass(frozen=True)
class Weight:
    """The relative distance between two weights, or between their gradients.

    Where one weight is the other `rounded_to` a type, the distance is what rounding leaves.
    """

    name: str
    error: float | None
    tolerance: float
    detail: str = ""
    rounded_to: str | None = None

    @property
    def fails(self) -> bool:
        return (self.error or 0) > self.tolerance


@dataclasses.dataclass(frozen=True)
class Setting:
    """A setting on which the two models differ. It `fails` if it changes their function."""

    name: str
    reference: object
    candidate: object
    fails: bool = False


class Fault(NamedTuple):
    """A failed check. `name` is a tap point, weight or setting, in `layer` if that is not None."""

    layer: int | None
    name: str
    check: str
    message: str


def _excess(name: str, check: str, what: str, error: float | None, limit: float) -> Fault:
    size = "not finite" if error == math.inf else f"off by {error:.1e} (tolerance {limit:.1e})"
    return Fault(layer_of(name), name, check, f"{what} is {size}")


def _changed(setting: Setting) -> str:
    return f"the setting is {setting.reference!r} in JAX and {setting.candidate!r} in PyTorch"


_WORDING = {
    "alone": "on identical input, its output",
    "cached": "on identical input, its output through the cache",
    "accumulated": "with the error of earlier layers, its output",
    "decoding": "when PyTorch decodes, its output",
    "jax decoding": "when JAX decodes, its output",
    "jax associative": "with JAX's associative scan, its output",
    "jax sequential": "with JAX's sequential scan, its output",
}


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What a comparison found. `str(report)` is the table that the command prints."""

    reference: str
    candidate: str
    shape: tuple[int, int]
    points: list[Point]
    logits: Logits
    experts: list[Routing]
    weights: list[Weight]
    settings: list[Setting]
    gradients: list[Weight]
    notes: list[str]

    @property
    def passed(self) -> bool:
        return self.first_fault is None

    @property
    def first_fault(self) -> Fault | None:
        """The likeliest cause, or None.

        A layer's own failure outranks an error that it may have inherited. Gradients come last,
        and since they flow backwards, the deepest wrong one is named.
        """
        own = [*self._routing_faults(), *self._point_faults(alone=True)]
        own += [
            _excess(w.name, "weights", "the weight", w.error, w.tolerance)
            for w in self.weights
            if w.fails
        ]
        own += [
            Fault(layer_of(s.name), s.name, "settings", _changed(s))
            for s in self.settings
            if s.fails
        ]
        if own:
            return min(own, key=lambda fault: depth_order(fault.name))
        if inherited := next(self._point_faults(alone=False), None):
            return inherited
        if wrong := [gradient for gradient in self.gradients if gradient.fails]:
            last = max(wrong, key=lambda gradient: (depth_order(gradient.name), gradient.error))
            return _excess(last.name, "gradients", "its gradient", last.error, last.tolerance)
        return None

    def _routing_faults(self) -> Iterator[Fault]:
        for routing in self.experts:
            if routing.faults:
                message = (
                    f"on identical input, {routing.faults} of {routing.tokens} tokens chose other "
                    "experts, and not by a near-tie"
                )
                yield Fault(layer_of(routing.name), routing.name, "experts", message)

    def _point_faults(self, *, alone: bool) -> Iterator[Fault]:
        for point in self.points:
            for check, error in point.errors.items():
                if (check in ALONE) == alone and point.fails(check):
                    yield _excess(point.name, check, _WORDING[check], error, point.limit(check))

    @property
    def verdict(self) -> str:
        """One line: PASS, or FAIL and the first fault."""
        if fault := self.first_fault:
            return f"FAIL: the first fault is at {fault.name}: {fault.message}."
        errors = [e for point in self.points for e in point.errors.values()]
        errors += [gradient.error for gradient in self.gradients]
        but = f", but rounding left {errors.count(None)} of {len(errors)} checks unjudged"
        return f"PASS: the two agree{but if None in errors else ''}."

    def to_json(self) -> str:
        """Strict JSON, in which an infinite error is "inf"."""
        fault = self.first_fault
        head = {"version": VERSION, "passed": self.passed, "first_fault": fault and fault._asdict()}
        return json.dumps(_finite(head | dataclasses.asdict(self)), indent=2, allow_nan=False)

    def to_html(self) -> str:
        """One page that loads nothing, with a plot of error by depth."""
        from parity.page import render_page

        return render_page(self)

    def __str__(self) -> str:
        from parity.tables import render_text

        return render_text(self)

    def __repr__(self) -> str:
        return f"<Report {self.verdict}>"


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return "inf" if value == math.inf else value
