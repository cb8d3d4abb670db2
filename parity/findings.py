"""The findings of one comparison, and which of them is the cause."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from parity.metrics import Logits
from parity.taps import depth_order, layer_of

ISOLATED_CHECKS = ("alone", "cached", "padded", "padded cached", "packed")
"""The checks in which a layer was given JAX's input, so that its error is its own."""


@dataclasses.dataclass(frozen=True)
class TapResult:
    """The errors at one tap point.

    Attributes:
        errors: By check, the error of the token that is nearest to its limit, or furthest over
            it. None where near-ties or magnified rounding left no token to judge.
        tolerance: The fixed limit in `ISOLATED_CHECKS`. A measured limit can only be higher.
        accumulated_tolerance: The same in the other checks.
        limits: By check, that token's limit. It has every check that needs this tap point.
        unchecked: What ran between the last compared tap point and this one. A failure here may
            have its cause there.
    """

    name: str
    errors: dict[str, float | None]
    tolerance: float
    accumulated_tolerance: float
    limits: dict[str, float]
    unchecked: list[str] = dataclasses.field(default_factory=list)

    @property
    def missing(self) -> list[str]:
        """The checks that need this tap point, and in which a side gave no output for it."""
        return [check for check in self.limits if check not in self.errors]

    def limit(self, check: str) -> float:
        return self.limits.get(check, self.fixed_limit(check))

    def fixed_limit(self, check: str) -> float:
        return self.tolerance if check in ISOLATED_CHECKS else self.accumulated_tolerance

    def fails(self, check: str) -> bool:
        return (self.errors.get(check) or 0) > self.limit(check)


@dataclasses.dataclass(frozen=True)
class RoutingResult:
    """How many tokens chose other experts on identical input, and why."""

    name: str
    tokens: int
    near_ties: int
    faults: int


@dataclasses.dataclass(frozen=True)
class WeightDifference:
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
class SettingDifference:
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


def _over_limit(name: str, check: str, what: str, error: float | None, limit: float) -> Fault:
    size = "not finite" if error == math.inf else f"off by {error:.1e} (tolerance {limit:.1e})"
    return Fault(layer_of(name), name, check, f"{what} is {size}")


def _setting_message(setting: SettingDifference) -> str:
    return f"the setting is {setting.reference!r} in JAX and {setting.candidate!r} in PyTorch"


_CHECK_DESCRIPTIONS = {
    "alone": "its output",
    "cached": "its output through the cache",
    "padded": "its output with padding",
    "padded cached": "its output with padding through the cache",
    "packed": "its output with packed documents",
    "padded accumulated": "with padding and the error of earlier layers, its output",
    "packed accumulated": "with packed documents and the error of earlier layers, its output",
    "accumulated": "with the error of earlier layers, its output",
    "decoding": "when PyTorch decodes, its output",
    "jax decoding": "when JAX decodes, its output",
    "jax associative": "with JAX's associative scan, its output",
    "jax sequential": "with JAX's sequential scan, its output",
}


def _point_fault(point: TapResult, check: str) -> Fault:
    what, before = _CHECK_DESCRIPTIONS[check], point.unchecked
    if check in ISOLATED_CHECKS and not before:
        what = f"on identical input, {what}"
    fault = _over_limit(point.name, check, what, point.errors[check], point.limit(check))
    if not before:
        return fault
    span = f"{before[0]} to {before[-1]}" if len(before) > 2 else " or ".join(before)
    return fault._replace(message=f"{fault.message}; the cause is here or in {span} (not compared)")


@dataclasses.dataclass(frozen=True, repr=False)
class Findings:
    """What a comparison found. `Report` adds the ways to show it.

    Attributes:
        points: The tap points that were compared, and `not_compared` the names of the others.
        logits: None if the candidate showed none.
        inputs: The runs that the candidate was given, of "plain", "padded" and "packed".
        not_given: The other runs that JAX made, each with the reason.
        weights_compared: False for a port, whose weights and settings show only in its outputs.
    """

    reference: str
    candidate: str
    shape: tuple[int, int]
    points: list[TapResult]
    logits: Logits | None
    experts: list[RoutingResult]
    weights: list[WeightDifference]
    settings: list[SettingDifference]
    gradients: list[WeightDifference]
    notes: list[str]
    not_compared: list[str] = dataclasses.field(default_factory=list)
    inputs: list[str] = dataclasses.field(default_factory=list)
    not_given: dict[str, str] = dataclasses.field(default_factory=dict)
    weights_compared: bool = True

    @property
    def passed(self) -> bool:
        return self.first_fault is None

    @property
    def first_fault(self) -> Fault | None:
        """The likeliest cause, or None.

        A layer's own failure outranks an error that it may have inherited. Gradients come next,
        and since they flow backwards, the deepest wrong one is named. With no other fault, a tap
        point that gave no output is one, and so is having judged nothing.
        """
        own = [*self._routing_faults(), *self._point_faults(alone=True)]
        own += [
            _over_limit(w.name, "weights", "the weight", w.error, w.tolerance)
            for w in self.weights
            if w.fails
        ]
        own += [
            Fault(layer_of(s.name), s.name, "settings", _setting_message(s))
            for s in self.settings
            if s.fails
        ]
        if own:
            return min(own, key=lambda fault: depth_order(fault.name))
        if inherited := next(self._point_faults(alone=False), None):
            return inherited
        if wrong := [gradient for gradient in self.gradients if gradient.fails]:
            last = max(wrong, key=lambda gradient: (depth_order(gradient.name), gradient.error))
            return _over_limit(last.name, "gradients", "its gradient", last.error, last.tolerance)
        for point in self.points:
            if point.missing:
                message = "its output was not captured, so it was not compared"
                return Fault(layer_of(point.name), point.name, point.missing[0], message)
        if all(error is None for point in self.points for error in point.errors.values()):
            name = self.points[0].name if self.points else "embedding"
            return Fault(layer_of(name), name, "coverage", "no token was judged, here or elsewhere")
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
            for check in point.errors:
                if (check in ISOLATED_CHECKS) == alone and point.fails(check):
                    yield _point_fault(point, check)

    @property
    def verdict(self) -> str:
        """One line: PASS, or FAIL and the first fault."""
        if fault := self.first_fault:
            return f"FAIL: the first fault is at {fault.name}: {fault.message}."
        errors = [e for point in self.points for e in point.errors.values()]
        errors += [gradient.error for gradient in self.gradients]
        but = f", but rounding left {errors.count(None)} of {len(errors)} checks unjudged"
        total = len(self.points) + len(self.not_compared)
        where = f" at {len(self.points)} of {total} tap points" if self.not_compared else ""
        without = f"; not run {' or '.join(self.not_given)}" if self.not_given else ""
        return f"PASS: the two agree{where}{but if None in errors else ''}{without}."
