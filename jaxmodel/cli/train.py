"""`jaxmodel train`: a preset, a config file or a model to fine-tune, and flags on top."""

import argparse
import contextlib
import dataclasses
import re
from typing import Any

from jaxmodel.checkpoint.record import Record
from jaxmodel.checkpoint.sources import open_config
from jaxmodel.cli import runtime
from jaxmodel.cli.arguments import add_base_argument
from jaxmodel.cli.distributed import add_host_arguments, hosts_from
from jaxmodel.cli.train_flags import add_setting_arguments, with_flags
from jaxmodel.cli.train_phases import inherited, with_room
from jaxmodel.config import (
    MeshConfig,
    ModelConfig,
    OptimizerConfig,
    RunConfig,
    TrainConfig,
    preset,
)
from jaxmodel.config.layout import default_mesh
from jaxmodel.config.presets import PRESETS
from jaxmodel.config.training import read_toml
from jaxmodel.config.weights import weight_shapes
from jaxmodel.support.errors import InputError, notice, require
from jaxmodel.terminal.console import Parser, positive_int

_FINE_TUNING_STEPS = 200
_FINE_TUNING_LR, _LORA_LR = 2e-5, 2e-4


def _parser() -> Parser:
    parser = Parser(
        "jaxmodel train",
        "Train a model, or fine-tune one. The same command again resumes.\n"
        "A flag overrides what the preset or the config says. With neither, nor --init\n"
        "or --from, the run in --out goes on with its own settings.",
        "jaxmodel train --preset tiny --data notes.txt --out runs/tiny --mesh tp=2,ep=2",
    )
    model_group = parser.add_argument_group("what to train")
    named = model_group.add_mutually_exclusive_group()
    named.add_argument("--preset", metavar="NAME", help=f"one of: {', '.join(PRESETS)}")
    named.add_argument("--config", metavar="FILE.toml", help="a run config")
    model_group.add_argument(
        "--init",
        metavar="MODEL",
        help="start from this model: a run folder, a model folder or a hub id",
    )
    add = model_group.add_argument
    add(
        "--from",
        dest="load",
        metavar="RUN",
        help="go on from that run, with its step, moments and settings, as a new phase in --out",
    )
    add("--from-step", type=positive_int, metavar="N", help="of its checkpoint (the newest)")
    add_base_argument(add)
    add("--out", metavar="DIR", help="the run folder; may be gs://")
    add("--dry-run", action="store_true", help="print the settings and a sample, and stop")

    add_setting_arguments(parser)

    add = parser.add_argument_group("watching").add_argument
    add("--log-every", type=positive_int, metavar="N", help="steps between lines")
    add("--tensorboard", metavar="DIR", help="for events, not OUT/tensorboard")
    add("--wandb-project", metavar="NAME", help="log to Weights & Biases")
    add("--wandb-name", metavar="NAME", help="the run's name there (that of --out)")
    add("--wandb-entity", metavar="NAME", help="the team there")
    add("--profile", type=_step_range, metavar="FIRST:LAST", help="trace these steps")
    add_host_arguments(parser)
    return parser


def _step_range(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"([0-9]{1,10}):([0-9]{1,10})", text):
        return int(match[1]), int(match[2])
    raise argparse.ArgumentTypeError(f"needs a first and a last step like 10:12, not {text!r}")


def _fine_tuning_config(model: ModelConfig, run: Record | None, lr: float) -> RunConfig:
    """Default settings for fine-tuning, used when `--init` has no preset or config."""
    default_length = min(TrainConfig.seq_len, model.max_length or TrainConfig.seq_len)
    length = run.config.train.seq_len if run else default_length
    return RunConfig(
        model=model,
        train=TrainConfig(steps=_FINE_TUNING_STEPS, seq_len=length, save_every=100),
        optimizer=OptimizerConfig(lr=lr, min_lr=lr / 10, weight_decay=0),
    )


def _preset_config(name: str, model: ModelConfig | None) -> RunConfig:
    config = preset(name)
    if model in (None, config.model):
        return config
    assert model
    if weight_shapes(model) != weight_shapes(config.model):
        raise InputError(
            f"the initial model does not fit the preset {name}, whose settings are for a model "
            "of other sizes; leave out --preset, or give --config"
        )
    notice(f"the model is the initial one; the preset {name} gives the other settings")
    return config.replace(model=model)


def _is_phase(args: argparse.Namespace, run: Record) -> bool:
    return args.load is not None or bool(run.ancestor and run.ancestor.step)


def _config(args: argparse.Namespace, model: ModelConfig | None, run: Record | None) -> RunConfig:
    """`model` is the one that the run starts or started from, and `run` the one to resume."""
    if args.preset is not None:
        config = _preset_config(args.preset, model)
    elif args.config is not None:
        base = run.config if run and _is_phase(args, run) else None
        config = RunConfig.from_toml(args.config, model=model, base=base)
    elif args.init is not None and model:
        has_lora = any(x is not None for name, x in vars(args).items() if name.startswith("lora_"))
        config = _fine_tuning_config(model, run, _LORA_LR if has_lora else _FINE_TUNING_LR)
    elif run:
        config = run.config
    else:
        raise InputError(
            f"{args.out or '--out'} holds no checkpoint to go on from, so say what to train: "
            "give --preset NAME, --config FILE.toml or --init MODEL"
        )
    config = with_flags(config, args)
    if args.load is not None and run and not args.max_length:
        config = with_room(config, run.config)
    config.model.check_mesh(config.mesh)
    return config


def _run_to_resume(out: str | None) -> Record | None:
    from jaxmodel.checkpoint.runs import RunFolder  # Its storage library would slow `--help`.

    if out is None:
        return None
    folder = RunFolder(out)
    if folder.has_record():
        folder.require_known_status()
    return folder.read_record() if folder.has_checkpoint() else None


def _initial_config(args: argparse.Namespace, run: Record) -> ModelConfig | None:
    """The config of the model that a run started from, which need not exist any more."""
    if _is_phase(args, run):
        return run.config.model
    if run.ancestor and run.ancestor.model:
        return run.ancestor.model
    unnamed = args.config is not None and "model" not in read_toml(args.config)
    return run.config.model if args.init is not None or unnamed else None


def _mesh(args: argparse.Namespace) -> MeshConfig:
    """The mesh alone, which is known before the initial model is."""
    if args.mesh is not None:
        return MeshConfig.parse(args.mesh)
    with contextlib.suppress(InputError, AttributeError):  # The whole config's check says more.
        if args.config is not None:
            return MeshConfig.from_dict(read_toml(args.config).get("mesh", {}))
    return MeshConfig() if args.preset is None else preset(args.preset).mesh


def _for_accelerators(config: RunConfig, args: argparse.Namespace, run: Record | None) -> RunConfig:
    """The defaults that use the machine: every device, and bfloat16 for fine-tuning."""
    import jax

    stated = {} if args.config is None else read_toml(args.config)
    fine_tunes = args.init or (run and run.ancestor and run.ancestor.model)
    if fine_tunes and not (args.dtype or args.preset or "dtype" in stated.get("train", {})):
        dtype = run.config.train.dtype if run else "bfloat16"
        config = config.replace(train=config.train.replace(dtype=dtype))
    own_settings = not (args.preset or args.config or args.init)
    if args.mesh or "mesh" in stated or config.mesh.devices > 1 or own_settings:
        return config
    return config.replace(mesh=default_mesh(config, jax.device_count()))


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.out is None and not args.dry_run:
        parser.error("the following arguments are required: --out")
    require(args.load is None or args.init is None, "give either --from or --init, not both")
    require(args.load is not None or not args.from_step, "--from-step needs --from RUN")
    require(
        args.wandb_project or not (args.wandb_name or args.wandb_entity),
        "--wandb-name and --wandb-entity need --wandb-project",
    )
    return args


def main(argv: list[str]) -> int:
    args = _parse(argv)
    hosts, run = hosts_from(args), _run_to_resume(args.out)
    if args.load is not None and not run:
        if not (run := _run_to_resume(args.load)):
            raise InputError(
                f"--from {args.load} holds no run's checkpoint; for a model, use --init"
            )
        run = dataclasses.replace(run, config=inherited(run.config, args))
    if args.init is None or run:
        config = _config(args, _initial_config(args, run) if run else None, run)
        runtime.prepare(config.mesh.devices, hosts=hosts)
    else:
        from jaxmodel.train.multihost import shared_errors

        # The hosts connect first, since a download may outlast their time-out for connecting.
        runtime.prepare(_mesh(args).devices, hosts=hosts)
        with shared_errors():
            config = _config(args, open_config(args.init)[1], None)

    from jaxmodel.ops import rankings
    from jaxmodel.train.initial_model import InitialModel

    if rankings.on_accelerator():
        config = _for_accelerators(config, args, run)
    # The config was made from the initial model's own, so every change to it is intended.
    initial = None if args.init is None else InitialModel.of(args.init, unintended=lambda *_: [])
    start: dict[str, Any] = {
        "init": initial,
        "load": args.load,
        "load_step": args.from_step,
        "phase": True,
    }
    if args.dry_run:
        from jaxmodel.train.preview import preview

        print(preview(config, args.out, cache_dir=args.data_cache, **start))
        return 0
    wandb = {name: getattr(args, f"wandb_{name}") for name in ("project", "name", "entity")}
    state = runtime.train(
        config,
        args.out,
        base=args.base,
        tensorboard=args.tensorboard,
        wandb=wandb if args.wandb_project else None,
        log_every=args.log_every,
        profile=args.profile,
        cache_dir=args.data_cache,
        **start,
    )
    return 0 if state else 1
