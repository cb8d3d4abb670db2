"""Megatron's samples, in Megatron's order: shuffled windows on a stream of shuffled sequences."""

import numpy as np

from jaxmodel.data.corpus import Corpus
from jaxmodel.data.rows import Row
from jaxmodel.errors import InputError

MAX_ORDER_ENTRIES = 2**31 - 1
"""The most samples, and the most sequences times epochs, that one source may have."""


def _shuffle(random: np.random.RandomState, items: np.ndarray, cut: int) -> np.ndarray:
    """Shuffle in place, with nothing crossing `cut`."""
    random.shuffle(items[:cut])
    random.shuffle(items[cut:])
    return items


class Windows:
    """Whole epochs of a corpus: enough for `samples` rows, or one epoch if that is None.

    Only the two shuffles are stored. A row's place in the stream is found when it is read.
    A document ends at each `eod_id`, or, without one, where the index ends a sequence.
    """

    def __init__(
        self,
        corpus: Corpus,
        *,
        seq_len: int,
        samples: int | None,
        seed: int,
        vocab_size: int,
        eod_id: int | None,
        mask_eod_loss: bool,
    ) -> None:
        self._corpus, self._seq_len, self._vocab_size = corpus, seq_len, vocab_size
        self._eod_id, self._mask_eod_loss = eod_id, mask_eod_loss

        tokens, wanted = corpus.token_count, samples or 0
        epochs = -(-(wanted * seq_len + 1) // tokens)
        count = (epochs * tokens - 1) // seq_len
        if max(count, epochs * len(corpus)) > MAX_ORDER_ENTRIES:
            raise InputError(
                f"{corpus.name}: {epochs} epochs of {len(corpus)} sequences in {count} samples are "
                f"above the limit of {MAX_ORDER_ENTRIES}; train for fewer steps or split the data"
            )
        # A last epoch that is only partly used is shuffled apart, so that the others are whole.
        earlier = ((epochs - 1) * tokens - 1) // seq_len
        apart = epochs > 1 and wanted - earlier < int(0.8 * ((tokens - 1) // seq_len))

        random = np.random.RandomState(seed)
        sequences = np.tile(np.arange(len(corpus), dtype=np.int32), epochs)
        self._sequences = _shuffle(random, sequences, (epochs - 1) * len(corpus) if apart else 0)
        self._samples = _shuffle(random, np.arange(count, dtype=np.int32), earlier if apart else 0)
        self._edges = np.zeros(len(sequences) + 1, np.int64)
        np.cumsum(corpus.lengths[self._sequences], dtype=np.int64, out=self._edges[1:])

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Row:
        start = int(self._samples[index]) * self._seq_len
        stop = start + self._seq_len + 1
        first, last = np.searchsorted(self._edges, [start, stop - 1], side="right") - 1
        edges = self._edges[first : last + 2]
        shifts = self._corpus.starts[self._sequences[first : last + 1]] - edges[:-1]
        places = np.arange(start, stop) + np.repeat(shifts, np.diff(edges.clip(start, stop)))
        ids = self._corpus.tokens[places]
        self._corpus.require_in_vocabulary(ids, self._vocab_size)

        if self._eod_id is None:
            ends = np.zeros(self._seq_len, bool)
            ends[edges[1:-1] - start - 1] = True
        else:
            ends = ids[:-1] == self._eod_id
        weights = ~ends if self._mask_eod_loss else np.ones_like(ends)
        return Row(tokens=ids[:-1], targets=ids[1:], weights=weights, ends=ends)
