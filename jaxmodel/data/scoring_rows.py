"""Rows that hold every target of a source exactly once, in an order that no seed changes."""

import bisect
from typing import NamedTuple

import numpy as np

from jaxmodel.data.corpus import Corpus
from jaxmodel.data.rows import Row
from jaxmodel.data.source import DataSource


def padded_row(
    tokens: np.ndarray, targets: np.ndarray, weights: np.ndarray, ends: np.ndarray, length: int
) -> Row:
    padding = length - len(tokens)
    ends = np.pad(ends, (0, padding))
    ends[len(tokens) - 1] = True
    tokens, targets, weights = (np.pad(x, (0, padding)) for x in (tokens, targets, weights))
    return Row(tokens, targets, weights, ends, padding)


class TextRows:
    """The documents joined in order, and cut every `seq_len` tokens as in training."""

    def __init__(self, source: DataSource, seq_len: int) -> None:
        self._corpus, self._eod_id, self._seq_len = source.corpus, source.eod_id, seq_len
        self._ends = np.cumsum(self._corpus.lengths, dtype=np.int64)

    def __len__(self) -> int:
        return -(-(self._corpus.token_count - 1) // self._seq_len)

    def __getitem__(self, index: int) -> Row:
        start = index * self._seq_len
        at = np.arange(start, min(start + self._seq_len + 1, self._corpus.token_count))
        sequences = np.searchsorted(self._ends, at, side="right")
        offsets = at - self._ends[sequences] + self._corpus.lengths[sequences]
        ids = self._corpus.tokens[self._corpus.starts[sequences] + offsets]
        ends = np.diff(sequences) > 0 if self._eod_id is None else ids[:-1] == self._eod_id
        return padded_row(ids[:-1], ids[1:], np.ones_like(ends), ends, self._seq_len)


class _Window(NamedTuple):
    """`size` inputs from `start`. The window before has scored the first `seen` targets."""

    size: int
    start: int
    seen: int


class WholeChatRows:
    """Samples packed into rows. A long one is read in windows that overlap by half."""

    def __init__(self, corpus: Corpus, seq_len: int) -> None:
        assert corpus.loss_mask is not None
        self._tokens, self._mask, self._seq_len = corpus.tokens, corpus.loss_mask, seq_len
        samples = zip(corpus.starts[...].tolist(), corpus.lengths.tolist(), strict=True)
        windows = sorted(w for start, length in samples for w in self._windows(start, length - 1))
        self._rows: list[list[_Window]] = []
        while windows:  # Each row takes the longest window that fits, until none does.
            row, free = [], seq_len
            while fitting := bisect.bisect_right(windows, free, key=lambda window: window.size):
                row.append(windows.pop(fitting - 1))
                free -= row[-1].size
            self._rows.append(row)

    def _windows(self, start: int, inputs: int) -> list[_Window]:
        overlap = self._seq_len // 2
        stride = self._seq_len - overlap
        windows = [
            _Window(min(inputs - at, self._seq_len), start + at, overlap if at else 0)
            for at in range(0, max(inputs - self._seq_len, 0) + stride, stride)
        ]
        return [w for w in windows if self._mask[w.start + 1 + w.seen : w.start + 1 + w.size].any()]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row:
        windows = self._rows[index]
        at = np.concatenate([w.start + np.arange(w.size) for w in windows])
        is_new = np.concatenate([np.arange(w.size) >= w.seen for w in windows])
        ends = np.concatenate([np.arange(w.size) == w.size - 1 for w in windows])
        weights = self._mask[at + 1] * is_new
        return padded_row(self._tokens[at], self._tokens[at + 1], weights, ends, self._seq_len)
