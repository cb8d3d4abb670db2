"""A run folder, on a disk or in a bucket: its record, and which checkpoints are complete.

    run.json            the record: see `record.py`
    tokenizer/          the tokenizer, chat template and generation config
    checkpoints/STEP/   one Orbax checkpoint, of all that trains
    frozen/             the frozen weights that no base model holds, as a checkpoint of step 0

A bucket can neither append nor rename a folder, so nothing here does.
"""

import contextlib
import dataclasses
import json
import math
import os
from collections.abc import Iterator

from etils import epath

from jaxmodel.checkpoint.errors import CheckpointRemoved
from jaxmodel.checkpoint.record import RUN_VERSION, Record
from jaxmodel.checkpoint.storage import accessing, brief, is_transient, replace_file, storage_path
from jaxmodel.config.training import CONFIG_VERSION
from jaxmodel.formats.assets import ASSET_NAMES
from jaxmodel.formats.native import upgrade_v1
from jaxmodel.formats.stored import Assets
from jaxmodel.support.errors import InputError, notice
from jaxmodel.support.files import PathLike, decode_text, parse_json, require_version

COMMIT_FILE = "commit_success.txt"
RECORD = "run.json"
FROZEN = "frozen"
# Orbax writes the metadata first, the manifest after the last array, then the time of the commit
# into the metadata, and last the commit file.
_METADATA, _MANIFEST = "_CHECKPOINT_METADATA", "manifest.ocdbt"


class RunFolder:
    """Reads and writes all of a run folder but the arrays."""

    def __init__(self, path: PathLike) -> None:
        self.name = os.fspath(path)
        self.path = storage_path(path)

    def __str__(self) -> str:
        return self.name

    def has_record(self) -> bool:
        with accessing(self):
            return (self.path / RECORD).exists()

    def has_checkpoint(self) -> bool:
        return self.has_record() and bool(self.steps())

    def read_record(self) -> Record:
        source = os.path.join(self.name, RECORD)
        with accessing(source):
            stored = parse_json(decode_text((self.path / RECORD).read_bytes(), source), source)
        require_version(source, stored.get("version"), RUN_VERSION)
        try:
            record = Record.from_dict(stored, self._modified_time)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{source} is damaged ({error}); repair or restore it") from None
        return self._upgraded(record) if record.model_v1 else record

    def _upgraded(self, record: Record) -> Record:
        config = record.config
        # Only `--init` without a config kept the imported loss weights. Its optimiser shows that.
        adam = config.optimizer
        own_losses = adam.weight_decay > 0 or not math.isclose(adam.min_lr, adam.lr / 10)
        model = upgrade_v1(config.model, self.read_assets(), own_losses=own_losses)
        config = config.replace(model=model, version=CONFIG_VERSION)
        return dataclasses.replace(record, config=config)

    def _modified_time(self) -> float:
        with accessing(self):
            return (self.path / RECORD).stat().mtime

    def write_record(self, record: Record, assets: Assets) -> None:
        stored = record.to_dict()
        with accessing(self):
            for name, _ in self.read_assets().files:
                if assets.get(name) is None:
                    (self.path / "tokenizer" / name).unlink()
            # The record goes first: it is what marks the other files as this run's own.
            replace_file(self.path / RECORD, json.dumps(stored, indent=2).encode() + b"\n")
            for name, content in assets.files:
                replace_file(self.path / "tokenizer" / name, content)

    def read_assets(self) -> Assets:
        with accessing(self):
            files = {name: self.path / "tokenizer" / name for name in sorted(ASSET_NAMES)}
            return Assets(
                tuple((n, file.read_bytes()) for n, file in files.items() if file.exists())
            )

    @property
    def frozen(self) -> "RunFolder":
        return RunFolder(os.path.join(self.name, FROZEN))

    def chosen_step(self, step: int | None) -> int:
        """`step` if it has a complete checkpoint, or by default the newest that has."""
        step = self.latest_step() if step is None else step
        if step is None:
            self.require_known_status()
            raise InputError(f"{self} has no whole checkpoint yet; let it train until it saves")
        if step not in (steps := self.steps()):
            raise InputError(f"{self} has no checkpoint of step {step}; choose from {steps}")
        return step

    def checkpoint(self, step: int) -> epath.Path:
        return self.path / "checkpoints" / str(step)

    def steps(self, *, whole: bool = True) -> list[int]:
        """The steps of the complete checkpoints, or of the half-written ones, oldest first."""
        with accessing(self):
            names = [child.name for child in self._children("checkpoints")]
            steps = {int(name) for name in names if name.isascii() and name.isdigit()}
            return sorted(s for s in steps if self.is_complete(s) == whole)

    def is_complete(self, step: int) -> bool:
        """Whether Orbax finished it. Copies often lose the commit file, so the metadata counts."""
        checkpoint = self.checkpoint(step)
        if (checkpoint / COMMIT_FILE).exists():
            return True
        return bool(_is_committed(checkpoint)) and (checkpoint / _MANIFEST).exists()

    def require_known_status(self) -> None:
        """Refuse a checkpoint that has arrays, but nothing to say whether it was finished."""
        for checkpoint in map(self.checkpoint, self.steps(whole=False)):
            with accessing(self):
                ambiguous = _is_committed(checkpoint) is None and (checkpoint / _MANIFEST).exists()
            if ambiguous:
                raise InputError(
                    f"{checkpoint} has lost its {COMMIT_FILE}, and may be whole; "
                    "create that file to use it, or move the checkpoint away"
                )

    def latest_step(self) -> int | None:
        """The newest complete checkpoint. Half-written ones after it are skipped with a notice."""
        latest = max(self.steps(), default=None)
        for step in self.steps(whole=False):
            if latest is None or step > latest:
                notice(f"passing over the half-written checkpoint of step {step} in {self}")
        return latest

    def delete(self, step: int) -> None:
        if os.path.islink(self.checkpoint(step)):  # Remove the link, never its target.
            self.checkpoint(step).unlink()
            return
        # In this order, a half-deleted checkpoint never looks as if it might be complete.
        for name in (COMMIT_FILE, _MANIFEST):
            (self.checkpoint(step) / name).unlink(missing_ok=True)
        self.checkpoint(step).rmtree(missing_ok=True)

    @contextlib.contextmanager
    def reading(self, step: int) -> Iterator[epath.Path]:
        """Yield a checkpoint's path, and turn a failure to read it into a one-line error."""
        try:
            yield self.checkpoint(step)
        except (InputError, MemoryError):
            raise
        except Exception as error:  # Orbax wraps some of TensorStore's errors in a bare Exception.
            if step not in self.steps():
                raise CheckpointRemoved(self.checkpoint(step)) from error
            if is_transient(error):
                raise InputError(
                    f"cannot reach the checkpoint {self.checkpoint(step)} ({brief(error)}); "
                    "check the access to it and the free memory, and try again"
                ) from error
            raise InputError(
                f"cannot read the checkpoint {self.checkpoint(step)} ({brief(error)}); restore it, "
                "or move it away to use the one before"
            ) from error

    def _children(self, name: str) -> list[epath.Path]:
        folder = self.path / name
        children = folder.iterdir() if folder.exists() else ()
        return sorted(c for c in children if c != folder and not c.name.startswith("."))


def _is_committed(checkpoint: epath.Path) -> bool | None:
    """Whether the metadata has a commit time, or None if it is lost or damaged."""
    try:
        return bool(json.loads((checkpoint / _METADATA).read_bytes())["commit_timestamp_nsecs"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None
