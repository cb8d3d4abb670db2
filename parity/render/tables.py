"""A report as tables, which the terminal and the page both show."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from parity.findings import ISOLATED_CHECKS, Findings, TapResult, WeightDifference
from parity.taps import layer_of

_LINES_IN_TERMINAL = 12


class Cell(NamedTuple):
    text: str
    fails: bool = False


class Table(NamedTuple):
    """With `may_truncate`, a terminal shows only the first rows. `text_columns` are not numbers."""

    title: str
    header: Sequence[str]
    rows: list[list[Cell]]
    text_columns: Sequence[int] = (0,)
    may_truncate: bool = False


def _error(value: float | None, fails: bool = False) -> Cell:
    return Cell("n/a" if value is None else f"{value:.1e}" if value else "0", fails)


def _tap_cell(point: TapResult, check: str) -> Cell:
    """An error, with its limit where only the measured one lets it pass."""
    if check not in point.errors:
        return Cell("missing", fails=True) if check in point.missing else Cell("")
    cell = _error(point.errors[check], point.fails(check))
    if (point.errors[check] or 0) > point.fixed_limit(check) and not cell.fails:
        return Cell(f"{cell.text}<{point.limit(check):.1e}")
    return cell


def _tap_table(report: Findings) -> Table:
    checks = list(dict.fromkeys(check for point in report.points for check in point.limits))
    checks.sort(key=lambda check: check not in ISOLATED_CHECKS)
    rows = [[Cell(p.name), *(_tap_cell(p, check) for check in checks)] for p in report.points]
    return Table("Relative error at each tap point", ["tap point", *checks], rows)


def _worst_in_each_layer(gradients: Sequence[WeightDifference]) -> list[WeightDifference]:
    groups: dict[object, list[WeightDifference]] = {}
    for gradient in gradients:
        layer = layer_of(gradient.name)
        groups.setdefault(gradient.name if layer is None else layer, []).append(gradient)
    return [max(group, key=lambda g: (g.error or 0) / g.tolerance) for group in groups.values()]


def tables(report: Findings) -> Iterator[Table]:
    yield _tap_table(report)
    if report.experts:
        rows = [
            [
                Cell(r.name),
                Cell(str(r.tokens)),
                Cell(str(r.near_ties)),
                Cell(str(r.faults), r.faults > 0),
            ]
            for r in report.experts
        ]
        header = ["router", "tokens", "near-ties", "faults"]
        yield Table("Other experts chosen on identical input", header, rows)
    if report.gradients:
        worst = _worst_in_each_layer(report.gradients)
        rows = [[Cell(g.name), _error(g.error, g.fails), _error(g.tolerance)] for g in worst]
        yield Table("The worst gradient of each layer", ["weight", "error", "tolerance"], rows)
    if report.weights:
        failing_first = sorted(report.weights, key=lambda weight: not weight.fails)
        rows = [[Cell(w.name), _error(w.error, w.fails), Cell(w.detail)] for w in failing_first]
        yield Table("Weights that differ", ["weight", "error", ""], rows, (0, 2), may_truncate=True)
    if report.settings:
        rows = [
            [Cell(s.name, s.fails), Cell(repr(s.reference)), Cell(repr(s.candidate))]
            for s in sorted(report.settings, key=lambda setting: not setting.fails)
        ]
        header = ["setting", "JAX", "PyTorch"]
        yield Table("Settings that differ", header, rows, (0, 1, 2), may_truncate=True)


def summary(report: Findings) -> dict[str, str]:
    """What ran, and the results that are single numbers."""
    last, logits = report.points[-1], report.logits
    raised = any(p.limit(c) > p.fixed_limit(c) for p in report.points for c in p.errors)
    alone = min(point.tolerance for point in report.points)
    runs = ", ".join(report.inputs)
    if report.inputs == ["plain"]:
        runs = "with no padding or packed documents"
    weights = f"{len(report.weights)} differ" if report.weights else "the same"
    return {
        "Reference": report.reference,
        "Candidate": report.candidate,
        "Input": "{} x {} tokens, {}".format(*report.shape, runs),
        "Tolerance": f"{alone:.1e} for a layer alone, growing to "
        f"{last.accumulated_tolerance:.1e} accumulated"
        + ("; more where this model magnifies rounding" if raised else ""),
        "Logits": f"top-1 agreement {logits.top1_agreement:.1%}, "
        f"KL mean {logits.mean_kl:.1e} and max {logits.max_kl:.1e} nats"
        if logits
        else "not compared",
        "Weights": weights if report.weights_compared else "compared only through the outputs",
    }


def _table_text(table: Table) -> str:
    shown = table.rows[:_LINES_IN_TERMINAL] if table.may_truncate else table.rows
    lines = [[Cell(title) for title in table.header], *shown]
    widths = [max(len(cell.text) for cell in column) for column in zip(*lines, strict=True)]

    def line(cells: Sequence[Cell]) -> str:
        return " ".join(
            (cell.text.ljust if column in table.text_columns else cell.text.rjust)(widths[column])
            + ("!" if cell.fails else " ")
            for column, cell in enumerate(cells)
        ).rstrip()

    more = len(table.rows) - len(shown)
    tail = [f"... and {more} more; --json and --html list them all"] if more else []
    return "\n".join([table.title, *map(line, lines), *tail])


def render_text(report: Findings) -> str:
    """The tables, with `!` after each failure, and the verdict last."""
    lines = "\n".join(f"{name + ':':<11}{value}" for name, value in summary(report).items())
    return "\n\n".join([*map(_table_text, tables(report)), lines, *report.notes, report.verdict])
