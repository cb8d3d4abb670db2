"""The arrays of a checkpoint: written by Orbax while training goes on, and read onto any mesh."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from jaxmodel.checkpoint.runs import RunFolder, damaged
from jaxmodel.checkpoint.storage import brief


class SaveError(OSError):
    """A checkpoint could not be written. The earlier ones are untouched."""


def _handler() -> ocp.PyTreeCheckpointHandler:
    return ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=True)


class Saver:
    """Writes one checkpoint at a time in the background. Every process makes the same calls."""

    def __init__(self, folder: RunFolder, *, keep: int | None) -> None:
        self._folder = folder
        self._keep = keep
        # A commit file works on disks and in buckets alike, where a rename does not.
        self._checkpointer = ocp.AsyncCheckpointer(
            _handler(),
            async_options=ocp.options.AsyncOptions(create_directories_asynchronously=False),
            temporary_path_class=ocp.path.atomicity.CommitFileTemporaryPath,
        )
        self._finisher = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.wait()
        finally:
            self._finisher.shutdown()

    def save(self, step: int, arrays: Any) -> None:
        """Return once the arrays are in host memory, so that their buffers may be donated."""
        self.wait()
        with self._writing(step):
            self._checkpointer.save(self._folder.checkpoint(step), args=ocp.args.PyTreeSave(arrays))
        self._pending = self._finisher.submit(self._finish, step)

    def check(self) -> None:
        """Raise `SaveError` if the save in the background has failed."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _finish(self, step: int) -> None:
        with self._writing(step):
            self._checkpointer.wait_until_finished()
        if self._keep and jax.process_index() == 0:
            for old in self._folder.steps()[: -self._keep]:
                self._folder.delete(old)

    @contextlib.contextmanager
    def _writing(self, step: int) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore raises ValueError for everything.
            raise SaveError(f"the checkpoint of step {step} failed: {brief(error)}") from error


def saved_parts(checkpoint: epath.Path) -> set[str]:
    """The top-level keys of a checkpoint."""
    with _reading(checkpoint):
        return set(_handler().metadata(checkpoint).keys())


def restore(checkpoint: epath.Path, target: Any) -> Any:
    """Read the arrays that `target` describes, with its shardings; the rest is left on disk."""
    options = ocp.checkpoint_utils.construct_restore_args(target)
    request = ocp.args.PyTreeRestore(target, restore_args=options, partial_restore=True)
    with _reading(checkpoint):
        arrays = _handler().restore(checkpoint, args=request)
        for path, array in jax.tree.leaves_with_path(arrays):
            if not isinstance(array, jax.Array):
                raise KeyError(f"it lacks {jax.tree_util.keystr(path)}")
    return arrays


def read_weight(checkpoint: epath.Path, key: str) -> np.ndarray:
    """One array of the weights, whole and on the host. No other process takes part."""
    options = {"weights": {key: ocp.RestoreArgs(restore_type=np.ndarray)}}
    request = ocp.args.PyTreeRestore(
        {"weights": {key: 0.0}}, restore_args=options, partial_restore=True
    )
    with _reading(checkpoint):
        return np.asarray(_handler().restore(checkpoint, args=request)["weights"][key])


@contextlib.contextmanager
def _reading(checkpoint: epath.Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax wraps some of TensorStore's errors in a bare Exception.
        raise damaged(checkpoint, error) from error
