"""How many bytes of UTF-8 a source's targets stand for. Special tokens stand for none."""

import functools
import json
import re
import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from jaxmodel.data.chat.samples import answer_texts
from jaxmodel.data.corpus import Corpus
from jaxmodel.data.documents import read_documents
from jaxmodel.data.source import DataSource
from jaxmodel.formats.chat.format import ChatFormat
from jaxmodel.formats.encoder import Encoder
from jaxmodel.support.errors import Notice

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_COUNTED_AT_ONCE = 1 << 24


def scored_bytes(source: DataSource, encoder: Encoder, columns: Sequence[str]) -> int:
    """Counted in the source's files if it has any, since a tokenizer may normalise their text."""
    corpus, sizes = source.corpus, _token_bytes(encoder)
    if source.files:
        with warnings.catch_warnings(action="ignore", category=Notice):  # They were given once.
            total = sum(len(text.encode()) for text in _texts(source, encoder, columns))
    else:
        total = _decoded_bytes(corpus, sizes)
    starts = corpus.starts[np.flatnonzero(corpus.lengths)]
    # Nothing predicts the first token of the text, or that of a chat.
    firsts = starts[:1] if corpus.loss_mask is None else starts[corpus.loss_mask[starts] > 0]
    return total - sizes.count(corpus.tokens[firsts], opening=True)


def _texts(source: DataSource, encoder: Encoder, columns: Sequence[str]) -> Iterator[str]:
    chat = None
    for content, _ in read_documents(*source.files, columns=columns):
        if isinstance(content, str):
            yield content
        else:
            chat = chat or ChatFormat(encoder)
            yield from answer_texts(chat, content)


def _decoded_bytes(corpus: Corpus, sizes: "_TokenBytes") -> int:
    parts = range(0, len(corpus.tokens), _COUNTED_AT_ONCE)
    total = sum(sizes.count(corpus.tokens[at : at + _COUNTED_AT_ONCE]) for at in parts)
    filled = np.flatnonzero(corpus.lengths)
    starts = corpus.starts[filled]
    has_bos = sizes.is_special(corpus.tokens[starts]) & (corpus.lengths[filled] > 1)
    openings = corpus.tokens[starts + has_bos]
    return total - sizes.count(openings) + sizes.count(openings, opening=True)


class _TokenBytes:
    """It counts each token alone, so one that holds a part of a character counts that part."""

    def __init__(self, encoder: Encoder) -> None:
        self._backend, self._added = encoder.backend, encoder.added
        decoder = json.dumps(json.loads(self._backend.to_str())["decoder"])
        self._spells_bytes, self._has_byte_tokens = "ByteLevel" in decoder, "Fallback" in decoder
        self._word = encoder.encode(["a"], special=False)[0].tolist()

    def is_special(self, ids: np.ndarray) -> np.ndarray:
        return np.isin(ids, [i for i, token in self._added.items() if token.special])

    def count(self, ids: np.ndarray, *, opening: bool = False) -> int:
        """With `opening`, each begins a text, where some tokenizers put a space of their own."""
        tokens, counts = np.unique(ids, return_counts=True)
        before = [] if opening else self._word
        sizes = [self._size(int(token), before) for token in tokens]
        return int(np.dot(sizes, counts))

    def _size(self, token: int, before: list[int]) -> int:
        if added := self._added.get(token):
            return 0 if added.special else len(added.content.encode())
        piece = self._backend.id_to_token(token) or ""
        if self._spells_bytes:  # Each of its letters stands for a byte.
            return len(piece)
        if self._has_byte_tokens and _BYTE_TOKEN.fullmatch(piece):
            return 1
        lead, whole = (self._backend.decode(ids).encode() for ids in (before, [*before, token]))
        return len(whole) - len(lead)


_token_bytes = functools.lru_cache(maxsize=1)(_TokenBytes)
