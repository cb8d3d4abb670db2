"""JSON that is not one record a line: arrays of records, and records over several lines."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from jaxmodel.data.readers.base import Located, text_chunks
from jaxmodel.data.readers.json_lines import checked_record
from jaxmodel.support.errors import InputError

_SPACE = re.compile(r"[\s\ufeff]*")
_LONGEST_LITERAL = 16  # An error this near the end of what was read may come from the cut.
_DECODER = json.JSONDecoder()


class _Cursor:
    """A position in a file's text. Only the record at hand is in memory, and not the array."""

    def __init__(self, path: Path) -> None:
        self._path, self._chunks = path, text_chunks(path)
        self._text, self._at, self._line = "", 0, 1

    def _read_more(self) -> bool:
        """At least doubles the text that is left, so a long record is parsed few times."""
        pieces, size = [self._text[self._at :]], 0
        while size <= len(pieces[0]) and (chunk := next(self._chunks, None)) is not None:
            pieces.append(chunk)
            size += len(chunk)
        if size:
            self._text, self._at = "".join(pieces), 0
        return size > 0

    def _move_to(self, at: int) -> None:
        self._line += self._text.count("\n", self._at, at)
        self._at = at

    def peek(self) -> str:
        """The next character that is not space. It is empty at the end of the file."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._move_to(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def record(self, number: int) -> Located:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                near_end = len(self._text) - error.pos < _LONGEST_LITERAL
                if not ((near_end or "Unterminated" in error.msg) and self._read_more()):
                    self._move_to(error.pos)
                    raise self.error(error.msg) from None
            except (ValueError, RecursionError) as error:
                raise self.error(str(error)) from None
        text, where = self._text[self._at : end], f"{self._path}, line {self._line}"
        self._move_to(end)
        return checked_record(value, text, f"{where} (record {number})")

    def error(self, reason: str) -> InputError:
        return InputError(
            f"{self._path}, line {self._line}: not JSON ({reason}); repair it, or copy it again"
        )


def read(path: Path, wanted: Collection[str]) -> Iterator[Located]:
    cursor, number = _Cursor(path), 0
    while cursor.peek():
        is_array = cursor.take("[")
        while not (is_array and cursor.take("]")):
            number += 1
            yield cursor.record(number)
            if not is_array:
                break
            if not cursor.take(",") and cursor.peek() != "]":
                raise cursor.error("expecting ',' or ']' after a record")
