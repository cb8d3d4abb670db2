"""Between parsed arguments and the flags that the user typed."""

import argparse
from collections.abc import Callable
from typing import Any


def given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """The values of those of these arguments that were on the command line."""
    values = {name: getattr(args, name) for name in names}
    return {name: x for name, x in values.items() if x is not None and x is not False}


def flag_name(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_base_argument(add: Callable[..., argparse.Action]) -> None:
    add("--base", metavar="MODEL", help="where the base model of a LoRA run has moved to")
