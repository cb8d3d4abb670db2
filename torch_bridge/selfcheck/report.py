"""What the checks found, as a table or as JSON, and the switch that avoids a faulty kernel."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from torch_bridge.switches import KERNELS, PLAIN_VARIABLE


@dataclasses.dataclass(frozen=True)
class Run:
    """One path of one call. `error` is None if there is no finite one, and `problem` says why."""

    error: float | None = None
    seconds: float | None = None
    problem: str | None = None


@dataclasses.dataclass(frozen=True)
class Check:
    """One call on both paths. Where it has no fused one, `not_fused` says why."""

    operator: str
    label: str
    dtype: str
    plain: Run
    fused: Run | None
    not_fused: str | None


@dataclasses.dataclass(frozen=True)
class Report:
    """Every check, and the versions that it ran with."""

    versions: dict[str, str]
    checks: list[Check]

    @property
    def passed(self) -> bool:
        return not any(run and run.problem for c in self.checks for run in (c.plain, c.fused))

    @property
    def switch_off(self) -> list[str]:
        """The operators whose fused path failed while their plain one passed."""
        bad = {c.operator for c in self.checks if c.fused and c.fused.problem}
        return [name for name in KERNELS if name in bad and name not in self.broken]

    @property
    def broken(self) -> list[str]:
        """The operators whose plain path failed. No switch avoids that."""
        return sorted({check.operator for check in self.checks if check.plain.problem})

    def to_dict(self) -> dict[str, Any]:
        verdict = {"passed": self.passed, "switch_off": self.switch_off, "broken": self.broken}
        return {"version": 1} | verdict | dataclasses.asdict(self)

    def __str__(self) -> str:
        header = _row("operator", "case", "type", ["plain error", "ms", "fused error", "ms"], "")
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return "\n".join([versions, "", header, *map(_line, self.checks), "", *self._verdict()])

    def _verdict(self) -> Iterator[str]:
        count = sum(check.fused is not None for check in self.checks)
        if self.passed:
            yield f"All {len(self.checks)} cases pass, {count} of them on the fused path too."
        if not count:
            yield "No fused operator ran, so this says nothing about them."
        if self.broken:
            yield f"FAILED on the plain path, which no switch avoids: {', '.join(self.broken)}"
        if self.switch_off:
            yield "FAILED on the fused path. To use the plain one instead:"
            yield f"  export {PLAIN_VARIABLE}={','.join(self.switch_off)}"


def _line(check: Check) -> str:
    runs = {"plain": check.plain, "fused": check.fused or Run()}
    figures = []
    for run in runs.values():
        figures.append("-" if run.error is None else f"{run.error:.1e}")
        figures.append("-" if run.seconds is None else f"{1000 * run.seconds:.3f}")
    notes = [f"FAILED, {path}: {run.problem}" for path, run in runs.items() if run.problem]
    note = "; ".join(notes) or ("ok" if check.fused else f"ok, plain only: {check.not_fused}")
    return _row(check.operator, check.label, check.dtype, figures, note)


def _row(operator: str, label: str, dtype: str, figures: list[str], note: str) -> str:
    columns = "{:>12}{:>9}{:>13}{:>9}".format(*figures)
    return f"{operator:<21}{label:<35}{dtype:<9}{columns}  {note}".rstrip()
