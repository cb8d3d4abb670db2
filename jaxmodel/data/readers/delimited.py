"""CSV and TSV: a header that names the columns, and then one record in each row."""

import ast
import csv
import itertools
import json
import re
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from jaxmodel.data.readers.base import Located, text_lines
from jaxmodel.support.errors import InputError

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\0"  # No text holds it, so a table of one column may leave its commas unquoted.
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*')
_MAX_CELL = 2**31 - 1
_ALWAYS_NESTED = (
    *("messages", "conversations", "conversation"),
    *("history", "tools", "chat_template_kwargs"),
)
_NUMPY_MESSAGES = re.compile(r"\[\{'(role|content|from|value)': .*\}\s+\{'", re.DOTALL)
_MESSAGE_LIST = re.compile(r"""\[\s*\{.*["'](role|from)["']\s*:.*\}\s*\]""", re.DOTALL)


def read(path: Path, wanted: Collection[str]) -> Iterator[Located]:
    rows = _rows(path)
    header, where = next(rows, ([], ""))
    names = [_column_name(cell, wanted) for cell in header]
    for name in wanted:
        if names.count(name) > 1:
            raise InputError(f"{where}: two columns are named {name!r}; rename one")
    if names and not any(name in wanted for name in names):
        # Its rows need not fit: this may be a title, or the first record of a file with no header.
        columns = dict.fromkeys(filter(None, names), "")
        yield Located(columns, f"{where} (which must name the columns)")
    for cells, where in rows:
        if len(cells) < len(names) or any(cells[len(names) :]):
            raise InputError(
                f"{where}: has {len(cells)} cell(s), and the header {len(names)}; give each row "
                'every column, and put "quotes" around a cell that holds the separator'
            )
        if len(names) > 1 and [cell.lstrip("\ufeff") for cell in cells] == header:
            continue  # Files that were joined with `cat` repeat it.
        pairs = zip(names, cells, strict=False)
        yield Located({n: _value(n, cell, wanted, where) for n, cell in pairs if n}, where)


def _rows(path: Path) -> Iterator[tuple[list[str], str]]:
    """The rows that are not blank, each with the line on which it starts."""
    lines, skipped, delimiter = text_lines(path), 0, None
    for first in lines:
        if hint := _EXCEL_HINT.fullmatch(first):
            delimiter = hint[1]
        elif first.strip(f" {_DELIMITERS}"):
            break
        skipped += 1
    else:
        return
    csv.field_size_limit(_MAX_CELL)
    ended = (f"{line}\n" for line in itertools.chain([first], lines))
    delimiter = delimiter or _delimiter(first)
    is_spaced = first.count(delimiter) == first.count(f"{delimiter} ") > 0
    reader = csv.reader(ended, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    start = skipped + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield cells, f"{path}, line {start}"
            start = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {start}: a quote is out of place ({error}); put quotes around "
            'the whole cell, and write each " inside it as ""'
        ) from None


def _delimiter(header: str) -> str:
    """The one that the header has most of. Excel writes semicolons in many countries."""
    return max(_NO_DELIMITER + _DELIMITERS, key=re.sub(r'"[^"]*"', "", header).count)


def _column_name(cell: str, wanted: Collection[str]) -> str:
    name = cell.strip()
    return name.lower() if name not in wanted and name.lower() in wanted else name


def _value(name: str, cell: str, wanted: Collection[str], where: str) -> Any:
    """A cell is text, unless it spells a list: as JSON, or as pandas writes Python's objects."""
    if name not in wanted or name == "text":
        return cell
    if name not in _ALWAYS_NESTED and not _MESSAGE_LIST.fullmatch(cell):
        return cell
    if not cell.strip():
        return None
    try:
        try:
            value = json.loads(cell)
        except ValueError:
            with warnings.catch_warnings(action="ignore"):
                value = ast.literal_eval(cell.strip())
        return json.loads(json.dumps(value, ensure_ascii=False).encode())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if name not in _ALWAYS_NESTED and not _NUMPY_MESSAGES.match(cell):
            return cell
        raise InputError(
            f'{where}: "{name}" is not JSON; write it with json.dumps, '
            "or save the table as Parquet or JSON Lines"
        ) from None
