"""The flags with which `convert` and `describe` open a model."""

import argparse
from typing import Any, get_args

from jaxmodel.cli.arguments import add_base_argument, given
from jaxmodel.formats.megatron.experts import Placement
from jaxmodel.formats.megatron.model import Trainer
from jaxmodel.terminal.console import positive_int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading").add_argument
    add("--step", type=positive_int, metavar="N", help="of a run's checkpoint (the newest)")
    add_base_argument(add)
    add("--adapter", metavar="FOLDER", help="a PEFT adapter to merge in")
    add("--activation", metavar="NAME", help="of a BlackMamba checkpoint's MLPs (gelu)")
    add = parser.add_argument_group("reading a Megatron checkpoint").add_argument
    add("--megatron-flags", metavar="WORDS", help='the launch flags, as --megatron-flags="..."')
    add("--trainer", choices=get_args(Trainer), help="who trained a Mamba stack")
    add("--expert-placement", choices=get_args(Placement), help="what grouped expert shards hold")


def read_options(args: argparse.Namespace) -> dict[str, Any]:
    """The options of `open_source` that were given."""
    return given(
        args,
        "step",
        "base",
        "adapter",
        "activation",
        "megatron_flags",
        "trainer",
        "expert_placement",
    )
