"""`jaxmodel train`: a preset, a config file or a model to fine-tune, and flags on top."""

import argparse
import re
from collections.abc import Callable
from typing import Any, get_args

from jaxmodel.checkpoint.sources import open_source
from jaxmodel.cli import _runtime
from jaxmodel.cli._hosts import add_host_arguments, hosts_from
from jaxmodel.config import MeshConfig, ModelConfig, OptimizerConfig, RunConfig, TrainConfig, preset
from jaxmodel.config.presets import PRESETS
from jaxmodel.config.training import Remat
from jaxmodel.console import Parser, positive_int
from jaxmodel.errors import InputError

# Each of these flags sets the field of its name.
_TRAIN_FLAGS: dict[str, tuple[Callable[[str], int], str]] = {
    "steps": (positive_int, "the step to train to; raise it to go on with a finished run"),
    "batch_size": (positive_int, "sequences in a step, over all devices"),
    "seq_len": (positive_int, "tokens in a sequence"),
    "accumulation": (positive_int, "cut each batch into N parts, to save memory"),
    "seed": (int, "for the weights, the order of the data and dropout"),
    "save_every": (positive_int, "steps between checkpoints"),
    "keep": (positive_int, "how many checkpoints to keep"),
    "eval_every": (positive_int, "steps between validations"),
    "eval_steps": (int, "batches in a validation; 0 for none"),
}
_FINE_TUNING_STEPS = 200
_FINE_TUNING_LR = 2e-5


def _parser() -> Parser:
    parser = Parser(
        "jaxmodel train",
        "Train a model, or fine-tune one. The same command again resumes.\n"
        "A flag overrides what the preset or the config says.",
        "jaxmodel train --preset tiny --data notes.txt --out runs/tiny --mesh tp=2,ep=2",
    )
    what = parser.add_argument_group("what to train")
    named = what.add_mutually_exclusive_group()
    named.add_argument("--preset", metavar="NAME", help=f"one of: {', '.join(PRESETS)}")
    named.add_argument("--config", metavar="FILE.toml", help="a run config")
    what.add_argument(
        "--init",
        metavar="MODEL",
        help="start from the weights of a run folder, a model folder or a hub id",
    )
    what.add_argument("--out", required=True, metavar="DIR", help="the run folder; may be gs://")

    data = parser.add_argument_group("data")
    data.add_argument(
        "--data",
        nargs="+",
        action="extend",
        metavar="PATH",
        help="text, JSON Lines, folders or .bin/.idx prefixes; to blend, put a weight before each",
    )
    data.add_argument(
        "--valid-data",
        nargs="+",
        action="extend",
        metavar="PATH",
        help="validation data, in place of a share of --data",
    )
    data.add_argument(
        "--tokenizer",
        metavar="SOURCE",
        help="'bytes', a folder or a hub id (that of --init, else bytes)",
    )
    data.add_argument("--data-cache", metavar="DIR", help="keep tokenized text for the next start")

    how = parser.add_argument_group("training")
    for name, (kind, text) in _TRAIN_FLAGS.items():
        how.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="N", help=text)
    how.add_argument("--lr", type=float, help="the peak learning rate; the final one scales along")
    how.add_argument("--warmup-steps", type=int, metavar="N", help="steps to reach the peak")
    how.add_argument("--dtype", choices=("float32", "bfloat16"), help="what to compute in")
    how.add_argument("--remat", choices=get_args(Remat), help="what to recompute, to save memory")
    how.add_argument("--mesh", metavar="AXES", help="sizes of dp, fsdp, cp, ep and tp: tp=2,ep=2")

    watch = parser.add_argument_group("watching")
    watch.add_argument("--log-every", type=positive_int, metavar="N", help="steps between lines")
    watch.add_argument("--tensorboard", metavar="DIR", help="for events, not OUT/tensorboard")
    watch.add_argument("--profile", type=_window, metavar="FIRST:LAST", help="trace these steps")
    add_host_arguments(parser)
    return parser


def _window(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"([0-9]{1,10}):([0-9]{1,10})", text):
        return int(match[1]), int(match[2])
    raise argparse.ArgumentTypeError(f"needs a first and a last step like 10:12, not {text!r}")


def _given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _fine_tuning_config(model: ModelConfig) -> RunConfig:
    """Gentle settings, for a model that comes with none."""
    length = min(TrainConfig.seq_len, model.max_length or TrainConfig.seq_len)
    return RunConfig(
        model=model,
        train=TrainConfig(steps=_FINE_TUNING_STEPS, seq_len=length, save_every=100),
        optimizer=OptimizerConfig(lr=_FINE_TUNING_LR, min_lr=_FINE_TUNING_LR / 10, weight_decay=0),
    )


def _with_flags(config: RunConfig, args: argparse.Namespace) -> RunConfig:
    train = {name: getattr(args, name) for name in (*_TRAIN_FLAGS, "dtype", "remat")}
    data = _given(paths=args.data, valid_paths=args.valid_data, tokenizer=args.tokenizer)
    optimizer = _given(lr=args.lr, warmup_steps=args.warmup_steps)
    if args.lr is not None and config.optimizer.lr:
        optimizer["min_lr"] = args.lr * (config.optimizer.min_lr / config.optimizer.lr)
    return config.replace(
        train=config.train.replace(**_given(**train)),
        optimizer=config.optimizer.replace(**optimizer),
        data=config.data.replace(**data),
        mesh=config.mesh if args.mesh is None else MeshConfig.parse(args.mesh),
    )


def main(words: list[str]) -> int:
    args = _parser().parse_args(words)
    hosts = hosts_from(args)
    init = args.init
    if args.preset is not None:
        config = preset(args.preset)
    elif args.config is not None:
        config = RunConfig.from_toml(args.config)
    elif init is not None:
        init = open_source(init)
        config = _fine_tuning_config(init.config)
    else:
        raise InputError(
            "say what to train: give --preset NAME, --config FILE.toml or --init MODEL"
        )
    config = _with_flags(config, args)
    config.mesh.check(config.model)
    _runtime.prepare(config.mesh.devices, hosts=hosts)
    state = _runtime.train(
        config,
        args.out,
        init=init,
        tensorboard=args.tensorboard,
        log_every=args.log_every,
        profile=args.profile,
        cache_dir=args.data_cache,
    )
    return 0 if state else 1
