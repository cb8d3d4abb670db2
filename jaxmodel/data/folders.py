"""Which of a folder's files are its data."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from jaxmodel.data.readers.base import is_zstd
from jaxmodel.data.readers.detect import (
    UNREADABLE,
    FileFormat,
    detect_format,
    is_archive,
    is_named_text,
    readable_format,
    starts_like_records,
    suffix_of,
    unpacked_name,
)
from jaxmodel.data.split_names import find_splits
from jaxmodel.formats.run_paths import holds_run
from jaxmodel.support.errors import InputError, notice
from jaxmodel.support.files import real_path

_CARD = re.compile(
    r"(readme|licen[cs]e|citation)(\.(md|txt|rst|cff|bib))?"
    r"|(dataset_infos?|dataset_dict|state)\.json",
    re.IGNORECASE,
)
_PROSE_SUFFIXES = (".txt", ".text")
_BEST_COPY = (
    *(FileFormat.JSON_LINES, FileFormat.JSON, FileFormat.PARQUET),
    *(FileFormat.ARROW, FileFormat.CSV, FileFormat.TEXT),
)

_Formats = Mapping[Path, FileFormat]


class FolderData(NamedTuple):
    """A folder's data files, and its other files.

    Attributes:
        cards: The README and the like of a data set.
        has_tables: Its tables or packed files are read.
    """

    files: list[Path]
    cards: list[Path]
    skipped: list[Path]
    has_tables: bool


def is_card(path: Path) -> bool:
    return _CARD.fullmatch(path.name) is not None


def _is_own_output(path: Path) -> bool:
    """Whether this process prints to it, as after `> train.log`."""
    with contextlib.suppress(OSError):
        return any(os.path.samestat(path.stat(), os.fstat(stream)) for stream in (1, 2))
    return False


def _holds_model(folder: Path) -> bool:
    return (folder / "config.json").is_file() and any(folder.glob("*.safetensors"))


def _walk(folder: Path, excluded: frozenset[Path]) -> Iterator[Path]:
    """The files that are not hidden, by name. Links are followed, except to `excluded` paths."""
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}; check the path") from None
    excluded |= {real_path(folder)}
    for path in (folder / name for name in names if not name.startswith(".")):
        if real_path(path) in excluded or _is_own_output(path):
            continue
        if not path.is_dir():
            yield path
        elif holds_run(path) or _holds_model(path):
            notice(f"{path} holds a run or a model, and is not read as data")
        else:
            yield from _walk(path, excluded)


def _is_cached_table(path: Path) -> bool:
    """`datasets` keeps the results of `map` and `filter` beside a saved data set."""
    return path.match("cache-*.arrow") and (path.parent / "state.json").is_file()


def _formats(folder: Path, excluded: frozenset[Path]) -> _Formats:
    if real_path(folder) in excluded or holds_run(folder):
        raise InputError(
            f"{folder} is where a run or its data cache is written, so it cannot be the data too; "
            "name the data files themselves, or write to another folder"
        )
    formats = {
        path: detect_format(path) if path.is_file() else FileFormat.BINARY
        for path in _walk(folder, excluded)
        if not _is_cached_table(path)
    }
    for path, format in formats.items():
        if path.suffix == ".idx" and path.with_suffix(".bin").exists():
            raise InputError(f"{folder} holds token files; name the prefix, {path.with_suffix('')}")
        # Skipping these would drop data: a file that was never fetched, or text in UTF-32.
        has_nuls = format is FileFormat.BINARY and path.is_file()
        if format is FileFormat.LFS_POINTER or (has_nuls and is_named_text(path)):
            readable_format(path)
    return formats


def _is_always_read(path: Path, format: FileFormat) -> bool:
    """Text and JSON Lines are data wherever they lie. A table may be a side file."""
    is_lines = format is FileFormat.JSON and suffix_of(path) != ".json"
    return (is_lines or format in (FileFormat.TEXT, FileFormat.JSON_LINES)) and not is_zstd(path)


def folder_data(folder: Path, excluded: frozenset[Path]) -> FolderData:
    """Its text and JSON Lines, and its tables and packed files if those are the main data."""
    formats = _formats(folder, excluded)
    plain = [path for path, format in formats.items() if _is_always_read(path, format)]
    files = [path for path in plain if not is_card(path)]
    cards = [path for path in plain if is_card(path)]
    rest = sorted(path for path in formats.keys() - plain if not is_card(path))
    tables = [p for p in rest if formats[p] not in UNREADABLE or (p.is_file() and is_archive(p))]
    if main := _main_table(folder, files, tables):
        if formats[main] in UNREADABLE:
            raise InputError(
                f"{main} is packed, and seems to be the data in {folder}; unpack it. "
                "If it is not data, move it away, or name the other files themselves"
            )
        files = _with_tables(main, {p: f for p, f in formats.items() if not is_card(p)})
    skipped = sorted(path for path in formats.keys() - files if not is_card(path))
    binary = [p for p in skipped if p.is_file() and formats[p] in UNREADABLE and not is_archive(p)]
    hint = f". If {binary[0]} is text, save it as UTF-8" if binary else ""
    if not files and (skipped or not cards):
        raise InputError(
            f"{folder} holds no text files; name text, JSON, a table or a .bin prefix{hint}"
        )
    if skipped:
        readable = [path for path in skipped if formats[path] not in UNREADABLE]
        notice(
            f"{folder}: skipped {len(skipped)} file(s) that are not its main data, such as "
            f"{(readable or skipped)[0]}{'; to read one, name it too' * bool(readable)}{hint}"
        )
    has_records = any(formats[path] is not FileFormat.TEXT for path in files)
    if cards and not (main or has_records or find_splits({folder: files})):
        return FolderData(plain, [], skipped, has_tables=False)
    return FolderData(files, cards, skipped, has_tables=main is not None)


def _size(path: Path) -> int:
    return path.stat().st_size


def _main_table(folder: Path, plain: list[Path], tables: list[Path]) -> Path | None:
    """The largest table or packed file, if those are the training split or most of the bytes."""

    def without_extensions(path: Path) -> Path:
        return path.parent / path.name.partition(".")[0]

    converted = set(map(without_extensions, plain))
    tables = [path for path in tables if without_extensions(path) not in converted]
    if not tables:
        return None
    splits = find_splits({folder: [*plain, *tables]})
    training = {path for path, split in splits.items() if split == "train"}
    # A split that is all small tables, beside other data, is a program's fixture.
    is_training = training and training.isdisjoint(plain) and not splits.keys().isdisjoint(plain)
    if is_training or sum(map(_size, tables)) > sum(map(_size, plain)):
        return max(sorted(training.intersection(tables)) or tables, key=_size)
    return None


def _with_tables(main: Path, formats: _Formats) -> list[Path]:
    """The data of a folder whose largest table is `main`: one copy of each file, and no scripts."""

    def is_data(path: Path) -> bool:
        if formats[path] is FileFormat.TEXT and formats[main] is not FileFormat.TEXT:
            return suffix_of(path) in _PROSE_SUFFIXES
        if formats[path] is FileFormat.JSON:
            return path == main or starts_like_records(path)
        return formats[path] not in UNREADABLE

    copies: dict[Path, Path] = {}
    for path in sorted(filter(is_data, formats), key=lambda p: _BEST_COPY.index(formats[p])):
        name = unpacked_name(path)
        is_text = formats[path] is FileFormat.TEXT
        copies.setdefault(path.with_name(name if is_text else Path(name).stem), path)
    kept = set(copies.values())
    return [path for path in formats if path in kept]
