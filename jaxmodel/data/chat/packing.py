"""Whole chat samples packed into rows."""

import bisect
from collections.abc import Sequence

import numpy as np

from jaxmodel.data.corpus import Corpus
from jaxmodel.data.rows import Row
from jaxmodel.support.errors import InputError, notice


def _best_fit(sizes: Sequence[int], capacity: int) -> list[list[int]]:
    """Best-fit packing: put each item, in order, into the fullest row with room for it."""
    rows: list[list[int]] = []
    space: list[tuple[int, int]] = []  # (free positions, row), sorted
    for item, size in enumerate(sizes):
        at = bisect.bisect_left(space, (size, 0))
        free, row = space.pop(at) if at < len(space) else (capacity, len(rows))
        if row == len(rows):
            rows.append([])
        rows[row].append(item)
        if free > size:
            bisect.insort(space, (free - size, row))
    return rows


class ChatRows:
    """One epoch of rows. No sample is spread over two, so every answer sees its question.

    Args:
        seed: It draws the order in which samples are packed. With None, that is the corpus's.
        pack: Samples share rows. Otherwise each has its own, in the corpus's order.
    """

    def __init__(
        self, corpus: Corpus, *, seq_len: int, seed: int | None, pack: bool = True
    ) -> None:
        assert corpus.loss_mask is not None
        self._tokens, self._mask, self._seq_len = corpus.tokens, corpus.loss_mask, seq_len
        order = np.arange(len(corpus))
        if pack and seed is not None:
            np.random.RandomState(seed).shuffle(order)
        starts, sizes = corpus.starts[order], np.minimum(corpus.lengths[order] - 1, seq_len)
        has_answer = np.array(
            [self._mask[at + 1 : at + 1 + n].any() for at, n in zip(starts, sizes, strict=True)]
        )
        if not has_answer.any():
            raise InputError(
                f"{corpus.name}: no answer begins within {seq_len} tokens; use longer sequences"
            )
        if long := int((corpus.lengths > seq_len + 1).sum()):
            notice(
                f"{corpus.name}: {long} of {len(corpus)} conversations are cut at {seq_len} "
                f"tokens, and {(~has_answer).sum()} of those, with no answer left, are dropped"
            )
        self._starts, self._sizes = starts[has_answer], sizes[has_answer]
        alone = np.arange(len(self._sizes))[:, None]
        self._rows = _best_fit(self._sizes.tolist(), seq_len) if pack else alone

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row:
        chats = self._rows[index]
        sizes = self._sizes[chats]
        positions = np.concatenate([self._starts[i] + np.arange(self._sizes[i]) for i in chats])
        ends = np.zeros(self._seq_len, bool)
        ends[np.cumsum(sizes) - 1] = True
        padding = (0, self._seq_len - len(positions))
        return Row(
            tokens=np.pad(self._tokens[positions], padding),
            targets=np.pad(self._tokens[positions + 1], padding),
            weights=np.pad(self._mask[positions + 1], padding),
            ends=ends,
            padding=padding[1],
        )
