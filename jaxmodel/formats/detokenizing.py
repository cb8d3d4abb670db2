"""Turning tokens into text: one by one as they come, up to a stop string, or each alone."""

import functools
import re
from collections.abc import Sequence

import numpy as np
import tokenizers
from tokenizers.decoders import DecodeStream

_CONTEXT_TOKENS = 8


class TextStream:
    """Text is held back while it ends in an unfinished character, or in the start of a stop string.

    Args:
        prompt: The tokens that the text continues, if any.

    Attributes:
        length: How many characters the tokens have made so far, held back or not.
        stopped: Whether a stop string has ended the text. It is not part of the text.
    """

    def __init__(
        self,
        tokenizer: tokenizers.Tokenizer,
        prompt: Sequence[int] | np.ndarray = (),
        stops: Sequence[str] = (),
    ) -> None:
        self.length, self.stopped = 0, False
        self._tokenizer, self._stops, self._held = tokenizer, stops, ""
        self._stream = DecodeStream(_context(tokenizer, prompt), skip_special_tokens=True)
        self._pending: list[int] = []  # The tokens that the stream has given no text for yet.
        # A special token makes no text, so a stop string that spells one is known by its id.
        spelled = (tokenizer.token_to_id(stop) for stop in stops)
        self._stop_ids = {i for i in spelled if i is not None and not tokenizer.decode([i])}

    def add(self, token: int) -> str:
        """The text that this token releases."""
        if token in self._stop_ids:
            rest, self.stopped = self.flush(), True
            return rest
        self._pending.append(token)
        try:
            piece = self._stream.step(self._tokenizer, token)
        except Exception:  # The library raises nothing more specific.
            # With byte fallback, one invalid byte turns its whole run of bytes into U+FFFD. The
            # stream refuses that if it has already given some of the run as text.
            self._stream = DecodeStream(self._pending, skip_special_tokens=True)
            piece = self._tokenizer.decode(self._pending)
        return "" if piece is None else self._release(piece)

    def flush(self) -> str:
        """All that is held back, with U+FFFD for an unfinished character. Call it last."""
        text = self._release(self._tokenizer.decode(self._pending))
        text, self._held = text + self._held, ""
        return text

    def _release(self, piece: str) -> str:
        self._pending, text = [], self._held + piece
        self.length += len(piece)
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        starts = (at for at in range(len(text)) for x in self._stops if x.startswith(text[at:]))
        end = next(starts, len(text))
        self._held = text[end:]
        return text[:end]


def _context(tokenizer: tokenizers.Tokenizer, prompt: Sequence[int] | np.ndarray) -> list[int]:
    """Tokens from the prompt's end, without which a decoder may drop the first word's space.

    Their text must not end in U+FFFD, which a stream would take as unfinished, and repeat.
    """
    tail = [int(token) for token in prompt[-_CONTEXT_TOKENS:]]
    spans = (tail[start:end] for end in range(len(tail), 0, -1) for start in range(end))
    return next((ids for ids in spans if not tokenizer.decode(ids).endswith("\ufffd")), [])


@functools.cache
def byte_letters() -> dict[str, int]:
    """Byte-level BPE spells a visible Latin-1 byte as itself, and the others from U+0100 on."""
    alphabet = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    spare = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    return {chr(byte) if chr(byte) in alphabet else next(spare): byte for byte in range(256)}


def token_bytes(tokenizer: tokenizers.Tokenizer, token: int) -> bytes:
    """What a token adds to a text, which may be part of a character. A special one is spelled."""
    # A decoder may drop the space before a text's first word, so another token comes first.
    first = tokenizer.encode("a", add_special_tokens=False).ids
    before, after = (tokenizer.decode(ids, False) for ids in (first, [*first, token]))
    text, piece = after[len(before) :], tokenizer.id_to_token(token) or ""
    if "\ufffd" in text and re.fullmatch("<0x[0-9A-F]{2}>", piece):
        return bytes.fromhex(piece[3:5])
    if "\ufffd" in text and set(piece) <= byte_letters().keys():
        return bytes(byte_letters()[letter] for letter in piece)
    return text.encode()
