"""A run folder, on a disk or in a bucket: its record, and which checkpoints are whole.

    run.json            the format version, the config, and how the weights are stacked
    tokenizer/          the files that travel with the weights
    checkpoints/STEP/   one Orbax checkpoint, whole once it holds Orbax's commit file

A bucket can neither append nor rename a folder, so nothing here does.
"""

import dataclasses
import json
import os
from collections.abc import Mapping

import numpy as np
from etils import epath

from jaxmodel.checkpoint.storage import accessing, brief, storage_path, write_whole
from jaxmodel.config import RunConfig
from jaxmodel.config.weights import weight_specs
from jaxmodel.errors import InputError, notice
from jaxmodel.files import PathLike, decode_text, is_remote, parse_json, require_version
from jaxmodel.formats.stored import Assets, StoredModel

RUN_VERSION = 1
COMMIT_FILE = "commit_success.txt"
_RECORD = "run.json"


@dataclasses.dataclass(frozen=True)
class Record:
    """What `run.json` holds.

    Attributes:
        data: The fingerprint of the training data.
        stacks: For each array that stacks repeated layers, the names of its weights in order.
    """

    config: RunConfig
    data: str
    stacks: Mapping[str, tuple[str, ...]]


class RunFolder:
    """Reads and writes all of a run folder but the arrays."""

    def __init__(self, path: PathLike) -> None:
        self.name = os.fspath(path)
        self.path = storage_path(path)

    def __str__(self) -> str:
        return self.name

    def has_record(self) -> bool:
        with accessing(self):
            return (self.path / _RECORD).exists()

    def has_checkpoint(self) -> bool:
        return self.has_record() and bool(self.steps())

    def read_record(self) -> Record:
        source = os.path.join(self.name, _RECORD)
        with accessing(source):
            stored = parse_json(decode_text((self.path / _RECORD).read_bytes(), source), source)
        require_version(source, stored.get("version"), RUN_VERSION)
        try:
            stacks = {key: tuple(map(str, names)) for key, names in stored["stacks"].items()}
            return Record(RunConfig.from_dict(stored["config"]), stored["data"], stacks)
        except (InputError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{source} is damaged ({error}); repair or restore it") from None

    def write_record(self, record: Record, assets: Assets) -> None:
        stored = {
            "version": RUN_VERSION,
            "config": record.config.to_dict(),
            "data": record.data,
            "stacks": record.stacks,
        }
        with accessing(self):
            for name, _ in self.read_assets().files:
                if assets.get(name) is None:
                    (self.path / "tokenizer" / name).unlink()
            # The record goes first: it is what marks the other files as this run's own.
            write_whole(self.path / _RECORD, json.dumps(stored, indent=2).encode() + b"\n")
            for name, content in assets.files:
                write_whole(self.path / "tokenizer" / name, content)

    def read_assets(self) -> Assets:
        with accessing(self):
            files = self._children("tokenizer")
            return Assets(tuple((file.name, file.read_bytes()) for file in files))

    def checkpoint(self, step: int) -> epath.Path:
        return self.path / "checkpoints" / str(step)

    def steps(self, *, whole: bool = True) -> list[int]:
        """The steps of the whole checkpoints, or of the half-written ones, oldest first."""
        with accessing(self):
            names = [child.name for child in self._children("checkpoints")]
            steps = {int(name) for name in names if name.isascii() and name.isdigit()}
            return sorted(s for s in steps if (self.checkpoint(s) / COMMIT_FILE).exists() == whole)

    def latest_step(self) -> int | None:
        """The newest whole checkpoint. Half-written ones after it are passed over, aloud."""
        latest = max(self.steps(), default=None)
        for step in self.steps(whole=False):
            if latest is None or step > latest:
                notice(f"passing over the half-written checkpoint of step {step} in {self}")
        return latest

    def delete(self, step: int) -> None:
        # The commit file goes first, so that a half-deleted checkpoint never counts as whole.
        (self.checkpoint(step) / COMMIT_FILE).unlink(missing_ok=True)
        self.checkpoint(step).rmtree(missing_ok=True)

    def _children(self, name: str) -> list[epath.Path]:
        folder = self.path / name
        children = folder.iterdir() if folder.exists() else ()
        return sorted(c for c in children if c != folder and not c.name.startswith("."))


def open_run(path: PathLike, *, step: int | None = None) -> StoredModel:
    """The weights of a run's newest whole checkpoint, or of the one at `step`."""
    folder = RunFolder(path)
    if is_remote(path) and not folder.has_record():
        raise InputError(
            f"{folder} has no {_RECORD}, and only run folders are read from a bucket; "
            "check the path, or copy the model to a disk"
        )
    record = folder.read_record()
    step = folder.latest_step() if step is None else step
    if step is None:
        raise InputError(f"{folder} has no whole checkpoint yet; let it train until it saves")
    if step not in (steps := folder.steps()):
        raise InputError(f"{folder} has no checkpoint of step {step}; choose from {steps}")
    reader = _WeightReader(folder.checkpoint(step), record)
    return StoredModel(record.config.model, reader, folder.read_assets())


class _WeightReader:
    """Reads single weights. A stack is held only until each of its layers has been read."""

    def __init__(self, checkpoint: epath.Path, record: Record) -> None:
        self._checkpoint = checkpoint
        self._specs = weight_specs(record.config.model)
        self._stacks = record.stacks
        self._homes = {name: key for key, names in record.stacks.items() for name in names}
        self._unread: dict[str, np.ndarray] = {}

    def __call__(self, name: str) -> np.ndarray:
        shape = self._specs[name].shape
        if name not in self._homes:
            return self._read(name, shape)
        if name not in self._unread:
            names = self._stacks[self._homes[name]]
            stack = self._read(self._homes[name], (len(names), *shape))
            self._unread.update(zip(names, stack, strict=True))
        return self._unread.pop(name)

    def _read(self, key: str, shape: tuple[int, ...]) -> np.ndarray:
        # Orbax is slow to import, and most models are not loaded from a run.
        from jaxmodel.checkpoint.runs_arrays import read_weight

        array = read_weight(self._checkpoint, key)
        if array.shape != shape:
            raise damaged(self._checkpoint, f"{key} is {array.shape}, and the config says {shape}")
        return array


def damaged(checkpoint: epath.Path, cause: object) -> InputError:
    """The error for a checkpoint that was whole once, and can no longer be read."""
    return InputError(
        f"cannot read the checkpoint {checkpoint} ({brief(cause)}); restore it, "
        "or move it away to use the one before"
    )
