"""Expanding paths into data files, leaving out dataset cards, run folders and test sets."""

import dataclasses
import glob
import os
from collections.abc import Collection, Sequence
from pathlib import Path

from jaxmodel.data.folders import folder_data, is_card
from jaxmodel.data.readers.detect import FileFormat, detect_format, is_named_json, readable_format
from jaxmodel.data.split_names import find_splits
from jaxmodel.support.errors import InputError, notice
from jaxmodel.support.files import PathLike, is_remote, local_path, real_path

_TABLES_WERE_PROSE = "tables are no longer read as prose"


@dataclasses.dataclass
class Listing:
    """The files that hold the data.

    Attributes:
        valid: The validation files of data that comes with a split of its own.
        corrections: Changes since run format 1 that alter what is read from these paths.
    """

    files: list[Path] = dataclasses.field(default_factory=list)
    valid: list[Path] = dataclasses.field(default_factory=list)
    corrections: list[str] = dataclasses.field(default_factory=list)


def label(paths: Sequence[PathLike]) -> str:
    """A short name for several paths, for messages."""
    return f"{paths[0]}" if len(paths) == 1 else f"{paths[0]} (and {len(paths) - 1} more)"


def _data_files(folder: Path, excluded: frozenset[Path], listing: Listing) -> list[Path]:
    data = folder_data(folder, excluded)
    if any(path.is_file() and detect_format(path) is FileFormat.CSV for path in data.skipped):
        listing.corrections.append(_TABLES_WERE_PROSE)
    if data.has_tables:
        listing.corrections.append("a folder's tables and packed files are now read")
    if data.cards:
        _leave_out_cards(data.cards, listing)
    return data.files


def _leave_out_cards(cards: Collection[Path], listing: Listing) -> None:
    notice(f"{label(sorted(cards))} describes the data, and is not read")
    listing.corrections.append("a data set's card is no longer read as prose")


def _files(name: str, excluded: frozenset[Path], listing: Listing) -> list[Path]:
    path = local_path(name)
    if is_remote(name):
        raise InputError(f"{name} is not a local path; copy or mount the data on each host")
    if not name or not os.path.exists(path):
        near = sorted(glob.glob(f"{glob.escape(str(path))}*.idx")) if name else []
        fix = f"did you mean {near[0].removesuffix('.idx')}?" if near else "check the path"
        raise InputError(f"there is no file, folder or .bin/.idx prefix {name!r}; {fix}")
    if path.is_dir():
        return _data_files(path, excluded, listing)
    if not path.is_file():
        raise InputError(f"{name} is a pipe or a device; save the data to a file")
    if readable_format(path) is FileFormat.CSV:
        listing.corrections.append(_TABLES_WERE_PROSE)
    return [path]


def list_files(
    names: Sequence[str], *, exclude: Sequence[PathLike] = (), held_out: bool = False
) -> Listing:
    """The data files in these files and folders.

    Several names are read like the entries of one folder, since `set/*` expands to them.

    Args:
        exclude: What is left out of folders.
        held_out: The paths are validation data, so the training files of a split are left out.
    """
    listing, excluded = Listing(), frozenset(map(real_path, exclude))
    named = [(local_path(name), _files(name, excluded, listing)) for name in names]
    cards = {path for path, files in named if files == [path] and is_card(path)}
    splits = find_splits({path: [p for p in files if not is_card(p)] for path, files in named})
    if splits and cards:
        _leave_out_cards(cards, listing)
        named = [(path, files) for path, files in named if path not in cards]
    held_back = []
    for path, files in named:
        valid, test = ([p for p in files if splits.get(p) == split] for split in ("valid", "test"))
        if held_out:
            used = (valid or test) if "train" in map(splits.get, files) else files
            if used and used != files:
                notice(f"{path} has a split of its own, so only {label(used)} is scored")
            listing.files += used
        else:
            listing.files += [p for p in files if splits.get(p, "train") == "train"]
            listing.valid += valid
            held_back += valid + test
    if held_back:
        notice(
            f"{label(names)} has a split of its own: {label(held_back)} is kept out of training; "
            "to train on it, name it apart, with a weight before each path"
        )
        listing.corrections.append("validation and test files are no longer trained on")
    if any(
        not is_named_json(path) and detect_format(path) is FileFormat.JSON_LINES
        for path in listing.files
    ):
        listing.corrections.append("JSON Lines under another name are no longer read as prose")
    return listing
