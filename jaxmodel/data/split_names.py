"""Detecting the splits that a data set comes with, from names such as `train.jsonl` and `dev/`.

A word alone proves nothing: `blood-test.txt` and `eval.py` are ordinary files. So a name is
compared with the others in its folder.
"""

import collections
import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

from jaxmodel.data.readers.detect import is_named_records, suffix_of, unpacked_name

SplitName = Literal["train", "valid", "test"]

_UNAMBIGUOUS_WORDS = ("valid", "validation", "val")
_SPLITS: dict[str, SplitName] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys((*_UNAMBIGUOUS_WORDS, "dev", "eval"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_PLAIN_SUFFIXES = {"", ".txt", ".text", ".raw", ".tokens", *(f".{word}" for word in _SPLITS)}


@dataclasses.dataclass
class _Entry:
    """A file or a folder, and the size of each file in it."""

    path: Path
    sizes: dict[Path, int]

    @functools.cached_property
    def words(self) -> list[str]:
        """The words of its name, without an extension or a shard's number."""
        name = self.path.name.lower()
        if self.path in self.sizes and (suffix := suffix_of(self.path))[1:] not in _SPLITS:
            name = unpacked_name(self.path).removesuffix(suffix)
        return [word for word in re.split(r"[\W\d_]+", name) if word not in ("", "of")]

    @functools.cached_property
    def word(self) -> str | None:
        return next((word for word in self.words if word in _SPLITS), None)

    @property
    def split(self) -> SplitName | None:
        return _SPLITS.get(self.word or "")

    @property
    def stem(self) -> tuple[str, ...]:
        """The other words of its name, which the splits of one data set share."""
        return tuple(word for word in self.words if word != self.word)

    @property
    def is_records(self) -> bool:
        return self._mostly(filter(is_named_records, self.sizes))

    @property
    def is_plain(self) -> bool:
        """Whether it is data by its extensions, and so no source code or documentation."""
        return self.is_records or self._mostly(
            p for p in self.sizes if suffix_of(p) in _PLAIN_SUFFIXES
        )

    def _mostly(self, files: Iterable[Path]) -> bool:
        return 2 * sum(map(self.sizes.__getitem__, files)) > sum(self.sizes.values())

    def children(self) -> list["_Entry"]:
        below: dict[str, dict[Path, int]] = collections.defaultdict(dict)
        depth = len(self.path.parts)
        for file, size in self.sizes.items():
            if file != self.path:
                below[file.parts[depth]][file] = size
        return [_Entry(self.path / name, sizes) for name, sizes in below.items()]


def _split_among(entries: Sequence[_Entry], *, any_extension: bool) -> list[_Entry]:
    """The entries of one folder that are the splits of a data set."""
    training = [entry for entry in entries if entry.split == "train"]
    others = [entry for entry in entries if entry.split in ("valid", "test")]
    stems = {entry.stem for entry in training}
    plain = [entry for entry in others if entry.is_plain]
    unambiguous = [
        e
        for e in plain
        if (e.word in _UNAMBIGUOUS_WORDS or e.is_records) and (training or not e.stem)
    ]
    plain_stems = stems | {entry.stem for entry in unambiguous}
    if plain:
        plain_stems |= {entry.stem for entry in entries if entry.stem and not entry.split}
    held_out = [
        entry
        for entry in others
        if (entry.stem in plain_stems if entry.is_plain else any_extension and entry.stem in stems)
    ]
    return held_out and [*training, *held_out]


def _search(entries: Sequence[_Entry], *, any_extension: bool) -> Iterator[tuple[Path, SplitName]]:
    found = {entry.path for entry in _split_among(entries, any_extension=any_extension)}
    for entry in entries:
        if entry.path in found and entry.split:
            yield from dict.fromkeys(entry.sizes, entry.split).items()
        else:
            yield from _search(entry.children(), any_extension=any_extension)


def find_splits(named: Mapping[Path, Sequence[Path]]) -> dict[Path, SplitName]:
    """The split of each file that has one, given the files under each named path.

    Code and other files that are not plain data are a split only if they are most of the bytes.
    Where nothing would be left to train on, there is no split.
    """
    entries = [
        _Entry(path, {file: file.stat().st_size for file in files}) for path, files in named.items()
    ]
    sizes = {file: size for entry in entries for file, size in entry.sizes.items()}
    top = entries[0].children() if len(entries) == 1 else entries
    splits = dict(_search(top, any_extension=True))
    if 2 * sum(map(sizes.__getitem__, splits)) <= sum(sizes.values()):
        splits = dict(_search(top, any_extension=False))
    return splits if any(splits.get(file, "train") == "train" for file in sizes) else {}
