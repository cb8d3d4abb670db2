"""The flags of `jaxmodel train` that set the keys of its config."""

import argparse
import re
import typing
from collections.abc import Callable
from typing import Any, Literal

from jaxmodel.cli.arguments import flag_name, given
from jaxmodel.cli.data_flags import add_data_arguments, with_data_flags
from jaxmodel.config import (
    AttentionConfig,
    LoraConfig,
    MeshConfig,
    ModelConfig,
    OptimizerConfig,
    RunConfig,
)
from jaxmodel.config.base import fields_of
from jaxmodel.config.training import Remat
from jaxmodel.support.errors import InputError, require
from jaxmodel.terminal.console import positive_int

# Each of these flags sets the field of its name.
_TRAIN_FLAGS: dict[str, tuple[Callable[[str], float], str]] = {
    "steps": (positive_int, "the step to train to; raise it to go on with a finished run"),
    "epochs": (float, "passes over the data, in place of --steps"),
    "batch_size": (positive_int, "sequences in a step, over all devices"),
    "seq_len": (positive_int, "tokens in a sequence"),
    "accumulation": (positive_int, "split each batch into N parts, to save memory"),
    "seed": (int, "for the weights, the order of the data and dropout"),
    "save_every": (positive_int, "steps between checkpoints"),
    "keep": (positive_int, "how many checkpoints to keep"),
    "eval_every": (positive_int, "steps between validations"),
    "eval_steps": (int, "batches in a validation; 0 for none"),
}
_OPTIMIZER_HELP = {
    "name": "muon takes the matrices, and leaves the rest to adamw (adamw)",
    "lr": "the peak learning rate; the final one scales along",
    "min_lr": "the final learning rate",
    "warmup_steps": "steps to reach the peak",
    "warmup_init_lr": "the rate that the warm-up starts from",
    "decay": "the schedule; wsd holds the peak until the final decay",
    "decay_steps": "the step at which the final rate is reached (the last)",
    "final_decay": "the shape of wsd's last part",
    "final_decay_steps": "its length (a tenth of the run)",
    "beta1": "the decay of Adam's first moment",
    "beta2": "that of its second",
    "eps": "Adam's epsilon",
    "weight_decay": "on all but norms, biases and the scans' vectors",
    "clip_norm": "the largest norm of the gradient; 0 for no limit",
    "muon_momentum": "the decay of Muon's momentum",
    "muon_nesterov": "look ahead with it (on)",
    "muon_steps": "Newton-Schulz iterations",
    "muon_polynomials": "their polynomials",
    "muon_rms": "the size of an update (0.2, as AdamW's); 0 scales by the matrix's shape alone",
}
_MAX_SKIPPED = 100_000


def add_setting_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    add = parser.add_argument_group("training").add_argument
    for name, (kind, text) in _TRAIN_FLAGS.items():
        add(flag_name(name), type=kind, metavar="N", help=text)
    _add_list(
        add, "--batch-ramp", "SIZE:SAMPLES", "smaller batches, until that many samples", _pair
    )
    _add_list(add, "--skip-steps", "FIRST[:LAST]", "pass over these steps' data", _steps)
    add(
        "--dtype",
        choices=("float32", "bfloat16"),
        help="what to compute in (with --init on an accelerator, bfloat16)",
    )
    add("--remat", choices=typing.get_args(Remat), help="what to recompute, to save memory")
    add(
        "--mesh",
        metavar="AXES",
        help="sizes of dp, fsdp, cp, ep and tp: tp=2,ep=2 (all accelerators)",
    )
    add("--rope-base", type=float, metavar="X", help="another rotary base, for a longer context")
    add("--max-length", type=positive_int, metavar="N", help="another limit on the model's context")

    add = parser.add_argument_group("LoRA and freezing; globs match the ends of names").add_argument
    add("--lora-rank", type=positive_int, metavar="R", help="train only adapters of this rank")
    add("--lora-alpha", type=float, metavar="A", help="they count A / R times (twice the rank)")
    _add_list(add, "--lora-targets", "GLOB", "the matrices to adapt (all but the routers)")
    _add_list(add, "--lora-train", "GLOB", "weights to train in full beside the adapters")
    _add_list(add, "--freeze", "GLOB", "weights to leave as they are, such as 'layers.0.*'")

    add = parser.add_argument_group("the optimiser").add_argument
    for name, field in fields_of(OptimizerConfig).items():
        flag = "--optimizer" if name == "name" else flag_name(name)
        add(flag, dest=name, help=_OPTIMIZER_HELP[name], **_value_options(field.type))


def _value_options(hint: Any) -> dict[str, Any]:
    if typing.get_origin(hint) is Literal:
        return {"choices": typing.get_args(hint)}
    if hint is bool:
        return {"action": argparse.BooleanOptionalAction}
    return {"type": float, "metavar": "X"}


def _add_list(add: Callable, flag: str, metavar: str, text: str, kind: Callable = str) -> None:
    add(flag, nargs="+", action="extend", type=kind, metavar=metavar, help=text)


def _pair(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"([0-9]{1,10}):([0-9]{1,18})", text):
        return int(match[1]), int(match[2])
    raise argparse.ArgumentTypeError(f"needs a size and samples like 8:1000, not {text!r}")


def _steps(text: str) -> range:
    match = re.fullmatch(r"([0-9]{1,10})(?:[:-]([0-9]{1,10}))?", text)
    steps = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
    if 0 < len(steps) <= _MAX_SKIPPED:
        return steps
    raise argparse.ArgumentTypeError(
        f"needs a step, or a range like 120:130 of at most {_MAX_SKIPPED}, not {text!r}"
    )


def with_flags(config: RunConfig, args: argparse.Namespace) -> RunConfig:
    """The config with the keys whose flags were given."""
    train = given(args, *_TRAIN_FLAGS, "dtype", "remat", "batch_ramp", "freeze")
    require(args.steps is None or args.epochs is None, "give either --steps or --epochs, not both")
    if args.steps:
        train["epochs"] = None
    if args.skip_steps:
        train["skip_steps"] = sorted({step for steps in args.skip_steps for step in steps})
    return config.replace(
        model=_model(config.model, args),
        train=config.train.replace(**train),
        optimizer=_optimizer(config.optimizer, args),
        data=with_data_flags(config.data, args),
        mesh=config.mesh if args.mesh is None else MeshConfig.parse(args.mesh),
        lora=_lora(config.lora, args),
    )


def _optimizer(config: OptimizerConfig, args: argparse.Namespace) -> OptimizerConfig:
    changes = {k: getattr(args, k) for k in _OPTIMIZER_HELP if getattr(args, k) is not None}
    if args.lr is not None and config.lr:
        changes.setdefault("min_lr", args.lr * (config.min_lr / config.lr))
    config = config.replace(**changes | ({"muon_rms": None} if args.muon_rms == 0 else {}))
    for name in changes:
        needs = "--optimizer muon" if name.startswith("muon") and config.name != "muon" else ""
        needs = "--decay wsd" if name.startswith("final") and config.decay != "wsd" else needs
        require(not needs, f"{flag_name(name)} has no effect without {needs}; add that")
    return config


def _lora(config: LoraConfig | None, args: argparse.Namespace) -> LoraConfig | None:
    flags = given(args, *(f"lora_{name}" for name in fields_of(LoraConfig)))
    changes = {name.removeprefix("lora_"): value for name, value in flags.items()}
    try:
        return (config or LoraConfig()).replace(**changes) if changes else config
    except InputError as error:
        raise InputError(f"--lora-{error}") from None


def _model(model: ModelConfig, args: argparse.Namespace) -> ModelConfig:
    if args.max_length:
        model = model.replace(max_length=args.max_length)
    if args.rope_base is None:
        return model
    rotates = any(attention.rope for attention in model.branches(AttentionConfig))
    require(rotates, "the model has no rotary attention; leave out --rope-base")

    def rebased(branch: Any) -> Any:
        if isinstance(branch, AttentionConfig) and branch.rope:
            return branch.replace(rope=branch.rope.replace(base=args.rope_base))
        return branch

    if model.layers is None:
        return model.replace(attention=rebased(model.attention))
    layers = [layer.replace(branches=list(map(rebased, layer.branches))) for layer in model.layers]
    return model.replace(layers=layers)
