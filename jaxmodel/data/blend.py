"""Megatron's blend: each sample comes from the source that lags furthest behind its weight."""

import math
import os
import sys
import threading
from collections.abc import Sequence

import numpy as np

from jaxmodel.support.errors import InputError

_BLOCK = 1024
_BLOCKS_KEPT = 256
_MAX_SEARCHED = 2**31  # No run has more samples.
_ROUNDING = 1e-5  # A bound on the float64 rounding error of a lag, over 2**31 samples.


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
    """How many samples to prepare of each source, with Megatron's margin of 0.5%."""
    return [math.ceil(math.ceil(samples * weight) * 1.005) for weight in normalized(weights)]


def samples_covering(weights: Sequence[float], sizes: Sequence[int]) -> int:
    """How many samples of the blend it takes until each source has given `sizes` of its own."""
    due = float(np.max(sizes / normalized(weights)))
    if due > _MAX_SEARCHED:
        return math.ceil(min(due, sys.maxsize))
    time = math.ceil(due - _ROUNDING)
    blend = Blend(weights, sys.maxsize)
    missing = sizes - blend.counts_at(time)
    while missing.max() > 0:  # A source may lag behind its share.
        missing[blend[time][0]] -= 1
        time += 1
    return time


class Blend:
    """Random access to the order: `blend[t]` is a source, and which of its samples to take.

    At time t, sample k of a source with weight w lags by `t * w - k`, and the sample that lags
    most is taken. The rule is sequential, and is run as the samples are read. To start far from
    the beginning, `_restart` finds an earlier time at which the counts follow from t alone.
    """

    def __init__(self, weights: Sequence[float], samples: int) -> None:
        self._weights, self._samples = normalized(weights), samples
        # By block: its order, and each source's count after it.
        self._blocks: dict[int, tuple[list[tuple[int, int]], np.ndarray]] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return self._samples

    def __getitem__(self, index: int) -> tuple[int, int]:
        block, offset = divmod(index, _BLOCK)
        with self._lock:
            if block not in self._blocks:
                counts = self._counts_before(block)
                order = self._take(counts, block * _BLOCK, (block + 1) * _BLOCK)
                if len(self._blocks) == _BLOCKS_KEPT:
                    del self._blocks[next(iter(self._blocks))]
                self._blocks[block] = order, counts
            return self._blocks[block][0][offset]

    def counts_at(self, time: int) -> np.ndarray:
        """How many of the first `time` samples each source has given."""
        with self._lock:
            counts = self._counts_before(time // _BLOCK)
        self._take(counts, time - time % _BLOCK, time)
        return counts

    def _due(self, start: int, stop: int) -> np.ndarray:
        """How many samples each source is owed at each time. Megatron counts time 0 as 1."""
        return np.arange(start, stop).clip(1)[:, None] * self._weights

    def _take(self, counts: np.ndarray, start: int, stop: int) -> list[tuple[int, int]]:
        """Run the rule, and update `counts`."""
        order = []
        for due in self._due(start, stop):
            source = int((due - counts).argmax())
            order.append((source, int(counts[source])))
            counts[source] += 1
        return order

    def _counts_before(self, block: int) -> np.ndarray:
        known = max((b for b in self._blocks if b < block), default=-1)
        time, stop = (known + 1) * _BLOCK, block * _BLOCK
        counts = self._blocks[known][1].copy() if time else np.zeros(len(self._weights))
        time, counts = self._restart(time, stop) or (time, counts)
        for start in range(time, stop, _BLOCK):
            self._take(counts, start, min(start + _BLOCK, stop))
        return counts

    def _restart(self, earliest: int, stop: int) -> tuple[int, np.ndarray] | None:
        """A time before `stop` and its exact counts, or None if the search reaches `earliest`.

        Let level(t) be the (t + 1)-th largest lag of all samples. Only t are gone by then, so the
        one taken at t lags by at least level(t), which is never negative. And lags only grow. So
        suppose that no level has been lower than level(t) since the samples that are now at or
        below it began to lag at all. Then none of those has been taken, and the t others have.
        """
        time, level, counts, since = stop, np.inf, self._weights, -np.inf
        while stop > since:
            stop -= _BLOCK
            if stop <= earliest:
                return None
            due = self._due(stop, stop + _BLOCK)
            # Where over t samples lag by more than the lowest level so far, level(t) is higher.
            above = np.ceil(due - min(level + _ROUNDING, 1)).sum(axis=1)
            rows = np.flatnonzero(above <= np.arange(stop, stop + _BLOCK))
            levels = _levels(due[rows], stop + rows)
            if len(rows) and levels.min() < level:
                row, level = rows[levels.argmin()], levels.min()
                time, counts = stop + row, np.floor(due[row])
                for _ in range(2):
                    counts += due[row] - counts > level
                since = time - ((due[row] - counts + _ROUNDING) / self._weights).max()
        return int(time), counts


def _levels(due: np.ndarray, times: np.ndarray) -> np.ndarray:
    """For each row, the largest lag that is left once the `time` largest are gone."""
    whole = np.floor(due)
    # Where every source is due a whole number but for rounding, the level is just below 0.
    lags = -np.sort(np.concatenate([whole - due, whole + 1 - due], axis=1), axis=1)
    return lags[np.arange(len(due)), (times - whole.sum(axis=1)).astype(int)]
