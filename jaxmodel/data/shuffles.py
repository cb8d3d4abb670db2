"""The size of a source's shuffle indices, and their cache. Large ones are memory-mapped."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from jaxmodel.config.data import DataConfig
from jaxmodel.data.blend import parse_blend, samples_needed
from jaxmodel.data.corpus import split_points
from jaxmodel.data.indexed import bare_prefix, stated_size
from jaxmodel.support.atomic import atomic_paths
from jaxmodel.support.errors import InputError
from jaxmodel.support.files import local_path
from jaxmodel.support.memory import allocatable_memory, require_memory
from jaxmodel.support.scratch import scratch_folder

MAX_ORDER_ENTRIES = 2**31 - 1
"""The most samples, and the most sequences times epochs, that one source may have."""

MAPPED_FROM = 2**24
"""Shuffles of this many bytes go to a file."""

MakeArrays = Callable[[], Iterator[np.ndarray]]


class OrderSize(NamedTuple):
    """The lengths of the two shuffle indices, of sequences and of samples, over whole epochs."""

    epochs: int
    sequences: int
    samples: int

    @classmethod
    def covering(cls, samples: int, *, sequences: int, tokens: int, seq_len: int) -> Self:
        """The fewest epochs that hold this many samples."""
        epochs = -(-(samples * seq_len + 1) // tokens)
        return cls(epochs, epochs * sequences, (epochs * tokens - 1) // seq_len)

    @property
    def nbytes(self) -> int:
        return 4 * (self.sequences + self.samples)

    def require_fits(self, name: object) -> None:
        """Refuse an order that is too large. Only one index is in memory at a time."""
        longer = max(self.sequences, self.samples)
        fix = "train for fewer steps, or cut the data into several files and blend them"
        if longer > MAX_ORDER_ENTRIES:
            raise InputError(
                f"{name}: {self.epochs} epoch(s) have {self.sequences} sequences and "
                f"{self.samples} samples, and the limit is {MAX_ORDER_ENTRIES}; {fix}"
            )
        require_memory(4 * longer, allocatable_memory(), f"shuffling {name}", fix)


def require_order_fits(config: DataConfig, *, seq_len: int, samples: int) -> None:
    """Refuse at once what cannot be shuffled. Of token files that exist, the header is read."""
    if not 0 < samples <= MAX_ORDER_ENTRIES:
        raise InputError(
            f"a run takes 1 to {MAX_ORDER_ENTRIES} samples, not {samples}; "
            "change the steps or the batch size"
        )
    names, weights = parse_blend(config.paths)
    wanted = samples_needed(weights, samples) if weights else [0] * len(names)
    for name, count in zip(names, [samples] if len(names) == 1 else wanted, strict=True):
        if size := stated_size(bare_prefix(local_path(name))):
            sequences, tokens = size
            if not config.valid_paths:
                sequences = split_points(sequences, config.split)[0]
            # Counting all tokens as training's can only understate the epochs.
            order = OrderSize.covering(count, sequences=sequences, tokens=tokens, seq_len=seq_len)
            order.require_fits(name)


def cached_arrays(
    make: MakeArrays,
    *,
    nbytes: int,
    key: Callable[[], str],
    cache_dir: Path | None,
) -> list[np.ndarray]:
    """The arrays that `make` yields. Large ones are mapped, and kept in `cache_dir` under `key`."""
    if nbytes < MAPPED_FROM:
        return list(make())
    parent = cache_dir or Path(tempfile.gettempdir())
    try:
        if cache_dir:
            return _cached(make, nbytes, cache_dir / f"order-{key()}")
        with scratch_folder(parent) as scratch:
            return _write_and_map(make, nbytes, scratch / "order", parent)
    except InputError:
        raise
    except (OSError, ValueError, EOFError) as error:
        raise InputError(
            f"cannot keep the order of the samples in {parent} ({error}); empty it of order-* "
            "folders, or name another disk with TMPDIR or as the data cache"
        ) from None


def _cached(make: MakeArrays, nbytes: int, folder: Path) -> list[np.ndarray]:
    if folder.is_dir():
        return _mapped(folder)
    arrays: list[np.ndarray] = []
    try:
        with atomic_paths(folder, durable=True) as (temporary,):
            arrays = _write_and_map(make, nbytes, temporary, folder.parent)
    except OSError:
        if not arrays:  # Only caching them failed, as when another host has done so first.
            raise
    return arrays


def _write_and_map(make: MakeArrays, nbytes: int, folder: Path, parent: Path) -> list[np.ndarray]:
    """The memory maps stay valid when `folder` is renamed or removed. Errors name `parent`."""
    free = shutil.disk_usage(parent).free
    fix = "free some, or name a larger disk with TMPDIR or as the data cache"
    require_memory(nbytes, free, f"the order of the samples, in {parent},", fix)
    folder.mkdir()
    for array in make():  # Not `enumerate`, which would hold on to the array.
        np.save(folder / f"{len(os.listdir(folder))}.npy", array)
        del array  # Free it before the next one is made.
    return _mapped(folder)


def _mapped(folder: Path) -> list[np.ndarray]:
    return [np.asarray(np.load(path, mmap_mode="r")) for path in sorted(folder.glob("*.npy"))]
