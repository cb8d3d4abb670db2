"""Megatron's blend: each sample comes from the source that lags furthest behind its weight."""

import functools
import math
import os
from collections.abc import Sequence

import numpy as np

from jaxmodel.errors import InputError

_BLOCK = 512


def parse_blend(words: Sequence[str]) -> tuple[list[str], list[float] | None]:
    """The paths in `["0.3", "a", "0.7", "b"]` or `["a", "b"]`, and their weights if given."""
    try:
        weights = [float(word) for word in words[::2]]
    except ValueError:
        return list(words), None
    if len(words) % 2:
        return list(words), None
    if words and all(map(os.path.exists, words[::2])):
        raise InputError(
            f"{words[0]} could be a weight or a path; write ./{words[0]} for the path, "
            f"or {words[0]}{'0' if '.' in words[0] else '.0'} for the weight"
        )
    if not (all(weight > 0 for weight in weights) and math.isfinite(sum(weights))):
        raise InputError(f"data weights must be finite and above 0, not {' '.join(words[::2])}")
    return list(words[1::2]), weights


def normalized(weights: Sequence[float]) -> np.ndarray:
    return np.asarray(weights, np.float64) / np.sum(weights, dtype=np.float64)


def samples_needed(weights: Sequence[float], samples: int) -> list[int]:
    """How many samples to prepare of each source. Megatron's margin decides their epochs."""
    return [math.ceil(math.ceil(samples * weight) * 1.005) for weight in normalized(weights)]


class Blend:
    """Random access to the order: `blend[t]` is a source, and which of its samples to take.

    The rule is sequential, and a run may have a hundred million samples. So all blocks of the
    order run side by side from a guess of their first counts, and those whose predecessor ended
    elsewhere run again. The rule soon forgets a wrong guess, and the fixed point is exact.
    Only the counts at the start of each block are kept.
    """

    def __init__(self, weights: Sequence[float], samples: int) -> None:
        self._weights, self._samples = normalized(weights), samples
        firsts = np.arange(0, samples, _BLOCK)
        # Rounding the running total makes each guess add up to the block's first sample number.
        totals = np.rint(firsts[:, None] * np.cumsum(self._weights))
        self._counts = np.diff(totals, prepend=0)
        stale = np.arange(len(firsts) - 1)
        while len(stale):
            after = self._counts[stale]
            for step in range(_BLOCK):
                self._take(after, firsts[stale] + step)
            changed = (after != self._counts[stale + 1]).any(axis=1)
            self._counts[stale + 1] = after
            stale = stale[changed & (stale < len(firsts) - 2)] + 1
        self._block = functools.lru_cache(maxsize=64)(self._replay)

    def _take(self, counts: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Choose the source of one sample for each row of `counts`, and count it."""
        sources = np.argmax(np.maximum(numbers, 1)[:, None] * self._weights - counts, axis=1)
        counts[np.arange(len(counts)), sources] += 1
        return sources

    def _replay(self, block: int) -> list[tuple[int, int]]:
        counts = self._counts[block : block + 1].copy()
        order = []
        for number in np.arange(block * _BLOCK, (block + 1) * _BLOCK)[:, None]:
            source = int(self._take(counts, number)[0])
            order.append((source, int(counts[0, source]) - 1))
        return order

    def __len__(self) -> int:
        return self._samples

    def __getitem__(self, index: int) -> tuple[int, int]:
        return self._block(index // _BLOCK)[index % _BLOCK]
