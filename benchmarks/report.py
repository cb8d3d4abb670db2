"""Benchmark results as a Markdown table and as a plot."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import Row

HEADER = "| Work | Result | Spread | Ours | Peers | Of the limit |\n" + "|---" * 6 + "|"


def table_line(row: Row) -> str:
    cells = (
        row.title,
        f"{row.value:.{3 if row.value < 1000 else 6}g} {row.unit}",
        "{:.3g} to {:.3g}".format(*row.spread) if row.spread else "",
        _time(row.seconds) if row.seconds else "",
        ", ".join(f"{name} {_time(seconds)}" for name, seconds in row.peers.items()),
        f"{row.share_of_limit:.0%}" if row.share_of_limit else "",
    )
    return f"| {' | '.join(cells)} |"


def _time(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 1 else f"{seconds:.3g} s"


def plot(rows: Sequence[Row], machine: str, path: Path) -> None:
    """A bar for each comparison, with its spread."""
    from matplotlib.figure import Figure

    races = [(row, row.spread) for row in reversed(rows) if row.spread and not row.detail]
    figure = Figure(figsize=(11, 1.2 + 0.28 * len(races)), layout="constrained")
    axes = figure.subplots()
    for place, (row, (low, high)) in enumerate(races):
        axes.barh(place, row.value - 1, left=1, color="#2b6cb0")
        axes.plot([low, high], [place, place], color="black", linewidth=1)
        axes.annotate(f" {row.value:.2f}x", (max(high, 1), place), va="center", fontsize=8)
    axes.set_yticks(range(len(races)), [row.title for row, _ in races], fontsize=8)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xscale("log")  # The ratios span two orders of magnitude.
    axes.margins(x=0.1, y=0.01)
    axes.set_xlabel("the fastest peer's time over ours")
    figure.suptitle(machine, fontsize=9)
    figure.savefig(path, dpi=110)
