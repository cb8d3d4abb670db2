"""The flags with which `convert` and `describe` open a model."""

import argparse
from collections.abc import Callable
from typing import Any

from jaxmodel.console import positive_int
from jaxmodel.formats import folders
from jaxmodel.formats.megatron import checkpoint as megatron


def add_arguments(parser: argparse.ArgumentParser, *, writing: bool = True) -> None:
    """The flags for reading a source and, with `writing`, for writing a Megatron checkpoint."""
    parser.add_argument(
        "--step", type=positive_int, metavar="N", help="of a run's checkpoint (the newest)"
    )
    parser.add_argument(
        "--activation", metavar="NAME", help="of a BlackMamba checkpoint's MLPs (gelu)"
    )
    megatron.add_arguments(parser, writing=writing)


def given(args: argparse.Namespace, function: Callable[..., Any]) -> dict[str, Any]:
    """The flags that were given for the function's keyword options."""
    values = {name: getattr(args, name, None) for name in folders.option_names(function)}
    return {name: value for name, value in values.items() if value is not None}


def read_options(args: argparse.Namespace) -> dict[str, Any]:
    """The options of `open_source` that were given."""
    own = {name: getattr(args, name) for name in ("step", "activation")}
    return given(args, megatron.read) | {k: v for k, v in own.items() if v is not None}
