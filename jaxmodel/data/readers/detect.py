"""A data file's format, from its name and its first bytes."""

import enum
import re
from pathlib import Path

import webencodings

from jaxmodel.data.readers.base import byte_chunks
from jaxmodel.support.errors import InputError
from jaxmodel.support.files import nul_error

_TEXT_SUFFIXES = (".txt", ".text", ".md")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_PACKED = re.compile(r"\.(gz|zst|zstd)\Z")
_USUAL_KEY = r'"(text|messages|conversations|prompt|instruction)"\s*:'
# A line with one of a data set's usual keys, and then another object or nothing.
_JSON_LINES = re.compile(rf"\s*\{{[^\r\n]*{_USUAL_KEY}[^\r\n]*+\s*(\{{|\Z)")
_JSON_VALUES = re.compile(r"\s*(\[|\{\s*[\r\n])")
_JSON_RECORDS = re.compile(rf"\s*(\[\s*\{{|\{{.*{_USUAL_KEY})", re.DOTALL)
_LFS_POINTER = "version https://git-lfs.github.com/spec/"
_PARQUET_MAGIC = "PAR1\x15"
_HEAD_BYTES = 4096
_ARCHIVES = (".xz", ".bz2", ".lz4", ".zip", ".tar", ".tgz", ".7z")
_SPREADSHEETS = (".xlsx", ".xls", ".ods")


class FileFormat(enum.Enum):
    """The values are part of the keys of cached tokens."""

    TEXT = 0
    JSON_LINES = 1
    JSON = 2
    CSV = 3
    PARQUET = 4
    ARROW = 5
    LFS_POINTER = 6
    BINARY = 7


UNREADABLE = (FileFormat.LFS_POINTER, FileFormat.BINARY)
"""The formats that have no reader."""

_TABLES = {
    **dict.fromkeys((".csv", ".tsv"), FileFormat.CSV),
    **dict.fromkeys((".parquet", ".pq"), FileFormat.PARQUET),
    **dict.fromkeys((".arrow", ".feather"), FileFormat.ARROW),
}


def unpacked_name(path: Path) -> str:
    """The name in lower case, without a `.gz` or `.zst`."""
    return _PACKED.sub("", path.name.lower())


def suffix_of(path: Path) -> str:
    return Path(unpacked_name(path)).suffix


def is_named_json(path: Path) -> bool:
    return suffix_of(path) in _JSON_SUFFIXES


def is_named_records(path: Path) -> bool:
    """Whether its extension says that it is JSON or a table."""
    return is_named_json(path) or suffix_of(path) in _TABLES


def is_named_text(path: Path) -> bool:
    """Whether its extension says that it is text or JSON."""
    return suffix_of(path) in _TEXT_SUFFIXES or is_named_json(path)


def is_archive(path: Path) -> bool:
    return suffix_of(path) in _ARCHIVES


def _head(path: Path) -> str:
    """The start of the text. Invalid bytes are left for the reader to report, with their line."""
    head = b""
    for chunk in byte_chunks(path, _HEAD_BYTES):
        if len(head := head + chunk) >= _HEAD_BYTES:
            break
    return webencodings.decode(head[:_HEAD_BYTES], "utf-8", errors="ignore")[0]


def starts_like_records(path: Path) -> bool:
    """Whether a JSON file looks like data, as a `package.json` or a list of labels does not."""
    return _JSON_RECORDS.match(_head(path)) is not None


def detect_format(path: Path) -> FileFormat:
    text = _head(path)
    if text.startswith(_LFS_POINTER):
        return FileFormat.LFS_POINTER
    if text.startswith(_PARQUET_MAGIC):
        return FileFormat.PARQUET
    if suffix_of(path) in _TABLES:
        return _TABLES[suffix_of(path)]
    if "\0" in text:
        return FileFormat.BINARY
    if is_named_json(path):
        return FileFormat.JSON if _JSON_VALUES.match(text) else FileFormat.JSON_LINES
    return FileFormat.JSON_LINES if _JSON_LINES.match(text) else FileFormat.TEXT


def readable_format(path: Path) -> FileFormat:
    """The file's format. One that has no reader is refused."""
    match found := detect_format(path):
        case FileFormat.LFS_POINTER:
            raise InputError(f"{path} is a Git LFS pointer, not the data; run git lfs pull")
        case FileFormat.BINARY if is_archive(path):
            raise InputError(f"{path} is packed, and only gzip and Zstandard are read; unpack it")
        case FileFormat.BINARY if suffix_of(path) in _SPREADSHEETS:
            raise InputError(f"{path} is a spreadsheet; save it as CSV, in UTF-8")
        case FileFormat.BINARY:
            raise nul_error(path)
    return found
