"""Writing a run's checkpoints and metrics, under a lock on its folder."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
from etils import epath
from jax.experimental.compilation_cache import compilation_cache

from jaxmodel.checkpoint.errors import SaveError
from jaxmodel.checkpoint.record import Record
from jaxmodel.checkpoint.runs import RunFolder
from jaxmodel.checkpoint.runs_arrays import Saver
from jaxmodel.checkpoint.runs_lock import exclusive
from jaxmodel.checkpoint.storage import accessing
from jaxmodel.formats.stored import Assets
from jaxmodel.support.errors import InputError, require
from jaxmodel.train import multihost
from jaxmodel.train.errors import TrainingError
from jaxmodel.train.metric_files import MetricsWriter
from jaxmodel.train.resume import OptimizerPart, checkpoint_arrays
from jaxmodel.train.state import TrainState
from jaxmodel.train.wandb_log import wandb_log

NOT_SHARED = "the processes do not see the same run folder; use a shared disk, or a gs:// folder"


@contextlib.contextmanager
def compilation_cache_in(folder: epath.Path | None) -> Iterator[None]:
    """Keep compiled programs in this folder or, with None, nowhere."""

    def set_folder(path: str | None) -> None:
        jax.config.update("jax_compilation_cache_dir", path)
        compilation_cache.reset_cache()

    before = jax.config.values["jax_compilation_cache_dir"]
    set_folder(folder and os.fspath(folder))
    try:
        yield
    finally:
        set_folder(before)


class RunWriter:
    """Every process saves its shards. Process 0 also locks the folder and writes the metrics."""

    def __init__(
        self,
        stack: contextlib.ExitStack,
        folder: RunFolder | None,
        events: epath.Path | None,
        wandb: Mapping[str, Any] | None,
        *,
        optimizer: OptimizerPart | None,
    ) -> None:
        """Lock the folder until `stack` closes. Nothing in it is changed yet."""
        self._stack, self._folder, self._events = stack, folder, events
        self._optimizer_part, self._wandb_options = optimizer, wandb
        self._wandb: Callable[[Mapping[str, Any]], None] | None = None
        self._metrics: MetricsWriter | None = None
        self._saver: Saver | None = None
        self._holds_lock = None
        if folder and multihost.is_primary():
            self._holds_lock = stack.enter_context(exclusive(folder))

    def require_unchanged(self, newest: int | None) -> None:
        """Another run may have saved between the first read of the folder and taking the lock."""
        if self._folder:
            require(
                max(self._folder.steps(), default=None) == newest,
                f"another run has just saved in {self._folder}; run the command again",
            )

    @contextlib.contextmanager
    def writing(self, record: Record, assets: Assets, start: int) -> Iterator[None]:
        """Open the files, keeping the steps to `start`. The block ends once all is durable."""
        folder = self._folder
        with multihost.shared_errors(), accessing(folder or self._events):
            if multihost.is_primary():
                if folder:
                    # Incomplete checkpoints of earlier steps are deleted by the first save.
                    for step in folder.steps(whole=False):
                        if step > start:
                            folder.delete(step)
                    folder.write_record(record, assets)
                self._metrics = MetricsWriter(
                    self._stack, folder and folder.path, self._events, start
                )
                if self._wandb_options is not None:
                    log = wandb_log(self._wandb_options, record, folder)
                    self._wandb = self._stack.enter_context(log)
        with multihost.shared_errors():
            require(not folder or folder.has_record(), NOT_SHARED)
        try:
            with contextlib.ExitStack() as running:
                running.callback(self._close_metrics)  # The checkpoint is finished first.
                if folder:
                    saver = Saver(folder, keep=record.config.train.keep, stacks=record.stacks)
                    self._saver = running.enter_context(saver)
                with multihost.translate_peer_errors():
                    yield
        except (TrainingError, SaveError) as error:
            raise TrainingError(f"{error}. {self._checkpoint_status()}") from error

    def log(self, record: Mapping[str, Any]) -> None:
        if self._holds_lock and not self._holds_lock():
            if self._metrics:
                self._metrics.abandon()
            self._metrics = None
            raise TrainingError("another run has taken over the folder")
        if self._saver:
            self._saver.check()
        if self._metrics:
            self._metrics.write(record)
        if self._wandb:
            self._wandb(record)

    def save_frozen(self, arrays: dict[str, Any], stacks: Collection[str]) -> None:
        """Write the frozen weights that the base model lacks, before the run's first checkpoint."""
        if not self._folder:
            return
        frozen = self._folder.frozen
        with multihost.shared_errors(), accessing(frozen):
            if multihost.is_primary():
                frozen.delete(0)  # That of an earlier run which left no checkpoint.
        if arrays:
            with Saver(frozen, keep=None, stacks=stacks) as saver:
                saver.save(0, {"weights": arrays})

    def save(self, step: int, state: TrainState) -> None:
        if self._metrics:
            self._metrics.sync()
        if self._saver:
            self._saver.save(step, checkpoint_arrays(state, self._optimizer_part))

    def _close_metrics(self) -> None:
        if self._metrics:
            self._metrics.close()

    def _checkpoint_status(self) -> str:
        try:
            steps = self._folder.steps() if self._folder else []
        except InputError:
            return "The run has stopped; its earlier checkpoints are untouched"
        if steps:
            return (
                f"The run has stopped; {self._folder} holds a good checkpoint of step {steps[-1]}"
            )
        return "The run has stopped with no checkpoint"
