"""Where `jaxmodel pretrain` starts, given `--save` and `--load`."""

import dataclasses
import functools
import re
from typing import TYPE_CHECKING, Any, Self

from jaxmodel.checkpoint.record import Order, Stretch
from jaxmodel.checkpoint.sources import open_source
from jaxmodel.config import RunConfig
from jaxmodel.formats.adapting import resized
from jaxmodel.formats.folders import enclosing_run
from jaxmodel.formats.megatron.checkpoint import (
    Checkpoint,
    Progress,
    detect,
    iteration_folder,
    open_checkpoint,
    progress,
)
from jaxmodel.formats.megatron.flags import Flags
from jaxmodel.formats.megatron.moments import SavedOptimizer, fitted, read_optimizer
from jaxmodel.formats.megatron.omitted_flags import omitted
from jaxmodel.formats.stored import StoredModel, StoredMoments
from jaxmodel.support.errors import InputError, notice, require
from jaxmodel.support.files import local_path

if TYPE_CHECKING:
    from jaxmodel.checkpoint.runs import RunFolder

_MODEL_FILE = re.compile(
    r"config\.json|release|\.metadata|_METADATA|(latest_checkpointed|iter|mp_rank)_.+"
    r"|.+\.(safetensors|bin|pt)"
)


@dataclasses.dataclass(frozen=True)
class CheckpointFlags:
    """The flags that say where a run starts and where it goes."""

    save: str | None
    load: str | None = None
    step: int | None = None
    finetune: bool = False
    must_load: bool = False
    load_optimizer: bool = True
    load_rng: bool = True

    @classmethod
    def read(cls, flags: Flags) -> Self:
        if not flags.load:  # Leave the other flags unread, so that they are reported as unused.
            return cls(flags.save)
        return cls(
            flags.save,
            flags.load,
            step=flags.ckpt_step,
            finetune=flags.finetune,
            must_load=flags.exit_on_missing_checkpoint | flags.enable_hf2mg_convert,
            load_optimizer=not flags.no_load_optim,
            load_rng=not flags.no_load_rng,
        )

    def options(self, config: RunConfig, flags: Flags, argv: list[str]) -> dict[str, Any]:
        """The options of `train.run` that choose the initial state."""
        from jaxmodel.checkpoint.runs import RunFolder
        from jaxmodel.train.initial_model import InitialModel, source_names

        save, load = (RunFolder(path) if path else None for path in (self.save, self.load))
        restore_options = {"load_optimizer": self.load_optimizer, "load_rng": self.load_rng}
        in_place = save and load and load.path == save.path
        resuming = save and save.has_checkpoint()
        if resuming and not (in_place and not self.finetune):
            notice(
                f"--save {save} holds checkpoints, so that run goes on; "
                "name a new folder to restart"
            )
            restore_options = {}
        if not load or (resuming and in_place and not self.step):
            return restore_options if load else {}
        if load.has_record():
            load.require_known_status()
        if load.has_checkpoint() and (not self.finetune or (resuming and in_place)):
            return restore_options | {"load": load.name, "load_step": self.step}
        if not load.has_checkpoint() and _has_no_model(load):
            if not resuming:
                needed = self.must_load or self.step or config.lora
                needed = needed or (self.finetune and not in_place)
                require(not needed, f"--load {load} holds no checkpoint; check the path")
                notice(f"--load {load} holds no checkpoint, so the run starts from random weights")
            return {}
        source, step = load.name, self.step
        if step and not load.has_checkpoint():
            source, step = str(iteration_folder(local_path(source), step)), None
        loaded = _LoadedModel(source, step, self, config, argv)
        initial = InitialModel(
            loaded.model,
            source_names(source),
            unintended=functools.partial(omitted, flags),
            progress=loaded.position,
            moments=loaded.moments,
        )
        return {"init": initial}


def _has_no_model(folder: "RunFolder") -> bool:
    """Whether there is nothing to load. Scripts often create the folder first, for their logs."""
    if not folder.path.exists():
        return True
    if not folder.path.is_dir() or enclosing_run(local_path(folder.name)):
        return False
    return not any(_MODEL_FILE.fullmatch(child.name) for child in folder.path.iterdir())


@dataclasses.dataclass(frozen=True)
class _LoadedModel:
    """A `--load` that is no run to resume. Nothing is opened until it is asked for."""

    source: str
    step: int | None
    start: CheckpointFlags
    config: RunConfig
    argv: list[str]

    def model(self) -> StoredModel:
        if self._optimizer:
            stored = self._optimizer.model
        elif self._checkpoint:
            stored = self._checkpoint.model()
        else:
            stored = open_source(self.source, step=self.step)
        rows, wanted = stored.config.vocab_size, self.config.model.vocab_size
        require(
            rows <= wanted,
            f"--load {self.source} has {rows} vocabulary rows, and the flags give {wanted}, as "
            f"after a change of --tensor-model-parallel-size; add --padded-vocab-size {rows}",
        )
        return resized(stored, wanted)

    def position(self) -> tuple[int, Order] | None:
        """The step and the place in the data, if the run goes on from there."""
        if not (found := self._progress):
            if not self.start.finetune:
                notice(f"--load {self.source} records no training, so the run starts at step 0")
            return None
        if self.start.load_optimizer and not self._optimizer:
            notice(f"--load {self.source} holds no optimiser, so Adam's moments start at zero")
        size = found.batch_size or self.config.train.batch_size
        reached = Stretch(
            step=found.step, samples=found.samples or found.step * size, batch_size=size
        )
        planned = found.planned_samples or Order.fresh(self.config).planned
        return found.step, Order(planned=planned, stretches=(reached,))

    def moments(self) -> StoredMoments | None:
        saved = self._optimizer
        return fitted(saved.moments, saved.model.config, self.config.model) if saved else None

    @functools.cached_property
    def _checkpoint(self) -> Checkpoint | None:
        folder = local_path(self.source)
        if not detect(folder):
            return None
        try:
            checkpoint = open_checkpoint(folder)
            checkpoint.model()
        except InputError:  # Its own arguments were not enough.
            return open_checkpoint(folder, self.argv)
        return checkpoint

    @functools.cached_property
    def _progress(self) -> Progress | None:
        return progress(self.source) if self._checkpoint and not self.start.finetune else None

    @functools.cached_property
    def _optimizer(self) -> SavedOptimizer | None:
        checkpoint, found = self._checkpoint, self._progress
        if not (checkpoint and found and self.start.load_optimizer):
            return None
        require(
            checkpoint.files.optimizer is None
            or (self.config.optimizer.name == "adamw" and not self.config.lora),
            f"the optimiser in --load {self.source} cannot go on with Muon or LoRA; add "
            "--no-load-optim, or --finetune to start at step 0",
        )
        return read_optimizer(checkpoint, steps=found.step)
