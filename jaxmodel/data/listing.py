"""The files that paths stand for: a folder's data, without its card, its runs or its test set."""

import dataclasses
import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxmodel.data.kinds import Kind, is_named_json, kind_of, require_readable, suffix_of
from jaxmodel.errors import InputError, notice
from jaxmodel.files import PathLike, is_remote, local_path
from jaxmodel.formats.folders import is_run

_CARD = re.compile(
    r"(readme|licen[cs]e|citation)(\.(md|txt|rst|cff|bib))?"
    r"|(dataset_infos?|dataset_dict|state)\.json",
    re.IGNORECASE,
)
_PART_WORDS = {
    "train": {"train", "training"},
    "valid": {"valid", "validation", "val", "dev", "eval"},
    "test": {"test", "testing"},
}
# Only such files belong to a part: `train.py` and `test_x.py` are no split.
_PART_SUFFIXES = {"", ".txt", ".text", ".raw", ".tokens", ".train", ".valid", ".dev", ".test"}


@dataclasses.dataclass
class Listing:
    """Text and JSON Lines files.

    Attributes:
        valid: The validation files of folders that come with a split of their own.
        corrections: Why a run folder of version 1 may have read something else here.
    """

    files: list[Path] = dataclasses.field(default_factory=list)
    valid: list[Path] = dataclasses.field(default_factory=list)
    corrections: list[str] = dataclasses.field(default_factory=list)


def label(paths: Sequence[PathLike]) -> str:
    """What messages call several paths together."""
    return f"{paths[0]}" if len(paths) == 1 else f"{paths[0]} (and {len(paths) - 1} more)"


def _walk(folder: Path, closed: frozenset[Path]) -> Iterator[Path]:
    """The files that are not hidden, by name. Links are followed, though not to a `closed` path."""
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}; check the path") from None
    closed |= {folder.resolve()}
    for path in (folder / name for name in names if not name.startswith(".")):
        if Path(os.path.realpath(path)) in closed:
            continue
        if not path.is_dir():
            yield path
        elif is_run(path):
            notice(f"{path} is a run folder, and is not read as data")
        else:
            yield from _walk(path, closed)


def _data_files(folder: Path, closed: frozenset[Path], listing: Listing) -> list[Path]:
    """A folder's readable files. A data set's card is none of them."""
    if folder.resolve() in closed or is_run(folder):
        raise InputError(
            f"{folder} is where a run or its data cache is written, so it cannot be the data too; "
            "name the data files themselves, or write to another folder"
        )
    kinds = {
        path: kind_of(path) if path.is_file() else Kind.BINARY for path in _walk(folder, closed)
    }
    for path, kind in kinds.items():
        if path.suffix == ".idx" and path.with_suffix(".bin").exists():
            raise InputError(f"{folder} holds token files; name the prefix, {path.with_suffix('')}")
        if kind is Kind.LFS_POINTER:
            require_readable(path)
    readable = [path for path, kind in kinds.items() if kind in (Kind.TEXT, Kind.JSON_LINES)]
    tables = [path for path, kind in kinds.items() if kind is Kind.TABLE]
    skipped = [*tables, *(path for path, kind in kinds.items() if kind is Kind.BINARY)]
    data = [path for path in readable if not _CARD.fullmatch(path.name)]
    if tables and all(path.suffix == ".py" for path in data):
        require_readable(tables[0])
    if not readable or (skipped and not data):
        raise InputError(f"{folder} holds no text files; name text, JSON Lines or a .bin prefix")
    if skipped:
        notice(f"{folder}: skipped {len(skipped)} file(s) that are not text, such as {skipped[0]}")
    if any(suffix_of(path) in (".csv", ".tsv") for path in tables):
        listing.corrections.append("tables are no longer read as prose")

    is_data_set = tables or _parts(folder, data) or any(kinds[p] is Kind.JSON_LINES for p in data)
    if not is_data_set or len(data) == len(readable):
        return readable
    notice(f"{label(sorted(set(readable) - set(data)))} describes the data, and is not read")
    listing.corrections.append("a data set's card is no longer read as prose")
    return data


def _part(path: Path) -> str | None:
    """The key of `_PART_WORDS`, by the first name in the path that has one of its words."""
    if suffix_of(path) in _PART_SUFFIXES or is_named_json(path):
        for name in path.parts:
            words = set(re.split(r"[-_.\d]+", name.lower()))
            if part := next((part for part, known in _PART_WORDS.items() if words & known), None):
                return part
    return None


def _parts(folder: Path, files: Sequence[Path]) -> dict[Path, str | None]:
    """Each file's part, if the folder has a split of its own. One telling name is not enough."""
    parts = {path: _part(path.relative_to(folder)) for path in files}
    named = set(parts.values())
    is_plain = any(
        part == "valid" and re.match(r"valid(ation)?(\.|$)", path.relative_to(folder).parts[0])
        for path, part in parts.items()
    )
    has_split = ("train" in named and named & {"valid", "test"}) or (is_plain and None in named)
    return parts if has_split else {}


def _add_folder(folder: Path, closed: frozenset[Path], listing: Listing, held_out: bool) -> None:
    files = _data_files(folder, closed, listing)
    parts = _parts(folder, files)
    valid, test = ([p for p in files if parts.get(p) == part] for part in ("valid", "test"))
    if held_out:
        listing.files += (valid or test) if "train" in parts.values() else files
        return
    listing.files += [path for path in files if parts.get(path) not in ("valid", "test")]
    listing.valid += valid
    if parts:
        notice(f"{folder} has a split of its own: {label(valid + test)} is kept out of training")
        listing.corrections.append("a folder's validation and test files are no longer trained on")


def list_files(
    names: Sequence[str], *, exclude: Sequence[PathLike] = (), held_out: bool = False
) -> Listing:
    """The files that these files and folders stand for.

    Args:
        exclude: What is left out of folders.
        held_out: The paths are validation data, so a folder's training files are left out.
    """
    listing, closed = Listing(), frozenset(local_path(path).resolve() for path in exclude)
    for name in names:
        path = local_path(name)
        if is_remote(name):
            raise InputError(f"{name} is not a local path; copy or mount the data on each host")
        if not name or not os.path.exists(path):
            near = sorted(glob.glob(f"{glob.escape(str(path))}*.idx")) if name else []
            fix = f"did you mean {near[0].removesuffix('.idx')}?" if near else "check the path"
            raise InputError(f"there is no file, folder or .bin/.idx prefix {name!r}; {fix}")
        if path.is_dir():
            _add_folder(path, closed, listing, held_out)
        elif path.is_file():
            require_readable(path)
            listing.files.append(path)
        else:
            raise InputError(f"{name} is a pipe or a device; save the data to a file")
    named = [path for path in map(local_path, names) if not held_out and path.is_file()]
    parts = {_part(Path(path.name)): path for path in named}
    if "train" in parts and (held := parts.get("valid") or parts.get("test")):
        notice(f"{held} is named as training data; name its folder to keep it out of training")
    if any(not is_named_json(path) and kind_of(path) is Kind.JSON_LINES for path in listing.files):
        listing.corrections.append("JSON Lines under another name are no longer read as prose")
    return listing
