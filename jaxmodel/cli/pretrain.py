"""`jaxmodel pretrain`: what takes the place of `pretrain_gpt.py` in a launch script."""

import dataclasses
import json
import warnings
from typing import Any

from jaxmodel.cli import _runtime
from jaxmodel.config import ModelConfig, RunConfig, count_parameters
from jaxmodel.config._base import require
from jaxmodel.console import Parser, positive_int, say
from jaxmodel.errors import InputError, Notice, notice
from jaxmodel.files import local_path
from jaxmodel.formats.equivalence import differences
from jaxmodel.formats.megatron.flags import Flags
from jaxmodel.formats.megatron.reference import summary
from jaxmodel.formats.megatron.run import read_run
from jaxmodel.formats.megatron.vocabulary import resized
from jaxmodel.formats.stored import StoredModel


def _parser() -> Parser:
    parser = Parser(
        "jaxmodel pretrain",
        "Train from the flags of a Megatron or MindSpeed launch script, unchanged.\n"
        "Each flag is honoured, reported as having no effect here, or refused by name.\n"
        f"docs/megatron-flags.md explains them all. These are honoured:\n\n{summary()}",
        "jaxmodel pretrain --num-layers 2 --hidden-size 64 --num-attention-heads 4 \\\n"
        "      --max-position-embeddings 128 --vocab-size 1000 --dry-run",
    )
    parser.usage = "%(prog)s MEGATRON_FLAGS... [--dry-run] [--devices N] [host options]"
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="print the parameter count and the equivalent config as JSON, and stop",
    )
    parser.add_argument(
        "--devices",
        type=positive_int,
        metavar="N",
        help="the world size; by default all accelerators, or on a CPU the fewest that would do",
    )
    _runtime.add_host_arguments(parser)
    return parser


@dataclasses.dataclass(frozen=True)
class _Folders:
    """The flags that say where a run starts and where it goes."""

    save: str | None
    load: str | None
    finetune: bool
    must_load: bool
    load_optimizer: bool
    load_rng: bool
    export: bool

    @classmethod
    def read(cls, flags: Flags) -> "_Folders":
        save, load = flags.save, flags.load
        export = flags.enable_mg2hf_convert
        require(
            not export or (save and "://" not in save),
            "--enable-mg2hf-convert needs a local --save folder",
        )
        if not load:  # The rest then have no effect, and reading them would hide that.
            return cls(save, None, False, False, True, True, export)
        must_load = flags.exit_on_missing_checkpoint | flags.enable_hf2mg_convert
        keep = not flags.no_load_optim, not flags.no_load_rng
        return cls(save, load, flags.finetune, must_load, *keep, export)


def _start(folders: _Folders, model: ModelConfig, words: list[str]) -> dict[str, Any]:
    """The options of `train.run` that choose the first state."""
    from jaxmodel.checkpoint.runs import RunFolder, is_remote, is_run

    def has_steps(path: str | None) -> bool:
        return bool(path and is_run(path) and RunFolder(path).steps())

    save, load = folders.save, folders.load
    parts = {"load_optimizer": folders.load_optimizer, "load_rng": folders.load_rng}
    if save and has_steps(save):
        if load and RunFolder(load).path == RunFolder(save).path and not folders.finetune:
            return parts
        notice(
            f"--save {save} holds checkpoints, so that run goes on; name a new folder to restart"
        )
        return {}
    if not load:
        return {}
    if has_steps(load) and not folders.finetune:
        return parts | {"load": load}
    if not has_steps(load) and (is_remote(load) or is_run(load) or _is_bare(load)):
        require(not folders.must_load, f"--load {load} holds no checkpoint; check the path")
        notice(f"--load {load} holds no checkpoint, so the run starts from random weights")
        return {}
    if not folders.finetune:
        notice(f"only the weights of --load {load} are read, so the run starts at step 0")
    return {"init": _initial_model(load, model, words)}


def _is_bare(path: str) -> bool:
    """Whether there is nothing to load. Scripts often make the folder, with logs in it, first."""
    folder = local_path(path)
    marks = ("config.json", "latest_checkpointed*", "iter_*", "release", "mp_rank_*", ".metadata")
    weights = ("*.safetensors", "*.bin", "*.pt")
    return not folder.is_file() and not any(any(folder.glob(glob)) for glob in marks + weights)


def _initial_model(source: str, model: ModelConfig, words: list[str]) -> StoredModel:
    from jaxmodel.checkpoint.models import open_source
    from jaxmodel.formats.megatron.checkpoint import detect

    try:
        stored = open_source(source)
    except InputError:
        if not detect(local_path(source)):
            raise
        stored = open_source(source, megatron_flags=words)  # Its own arguments were not enough.
    stored = resized(stored, max(stored.config.vocab_size, model.vocab_size))
    for found in differences(stored.config, model):
        name, theirs, ours = found.setting, found.ours, found.theirs
        notice(f"--load {source} has {name} = {theirs}, and the flags train with {ours}")
    return stored


def _world_size(asked: int | None, fewest: int) -> int:
    import jax

    found = jax.device_count()
    simulated = jax.default_backend() == "cpu" and jax.process_count() == 1
    require(
        found >= fewest,
        f"the parallel sizes need {fewest} devices, and there are {found}; lower the "
        "--*-parallel-size flags, or describe the model with --dry-run",
    )
    return asked or (fewest if simulated else found)


def _require_exportable(model: ModelConfig) -> None:
    from jaxmodel.formats.hf.export import choose

    try:
        choose(model)
    except InputError as error:
        raise InputError(f"--enable-mg2hf-convert: {error}") from None


def _describe(config: RunConfig) -> dict[str, Any]:
    return {
        "parameters": count_parameters(config.model),
        "active_parameters": count_parameters(config.model, active=True),
        "devices": config.mesh.devices,
        "config": config.to_dict(),
    }


def main(words: list[str]) -> int:
    args, words = _parser().parse_known_args(words)
    hosts = _runtime.hosts_from(args)
    flags = Flags(words)
    folders = _Folders.read(flags)
    options = {
        "tensorboard": flags.tensorboard_dir,
        "log_every": flags.log_interval,
        "check_finite": not flags.no_check_for_nan_in_loss_and_grad,
        "save_optimizer": not (folders.save and flags.no_save_optim),
        "cache_dir": flags.handler_name and flags.data_cache_path,
    }
    devices = args.devices
    if not args.dry_run:
        # A first reading finds bad flags before JAX starts, and how many devices to simulate.
        with warnings.catch_warnings(action="ignore", category=Notice):
            fewest = read_run(flags, devices=devices, launch=True).mesh.devices
        _runtime.prepare(fewest, hosts=hosts)
        devices = _world_size(devices, fewest)
    config = read_run(flags, devices=devices, launch=not args.dry_run)
    if folders.export:
        _require_exportable(config.model)
    flags.report_unused()
    if args.dry_run:
        print(json.dumps(_describe(config), indent=2))
        return 0
    return _train(config, folders, options | _start(folders, config.model, words))


def _train(config: RunConfig, folders: _Folders, options: dict[str, Any]) -> int:
    from jaxmodel.checkpoint import save

    if not folders.save:
        notice("there is no --save, so the weights are not kept")
    state = _runtime.train(config, folders.save, **options)
    if state is None:
        return 1
    if folders.export and folders.save:
        target = local_path(folders.save) / f"hf_{int(state.step)}"
        if not target.exists():
            save(state.model, target, format="hf")
        say(f"the Hugging Face export is {target}")
    return 0
