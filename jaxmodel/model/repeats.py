"""Finding the repeats in a stack. They are stored stacked, and run by one `lax.scan`."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple


class Run(NamedTuple):
    """`repeats` copies of `period` layers, from the layer `start` on."""

    start: int
    period: int
    repeats: int

    @property
    def stop(self) -> int:
        return self.start + self.period * self.repeats

    def indices(self, place: int) -> tuple[int, ...]:
        """The layers at one place of the period."""
        return tuple(range(self.start + place, self.stop, self.period))


def find_runs(layers: Sequence[Hashable]) -> tuple[Run, ...]:
    """Cut the layers into runs, each time taking the one that saves the most layers' code."""
    numbers = {layer: number for number, layer in enumerate(dict.fromkeys(layers))}
    kinds = [numbers[layer] for layer in layers]
    runs, start = [], 0
    while start < len(kinds):
        best = Run(start, 1, 1)
        for period in range(1, (len(kinds) - start) // 2 + 1):
            end = start + period
            while end < len(kinds) and kinds[end] == kinds[end - period]:
                end += 1
            run = Run(start, period, (end - start) // period)
            if run.repeats > 1 and run.stop - run.period > best.stop - best.period:
                best = run
        runs.append(best)
        start = best.stop
    return tuple(runs)
