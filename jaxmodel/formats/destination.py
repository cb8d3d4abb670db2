"""The folder that a model is written to. Only another model's files are ever replaced."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from jaxmodel.formats.assets import ASSET_NAMES
from jaxmodel.formats.run_paths import holds_run
from jaxmodel.support.atomic import atomic_paths, rename_all, sync_files
from jaxmodel.support.errors import InputError
from jaxmodel.support.files import PathLike, is_remote, real_path
from jaxmodel.support.scratch import is_scratch, scratch_folder

MEGATRON_TRACKER = "latest_checkpointed_iteration.txt"
MODEL_MARKERS = ("config.json", MEGATRON_TRACKER)
_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_FILES = (_ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin")
# A folder is read as a model once it has one of these, so they are removed first and added last.
_MARKER_FILES = (*MODEL_MARKERS, _ADAPTER_CONFIG)
_WEIGHTS = re.compile(
    r"(model|pytorch_model)(-[0-9]+-of-[0-9]+)?\.(safetensors|bin)(\.index\.json)?"
)
_MEGATRON_MODEL = ("release", "flags.txt")
MEGATRON_RUN = re.compile(r"iter_[0-9]+|mp_rank_[0-9_]+|.+\.distcp")
_ASSET_FOLDERS = {os.path.dirname(name) for name in ASSET_NAMES} - {""}
_RUN_EXPORT = re.compile(r"hf_[0-9]+")


def run_export(run: Path, step: int) -> Path:
    """The only path inside a run folder that a model may be written to."""
    return run / f"hf_{step}"


@contextlib.contextmanager
def model_folder(
    path: PathLike, *, overwrite: bool, holds_model: Callable[[Path], bool]
) -> Iterator[Path]:
    """Yield a scratch folder whose files move to `path` if the block succeeds.

    A folder that exists is kept, with its permissions and its other files.
    """
    if not os.fspath(path) or is_remote(path):
        raise InputError(f"name a folder on a local or mounted disk, not {os.fspath(path)!r}")
    try:
        target = real_path(path)
        _require_outside_runs(path, target)
        if not os.path.lexists(target):
            with atomic_paths(target) as (temporary,):
                temporary.mkdir()
                yield temporary
            return
        old = _replaceable(path, target, overwrite, holds_model)
        with scratch_folder(target) as scratch:
            (scratch / "new").mkdir()
            yield scratch / "new"
            _swap_models(path, target, old, scratch)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None


def _require_outside_runs(path: PathLike, target: Path) -> None:
    for folder in (target, *target.parents):
        is_export = folder == target.parent and _RUN_EXPORT.fullmatch(target.name)
        if holds_run(folder) and not is_export:
            place = "a training run" if folder == target else f"inside the training run {folder}"
            raise InputError(f"{path} is {place}; name a folder outside it")


def _entries(folder: Path) -> Iterator[str]:
    """The names to move. Templates move one by one, since their folder may hold a user's too."""
    for child in sorted(folder.iterdir()):
        if child.name in _ASSET_FOLDERS and child.is_dir():
            yield from (f"{child.name}/{name}" for name in sorted(os.listdir(child)))
        elif not is_scratch(child):
            yield child.name


def _replaceable(
    path: PathLike, target: Path, overwrite: bool, holds_model: Callable[[Path], bool]
) -> list[str]:
    """The names of the model that is in the folder, if any."""
    if not target.is_dir():
        raise InputError(f"{path} is a file; name a folder")
    names = list(_entries(target))
    if trained := next(filter(MEGATRON_RUN.fullmatch, names), None):
        raise InputError(f"{path} holds Megatron's checkpoint {trained}; name a new folder")
    if names and not overwrite:
        raise InputError(f"{path} is not empty; name a new folder, or pass --overwrite")
    own = [*MODEL_MARKERS, *ASSET_NAMES]
    if MEGATRON_TRACKER in names:
        own += _MEGATRON_MODEL
    # An adapter beside a model stays.
    if _ADAPTER_CONFIG in names and not any(marker in names for marker in MODEL_MARKERS):
        own += _ADAPTER_FILES
    old = [name for name in names if name in own or _WEIGHTS.fullmatch(name)]
    if old and not holds_model(target):
        raise InputError(
            f"{path} holds {old[0]}, but no model to replace; move that away, or name a new folder"
        )
    return old


def _swap_models(path: PathLike, target: Path, old: list[str], scratch: Path) -> None:
    """Move the old model out and the new one in, or else leave all as it was."""
    new = sorted(_entries(scratch / "new"), key=_MARKER_FILES.__contains__)
    for name in new:
        if name not in old and os.path.lexists(target / name):
            raise InputError(
                f"{path} holds a {name} that is not part of a model; "
                "move it away, or name a new folder"
            )
    if old:  # Otherwise a power cut could lose both models.
        sync_files(scratch / "new")
    leaving = sorted(old, key=_MARKER_FILES.__contains__, reverse=True)
    moves = [(target / name, scratch / "old" / name) for name in leaving]
    moves += [(scratch / "new" / name, target / name) for name in new]
    rename_all(moves)
