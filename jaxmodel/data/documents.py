"""From data files to documents, through the reader of each file's format."""

from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from jaxmodel.data.layouts.choice import Choice, detect_layout, filled_columns, named_layout
from jaxmodel.data.layouts.table import KNOWN_COLUMNS, TEXT
from jaxmodel.data.listing import list_files
from jaxmodel.data.readers import arrow, delimited, json_lines, json_values, text
from jaxmodel.data.readers.base import Document, Located
from jaxmodel.data.readers.detect import FileFormat, detect_format, readable_format
from jaxmodel.support.errors import InputError, notice
from jaxmodel.support.files import PathLike

RECORD_READERS: dict[FileFormat, Callable[[Path, Collection[str]], Iterator[Located]]] = {
    FileFormat.JSON_LINES: json_lines.read,
    FileFormat.JSON: json_values.read,
    FileFormat.CSV: delimited.read,
    FileFormat.PARQUET: arrow.read_parquet,
    FileFormat.ARROW: arrow.read_arrow,
}
"""Each takes a file, and the names of the columns whose values may be needed."""

_HAVE_EMPTY_CELLS = (FileFormat.PARQUET, FileFormat.ARROW)
_LAYOUTS_KEPT = 256
_Detected = dict[tuple[int, tuple[str, ...]], Choice]
"""A record's layout, by the number of its columns and the names of those that are not null."""


def find_files(paths: Sequence[str], *, exclude: Sequence[PathLike] = ()) -> list[Path]:
    """The files to train on, among these files and in these folders."""
    return list_files(paths, exclude=exclude).files


def holds_records(path: Path) -> bool:
    """Whether it has a document in each line or row, unlike a text file."""
    return detect_format(path) in RECORD_READERS


def check_columns(columns: Sequence[str], files: Sequence[Path]) -> None:
    """Say so if `columns` is given, and none of these files has columns."""
    if columns and not any(map(holds_records, files)):
        notice("--columns has no effect: the data has no JSON or tables")


def read_documents(*files: Path, columns: Sequence[str] = ()) -> Iterator[Document]:
    """The files' documents that are not empty. `columns` is that of `DataConfig`."""
    named = named_layout(columns) if columns else None
    detected: _Detected = {}  # For all files, so that a data set's shards give one notice.
    for path in files:
        format = readable_format(path)
        is_text = format is FileFormat.TEXT
        documents = text.read(path) if is_text else _records(path, format, named, detected)
        yield from (document for document in documents if document.content)


def _records(
    path: Path, format: FileFormat, named: Choice | None, detected: _Detected
) -> Iterator[Document]:
    wanted = set(named.names.values()) if named else KNOWN_COLUMNS
    left_out, first = 0, ""
    for record, where in RECORD_READERS[format](path, wanted):
        shape = len(record), filled_columns(record)
        try:
            choice = named or detected.get(shape) or detect_layout(record, path)
            content = choice.read(record)
            if content is None and choice.layout is TEXT and format not in _HAVE_EMPTY_CELLS:
                raise InputError(
                    f'"{choice.names["text"]}" is null; fill it in or remove the record'
                )
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        if len(detected) < _LAYOUTS_KEPT:
            detected[shape] = choice
        if content is None:
            left_out, first = left_out + 1, first or where
        else:
            yield Document(content, where)
    if left_out:
        notice(f"{left_out} record(s) have no text or no answer and are left out, first at {first}")
