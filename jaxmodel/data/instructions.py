"""MindSpeed's instruction files: a `.bin/.idx` pair each of ids, labels and attention masks.

A sequence is one sample, or a row of several that were packed. Label `i` is the token to predict
at position `i`, so it is the target of input `i - 1`.
"""

import dataclasses
import hashlib
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxmodel.config.data import InstructionConfig
from jaxmodel.data.corpus import Corpus
from jaxmodel.data.indexed import pair, read_indexed
from jaxmodel.data.rows import Row
from jaxmodel.data.source import DataSource
from jaxmodel.support.errors import InputError, notice, require
from jaxmodel.support.files import local_path

NO_LOSS = -100
"""The label of a token that gets no loss."""

_FIELDS = ("input_ids", "labels", "attention_mask")


def _prefix(name: str, field: str) -> Path:
    return local_path(f"{name}_packed_{field}_document")


def instruction_prefix(name: str) -> Path | None:
    """The prefix of the ids, if `name` is what the names of instruction files begin with."""
    files = (file for field in (*_FIELDS, "chosen_labels") for file in pair(_prefix(name, field)))
    return _prefix(name, "input_ids") if any(map(os.path.isfile, files)) else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Instructions(DataSource):
    """Its corpus holds the ids. The other two have their sequences at the same places."""

    labels: Corpus
    attention_mask: Corpus

    @property
    def is_padded(self) -> bool:
        return True

    def split(self, shares: Sequence[float]) -> tuple[DataSource, DataSource]:
        """MindSpeed rounds each part's size, and takes the error out of the first."""
        count = len(self.corpus)
        valid, test = (round(share / sum(shares) * count) for share in shares[1:])
        edges = 0, max(count - valid - test, 0), count - test
        first, second = (self.corpus.sequences(*span) for span in itertools.pairwise(edges))
        return dataclasses.replace(self, corpus=first), dataclasses.replace(self, corpus=second)

    def digest(self) -> str:
        parts = (super().digest(), self.labels.digest(), self.attention_mask.digest())
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()


def open_instructions(
    name: str, weight: float | None, *, eod_id: int | None, vocab_size: int
) -> Instructions:
    """Map the three pairs into memory, and check them against each other."""
    require(
        not pair(_prefix(name, "chosen_labels"))[1].is_file(),
        f"{name} has pairs of chosen and rejected answers, and DPO is not supported; "
        "preprocess the data with an instruction handler",
    )
    ids, labels, mask = (read_indexed(_prefix(name, field)) for field in _FIELDS)
    fix = "preprocess the data again, so that all three pairs come from one run"
    for other in (labels, mask):
        require(
            np.array_equal(other.lengths, ids.lengths)
            and np.array_equal(other.starts[...], ids.starts[...]),
            f"{other.name} has other sequences than {ids.name}; {fix}",
        )
    require(
        labels.tokens.dtype.kind == "i",
        f"{labels.name} holds {labels.tokens.dtype.name}, which cannot be {NO_LOSS}; "
        "preprocess the data again, as int32",
    )
    for tokens, targets in zip(ids.token_slices(), labels.token_slices(), strict=True):
        ids.require_in_vocabulary(tokens, vocab_size)
        labels.require_in_vocabulary(targets[targets != NO_LOSS], vocab_size)
    return Instructions(
        ids, weight, indexed=True, eod_id=eod_id, labels=labels, attention_mask=mask
    )


class InstructionRows:
    """A row for each sequence, in the order of the files."""

    def __init__(
        self, source: Instructions, config: InstructionConfig, *, seq_len: int, vocab_size: int
    ) -> None:
        self._source, self._config = source, config
        self._seq_len, self._vocab_size = seq_len, vocab_size
        corpus = source.corpus
        require(
            config.ends != "eod" or source.eod_id is not None,
            f"{corpus.name}: no token is known to end its samples; give --eod-id",
        )
        if len(corpus) and corpus.lengths.min() < 2:
            raise InputError(
                f"{corpus.name} has a sample of fewer than 2 tokens; preprocess the data again"
            )
        if long := int((corpus.lengths > seq_len).sum()):
            notice(f"{corpus.name}: {long} of {len(corpus)} samples are cut to {seq_len} tokens")

    def __len__(self) -> int:
        return len(self._source.corpus)

    def __getitem__(self, index: int) -> Row:
        source, corpus = self._source, self._source.corpus
        positions = corpus.starts[index] + np.arange(corpus.lengths[index])
        if len(positions) > self._seq_len and self._config.cut != "end":
            answers = source.labels.tokens[positions] != NO_LOSS
            keep_eos = self._config.cut == "turns_and_eos"
            positions = positions[_cut_turns(answers, self._seq_len, keep_eos=keep_eos)]
        positions = positions[: self._seq_len]
        # What follows the last label changes no loss, so it counts as padding.
        labelled = np.flatnonzero(source.labels.tokens[positions] != NO_LOSS)
        positions = positions[: labelled.max(initial=1) + 1]

        ids, labels = corpus.tokens[positions], source.labels.tokens[positions[1:]]
        weights = labels != NO_LOSS
        corpus.require_in_vocabulary(ids, self._vocab_size)
        source.labels.require_in_vocabulary(labels[weights], self._vocab_size)
        if self._config.ends == "eod":
            ends = ids[:-1] == source.eod_id
        else:
            ends = np.diff(source.attention_mask.tokens[positions]) != 0
        padding = (0, self._seq_len - len(labels))
        return Row(
            tokens=np.pad(ids[:-1], padding),
            targets=np.pad(np.where(weights, labels, ids[1:]), padding),
            weights=np.pad(weights, padding),
            ends=np.pad(ends, padding),
            padding=padding[1],
        )


def _cut_turns(answers: np.ndarray, room: int, *, keep_eos: bool) -> np.ndarray:
    """The positions that stay. Turns are kept while they fit, and the next one is shortened.

    Args:
        answers: True where a token has a label.
        keep_eos: The last token is put at the end, and each prompt keeps its own last token.
    """
    edges = np.flatnonzero(np.diff(answers, prepend=True))  # A prompt begins, an answer, ...
    edges = np.concatenate([[0, 0] if answers[0] else [], edges, [len(answers)] * 2]).astype(int)
    kept, room = [], room - keep_eos
    for start, middle, stop in zip(edges[::2], edges[1::2], edges[2::2], strict=False):
        middle = max(middle - keep_eos, start)
        prompt, answer = _shares(middle - start, stop - middle, room)
        kept += [np.arange(start, start + prompt), np.arange(middle, middle + answer)]
        room -= prompt + answer
    return np.concatenate([*kept, np.arange(len(answers) - keep_eos, len(answers))])


def _shares(prompt: int, answer: int, room: int) -> tuple[int, int]:
    """How much of each stays. One that takes under half of the room is not cut."""
    if prompt + answer <= room:
        return prompt, answer
    if 2 * answer < room:
        return room - answer, answer
    kept = room - prompt if 2 * prompt < room else int(room * (answer / (prompt + answer)))
    return room - kept, kept
