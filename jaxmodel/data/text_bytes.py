"""How many bytes of UTF-8 tokens stand for. Special tokens stand for none."""

import json
import re

import numpy as np

from jaxmodel.formats.encoder import Encoder

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class TokenBytes:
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
