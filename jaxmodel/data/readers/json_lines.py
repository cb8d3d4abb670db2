"""JSON Lines: one record on each line."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path

from jaxmodel.data.readers.base import Located, text_lines
from jaxmodel.support.errors import InputError


def read(path: Path, wanted: Collection[str]) -> Iterator[Located]:
    for number, line in enumerate(text_lines(path), 1):
        # Files that were joined with `cat` keep their byte-order marks.
        if line := line.lstrip("\ufeff").strip():
            yield _record(line, f"{path}, line {number}")


def _record(line: str, where: str) -> Located:
    if line.startswith("["):
        raise InputError(f"{where}: a JSON array; jq -c '.[]' writes one object on each line")
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise InputError(f"{where}: not JSON ({reason}); write one object on each line") from None
    return checked_record(value, line, where)


def checked_record(value: object, text: str, where: str) -> Located:
    """`value` is what `text` was parsed to."""
    if not isinstance(value, dict):
        raise InputError(
            f'{where}: not a JSON object; write each record as {{"text": ...}} '
            'or {"messages": [...]}'
        )
    if value and all(isinstance(column, dict) and "0" in column for column in value.values()):
        raise InputError(
            f"{where}: holds whole columns, as pandas writes by default; "
            'save it with to_json(orient="records")'
        )
    if "\\u" in text:
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise InputError(
                f"{where}: holds half of a surrogate pair; repair or remove the record"
            ) from None
    return Located(value, where)
