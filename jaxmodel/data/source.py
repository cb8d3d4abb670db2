"""One data source of a blend, and its split into training and validation."""

import dataclasses
import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxmodel.data.corpus import Corpus, split_points


@dataclasses.dataclass(frozen=True)
class DataSource:
    """A corpus, with its weight and with what decides how it is split.

    Attributes:
        weight: Its share of a blend, if the user gave one.
        indexed: It came as a `.bin/.idx` pair.
        eod_id: The token that ends its documents. If None, each sequence is a document.
        has_record: `jaxmodel tokenize` wrote the pair. Other pairs are split as Megatron does.
        conversations: For chats, the number of the conversation that each sequence comes from.
        files: Those that it was tokenized from.
    """

    corpus: Corpus
    weight: float | None
    indexed: bool
    eod_id: int | None = None
    has_record: bool = False
    conversations: np.ndarray | None = None
    files: tuple[Path, ...] = ()

    @property
    def is_padded(self) -> bool:
        """Whether its rows may end in padding."""
        return self.corpus.loss_mask is not None

    def splits_by_tokens(self, shares: Sequence[float]) -> bool:
        """Whether the split counts tokens, since there may be few documents, of unequal length."""
        if not self.indexed:
            return self.conversations is None
        train, valid = split_points(len(self.corpus), shares)
        return self.has_record and (not train or (shares[1] > 0 and train == valid))

    def split(self, shares: Sequence[float]) -> tuple["DataSource", "DataSource"]:
        """The training part and the validation part."""
        corpus, cut = self.corpus, self.corpus.sequences
        if self.splits_by_tokens(shares):
            cut = corpus.span
            train, valid = split_points(corpus.token_count, shares, at_least=2)
        elif self.conversations is None:
            train, valid = split_points(len(corpus), shares)
        else:  # The samples of one conversation hold the same text, so they stay together.
            edges = np.flatnonzero(np.diff(self.conversations, prepend=-1, append=-1))
            train, valid = edges[list(split_points(len(edges) - 1, shares, at_least=1))]
        return (
            dataclasses.replace(self, corpus=cut(0, train), conversations=None),
            dataclasses.replace(self, corpus=cut(train, valid), conversations=None),
        )

    def without(self, sequences: np.ndarray) -> "DataSource":
        kept = np.delete(np.arange(len(self.corpus)), sequences)
        starts, lengths = self.corpus.starts[kept], self.corpus.lengths[kept]
        return dataclasses.replace(
            self,
            corpus=dataclasses.replace(self.corpus, starts=starts, lengths=lengths),
            conversations=None if self.conversations is None else self.conversations[kept],
        )

    def digest(self) -> str:
        corpus = self.corpus
        digest = hashlib.sha256(f"{corpus.digest()} {self.weight} {self.eod_id}".encode())
        if not self.indexed:  # It was all read a moment ago, so it is small enough to hash whole.
            digest.update(corpus.tokens.data)
        if corpus.loss_mask is not None:
            digest.update(corpus.loss_mask.data)
        return digest.hexdigest()
