"""The arrays of a checkpoint: written by Orbax while training goes on, and read onto any mesh."""

import contextlib
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import jax
import orbax.checkpoint as ocp

from jaxmodel.checkpoint.errors import SaveError
from jaxmodel.checkpoint.runs import RunFolder
from jaxmodel.checkpoint.storage import brief
from jaxmodel.support.errors import notice


def _handler() -> ocp.PyTreeCheckpointHandler:
    return ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=True)


class Saver:
    """Writes one checkpoint at a time in the background. Every process makes the same calls."""

    def __init__(self, folder: RunFolder, *, keep: int | None, stacks: Collection[str]) -> None:
        self._folder = folder
        self._keep = keep
        self._stacks = stacks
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
        options = jax.tree.map(lambda _: ocp.SaveArgs(), arrays)
        # Each layer of a stack gets chunks of its own, so that it can be read alone.
        for key in options["weights"].keys() & set(self._stacks):
            options["weights"][key] = ocp.SaveArgs(shard_axes=(0,))
        request = ocp.args.PyTreeSave(arrays, save_args=options)
        with self._writing(step):
            self._checkpointer.save(self._folder.checkpoint(step), args=request)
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
            self._delete_old(step, self._keep)

    def _delete_old(self, newest: int, keep: int) -> None:
        with self._ignoring_delete_errors():
            unfinished = [step for step in self._folder.steps(whole=False) if step < newest]
            for old in (*unfinished, *self._folder.steps()[:-keep]):
                with self._ignoring_delete_errors():
                    self._folder.delete(old)

    @contextlib.contextmanager
    def _ignoring_delete_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # No failure to delete should stop a run.
            notice(f"an old checkpoint stays in {self._folder} until the next save: {brief(error)}")

    @contextlib.contextmanager
    def _writing(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # TensorStore and a bucket's client raise no OSError.
            raise SaveError(f"the checkpoint of step {step} failed: {brief(error)}") from error


def saved_parts(folder: RunFolder, step: int) -> dict[str, Any]:
    """A checkpoint's tree, with each array's metadata in its place."""
    with folder.reading(step) as checkpoint:
        return dict(_handler().metadata(checkpoint).items())


def restore(folder: RunFolder, step: int, target: Any) -> Any:
    """Read the arrays that `target` describes, with its shardings; the rest is left on disk."""
    options = ocp.checkpoint_utils.construct_restore_args(target)
    request = ocp.args.PyTreeRestore(target, restore_args=options, partial_restore=True)
    with folder.reading(step) as checkpoint:
        arrays = _handler().restore(checkpoint, args=request)
        for path, array in jax.tree.leaves_with_path(arrays):
            if not isinstance(array, jax.Array):
                raise KeyError(f"it lacks {jax.tree_util.keystr(path)}")
    return arrays
