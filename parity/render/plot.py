"""The geometry of the plot of error by depth. The page's template draws it as SVG."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from parity.findings import Findings, TapResult
from parity.taps import layer_of

WIDTH, HEIGHT = 920, 340
LEFT, RIGHT, TOP, BOTTOM = 56, 900, 16, 296
_LOWEST, _HIGHEST = -9, 3  # Powers of ten. Zero is drawn at the bottom, and infinity at the top.
_MOST_LABELS = 16
_CHECKS = ("accumulated", "alone", "padded", "packed", "padded accumulated", "packed accumulated")


class Dot(NamedTuple):
    x: float
    y: float
    label: str
    fails: bool


@dataclasses.dataclass(frozen=True)
class Plot:
    """`series` and `limits` are by check. `fault` is the x of the first fault."""

    series: dict[str, list[Dot]]
    limits: dict[str, list[tuple[float, float]]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    fault: float | None


def _label(name: str) -> str:
    layer = layer_of(name)
    return (
        {"embedding": "embed", "final_norm": "norm"}.get(name, name)
        if layer is None
        else str(layer)
    )


def _worst(points: Sequence[TapResult], check: str) -> TapResult | None:
    judged = [point for point in points if point.errors.get(check) is not None]
    return max(
        judged, key=lambda point: (point.errors[check] or 0) / point.limit(check), default=None
    )


def error_by_depth(report: Findings) -> Plot:
    """One x position for each layer, which shows the worst of its tap points."""
    ran = {check for point in report.points for check in point.limits}
    checks = [check for check in _CHECKS if check in ran]
    by_layer = {k: list(v) for k, v in itertools.groupby(report.points, lambda p: _label(p.name))}
    step = (RIGHT - LEFT) / len(by_layer)
    xs = {label: round(LEFT + step * (i + 0.5), 1) for i, label in enumerate(by_layer)}

    values = [v for p in report.points for c in checks for v in (p.errors.get(c), p.limit(c))]
    powers = [math.log10(value) for value in values if value and value < math.inf]
    low = min(max(math.floor(min(powers) - 0.3), _LOWEST), _HIGHEST - 1)
    high = max(min(math.ceil(max(powers) + 0.3), _HIGHEST), low + 1)

    def y(value: float) -> float:
        power = min(max(math.log10(value) if value else low, low), high)
        return round(BOTTOM - (BOTTOM - TOP) * (power - low) / (high - low), 1)

    def dots(check: str) -> list[Dot]:
        worst = ((xs[label], _worst(points, check)) for label, points in by_layer.items())
        errors = ((x, point, point.errors[check] or 0) for x, point in worst if point)
        return [Dot(x, y(e), f"{p.name}, {check}: {e:.1e}", p.fails(check)) for x, p, e in errors]

    def limits(check: str) -> list[tuple[float, float]]:
        return [(xs[k], y((_worst(v, check) or v[0]).limit(check))) for k, v in by_layer.items()]

    labels = list(by_layer)
    every = math.ceil(len(labels) / _MOST_LABELS)
    # Crowded plots name some layers and the logits, with room kept free before the latter.
    shown = labels if every == 1 else [*labels[1 : -every - 1 : every], labels[-1]]
    fault = report.first_fault
    return Plot(
        series={check: dots(check) for check in checks},
        limits={check: limits(check) for check in checks},
        x_ticks=[(xs[label], label) for label in shown],
        y_ticks=[(y(10.0**power), f"1e{power}") for power in range(low, high + 1)],
        fault=xs.get(_label(fault.name)) if fault else None,
    )
