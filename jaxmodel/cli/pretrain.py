"""`jaxmodel pretrain`: the replacement for `pretrain_gpt.py` in a launch script."""

import json
import warnings
from typing import Any

from jaxmodel.checkpoint.record import Order
from jaxmodel.cli import runtime
from jaxmodel.cli.distributed import add_host_arguments, hosts_from
from jaxmodel.cli.pretrain_checkpoints import CheckpointFlags
from jaxmodel.config import ModelConfig, RunConfig, count_parameters
from jaxmodel.data.shuffles import require_order_fits
from jaxmodel.formats.destination import run_export
from jaxmodel.formats.megatron.flags import Flags
from jaxmodel.formats.megatron.reference import summary
from jaxmodel.formats.megatron.run import read_run
from jaxmodel.support.errors import InputError, Notice, notice, require
from jaxmodel.support.files import is_remote, local_path
from jaxmodel.support.progress import say
from jaxmodel.terminal.console import Parser, positive_int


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
    add_host_arguments(parser)
    return parser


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
    from jaxmodel.formats.hf.export import choose_family

    try:
        choose_family(model)
    except InputError as error:
        raise InputError(f"--enable-mg2hf-convert: {error}") from None


def _wandb(flags: Flags) -> dict[str, str] | None:
    """The arguments of `wandb.init`, if the flags ask for it."""
    if flags.use_wandb:
        flags.needed("wandb_project", "--use-wandb")
    if not (project := flags.wandb_project):
        return None
    more = {"name": flags.wandb_exp_name, "entity": flags.wandb_entity, "dir": flags.wandb_save_dir}
    return {"project": project} | {key: value for key, value in more.items() if value}


def _with_length(config: RunConfig, samples: int | None) -> tuple[RunConfig, int | None]:
    """The config, and the samples that end the run. With a ramp, the schedule counts those."""
    if not config.train.batch_ramp:
        return config, samples
    order = Order.fresh(config)
    if samples is None:
        return config, order.consumed(config.train.steps)
    return config.replace(train=config.train.replace(steps=order.steps_within(samples))), samples


def _describe(config: RunConfig) -> dict[str, Any]:
    return {
        "parameters": count_parameters(config.model),
        "active_parameters": count_parameters(config.model, active=True),
        "devices": config.mesh.devices,
        "config": config.to_dict(),
    }


def main(argv: list[str]) -> int:
    args, argv = _parser().parse_known_args(argv)
    hosts = hosts_from(args)
    flags = Flags(argv)
    start, export = CheckpointFlags.read(flags), flags.enable_mg2hf_convert
    require(
        not export or (start.save and not is_remote(start.save)),
        "--enable-mg2hf-convert needs a local --save folder",
    )
    options = {
        "tensorboard": flags.tensorboard_dir,
        "wandb": _wandb(flags),
        "log_every": flags.log_interval,
        "check_finite": not flags.no_check_for_nan_in_loss_and_grad,
        "save_optimizer": not (start.save and flags.no_save_optim),
        "cache_dir": flags.data_cache_path,
    }
    devices = args.devices
    if not args.dry_run:
        # A first parse finds bad flags before JAX starts, and how many devices to simulate.
        with warnings.catch_warnings(action="ignore", category=Notice):
            fewest = read_run(flags, devices=devices, launch=True).mesh.devices
        runtime.prepare(fewest, hosts=hosts)
        devices = _world_size(devices, fewest)
    config = read_run(flags, devices=devices, launch=not args.dry_run)
    config, options["samples"] = _with_length(config, flags.train_samples or None)
    if export:
        _require_exportable(config.model)
    flags.report_unused()
    if args.dry_run:
        samples = Order.fresh(config).consumed(config.train.steps)
        require_order_fits(config.data, seq_len=config.train.seq_len, samples=samples)
        print(json.dumps(_describe(config), indent=2))
        return 0

    from jaxmodel.train.multihost import shared_errors

    with shared_errors():
        options |= start.options(config, flags, argv)
    return _train(config, start.save, options, export=export)


def _train(config: RunConfig, out: str | None, options: dict[str, Any], *, export: bool) -> int:
    from jaxmodel.checkpoint import save
    from jaxmodel.train.errors import CannotResume

    if not out:
        notice("there is no --save, so the weights are not kept")
    try:
        state = runtime.train(config, out or None, **options)
    except CannotResume as error:
        raise InputError(
            f"cannot resume {error.folder}: {error.cause}; undo that, or start a new run from "
            f"these weights: --load {error.folder} --finetune, with another folder as --save"
        ) from None
    if state is None:
        return 1
    if export and out:
        target = run_export(local_path(out), int(state.step))
        save(state.model, target, format="hf", overwrite=True)
        say(f"the Hugging Face export is {target}")
    return 0
