"""One tensor-parallel rank's part of the logical axes."""

import dataclasses

from jaxmodel.config.mesh import RULES, Rules
from jaxmodel.config.specs import WeightSpec


class Shard:
    """What rank `index` of `count` holds of a branch, or of the vocabulary.

    Each method that cuts an axis returns its size on this rank. An axis stays whole if the rules
    do not put it on tp, or if the ranks do not divide it.

    Attributes:
        held: For each axis that is cut, this rank's indices.
    """

    def __init__(self, index: int = 0, count: int = 1, rules: Rules = RULES) -> None:
        self.index, self.count, self._rules = index, count, rules
        self.held: dict[str, range] = {}

    def cut(self, axis: str, size: int) -> int:
        """Equal parts."""
        return size if size % self.count or not self._on_tp(axis) else self._hold(axis, size)

    def cut_heads(self, heads: int, group_axis: str, groups: int) -> tuple[int, int]:
        """Heads, and the groups that they read. Several ranks may hold the same group."""
        if (groups % self.count and self.count % groups) or self.cut("heads", heads) == heads:
            return heads, groups
        return len(self.held["heads"]), self._hold(group_axis, groups)

    def spread(self, axis: str, size: int) -> int:
        """Parts that differ by at most one, under any rules: for what needs no equal shapes."""
        return size if size < self.count else self._hold(axis, size)

    def slices(self, spec: WeightSpec) -> tuple[slice, ...]:
        """The index of this rank's part in the whole weight."""
        held = (self.held.get(axis) for axis in spec.axes)
        return tuple(slice(part.start, part.stop) if part else slice(None) for part in held)

    def local_spec(self, spec: WeightSpec) -> WeightSpec:
        """The spec with this rank's sizes."""
        sizes = {axis: len(part) for axis, part in self.held.items()}
        return dataclasses.replace(spec, shape=tuple(map(sizes.get, spec.axes, spec.shape)))

    def cuts(self, *axes: str) -> bool:
        return any(axis in self.held for axis in axes)

    def _on_tp(self, axis: str) -> bool:
        return "tp" in self._rules.get(axis, ())

    def _hold(self, axis: str, size: int) -> int:
        start = self.index * size // self.count
        part = range(start, max((self.index + 1) * size // self.count, start + 1))
        if len(part) >= size:
            return size
        self.held[axis] = part
        return len(part)
