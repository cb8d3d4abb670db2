"""Where `jaxmodel pretrain` takes its first weights from, given `--save` and `--load`."""

import dataclasses
import re
from typing import TYPE_CHECKING, Any, Self

from jaxmodel.checkpoint.sources import open_source
from jaxmodel.config import ModelConfig
from jaxmodel.config._base import require
from jaxmodel.errors import InputError, notice
from jaxmodel.files import local_path
from jaxmodel.formats.equivalence import differences
from jaxmodel.formats.folders import enclosing_run
from jaxmodel.formats.megatron.checkpoint import detect
from jaxmodel.formats.megatron.flags import Flags
from jaxmodel.formats.megatron.vocabulary import resized
from jaxmodel.formats.stored import StoredModel

if TYPE_CHECKING:
    from jaxmodel.checkpoint.runs import RunFolder

_MODEL_FILE = re.compile(
    r"config\.json|release|\.metadata|_METADATA|(latest_checkpointed|iter|mp_rank)_.+"
    r"|.+\.(safetensors|bin|pt)"
)


@dataclasses.dataclass(frozen=True)
class Start:
    """The flags that say where a run starts and where it goes."""

    save: str | None
    load: str | None = None
    finetune: bool = False
    must_load: bool = False
    load_optimizer: bool = True
    load_rng: bool = True

    @classmethod
    def read(cls, flags: Flags) -> Self:
        if not flags.load:  # The rest then have no effect, and reading them would hide that.
            return cls(flags.save)
        return cls(
            flags.save,
            flags.load,
            finetune=flags.finetune,
            must_load=flags.exit_on_missing_checkpoint | flags.enable_hf2mg_convert,
            load_optimizer=not flags.no_load_optim,
            load_rng=not flags.no_load_rng,
        )

    def options(self, model: ModelConfig, words: list[str]) -> dict[str, Any]:
        """The options of `train.run` that choose the first state."""
        from jaxmodel.checkpoint.runs import RunFolder

        save, load = (RunFolder(path) if path else None for path in (self.save, self.load))
        parts = {"load_optimizer": self.load_optimizer, "load_rng": self.load_rng}
        if save and save.has_checkpoint():
            if load and load.path == save.path and not self.finetune:
                return parts
            notice(
                f"--save {save} holds checkpoints, so that run goes on; "
                "name a new folder to restart"
            )
            return {}
        if not load:
            return {}
        resumable = load.has_checkpoint()
        if resumable and not self.finetune:
            return parts | {"load": load.name}
        if not resumable and _is_bare(load):
            require(not self.must_load, f"--load {load} holds no checkpoint; check the path")
            notice(f"--load {load} holds no checkpoint, so the run starts from random weights")
            return {}
        initial = _initial_model(load.name, model, words)
        if not self.finetune:
            notice(f"only the weights of --load {load} are read, so the run starts at step 0")
        return {"init": initial}


def _is_bare(folder: "RunFolder") -> bool:
    """Whether there is nothing to load. Scripts often make the folder, with logs in it, first."""
    if not folder.path.exists():
        return True
    if not folder.path.is_dir() or enclosing_run(local_path(folder.name)):
        return False
    return not any(_MODEL_FILE.fullmatch(child.name) for child in folder.path.iterdir())


def _initial_model(source: str, model: ModelConfig, words: list[str]) -> StoredModel:
    from jaxmodel.train.checks import check_initial_model

    try:
        stored = open_source(source)
    except InputError:
        if not detect(local_path(source)):
            raise
        stored = open_source(source, megatron_flags=words)  # Its own arguments were not enough.
    rows = stored.config.vocab_size
    require(
        rows <= model.vocab_size,
        f"--load {source} has {rows} vocabulary rows, and the flags give {model.vocab_size}, as "
        f"after a change of --tensor-model-parallel-size; add --padded-vocab-size {rows}",
    )
    stored = resized(stored, model.vocab_size)
    for found in differences(stored.config, model):
        name, theirs, ours = found.setting, found.ours, found.theirs
        notice(f"--load {source} has {name} = {theirs}, and the flags train with {ours}")
    check_initial_model(model, stored.config, f"--load {source}")
    return stored
