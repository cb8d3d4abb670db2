"""Opening the model that a command names, be it a run folder, a model folder or a hub id."""

import argparse
from collections.abc import Callable
from typing import Any

from jaxmodel.console import positive_int
from jaxmodel.errors import InputError
from jaxmodel.formats import folders
from jaxmodel.formats.megatron import checkpoint as megatron
from jaxmodel.formats.stored import StoredModel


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
    options = given(args, megatron.read)
    return options if args.activation is None else options | {"activation": args.activation}


def open_run(source: str, args: argparse.Namespace) -> StoredModel | None:
    """The source's weights if it is a training run."""
    if not folders.is_run(source):
        if args.step is not None:
            raise InputError(f"--step needs a run folder, and {source} is none")
        return None
    if options := read_options(args):
        flag = next(iter(options)).replace("_", "-")
        raise InputError(f"{source} is a run folder, which takes no --{flag}")
    from jaxmodel.checkpoint import runs

    return runs.open_run(source, step=args.step)
