"""The flags that set the keys of `[data]`."""

import argparse
import dataclasses
import re
import tomllib
from collections.abc import Callable
from typing import Any

from jaxmodel.config.data import DataConfig
from jaxmodel.support.errors import InputError
from jaxmodel.terminal.console import positive_int

_SWITCHES = {
    "--pack": "put several chats into a row; otherwise each is padded to one (on)",
    "--reset-attention": "keep attention and state within a document (on)",
    "--reset-positions": "restart positions with each document (on)",
    "--mask-eod-loss": "give no loss where the input ends a document (off)",
}


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    """A flag for each key of `DataConfig`, stored under the key's name, and `--data-cache`."""
    add = parser.add_argument_group("data").add_argument
    add(
        "--data",
        dest="paths",
        nargs="+",
        action="extend",
        metavar="PATH",
        help="text, JSON, Parquet or CSV files, folders or .bin/.idx prefixes; "
        "to blend, put a weight before each",
    )
    add(
        "--valid-data",
        dest="valid_paths",
        nargs="+",
        action="extend",
        metavar="PATH",
        help="validation data, in place of a share of --data",
    )
    add(
        "--split",
        type=_shares,
        metavar="A,B,C",
        help="the shares of --data for training, validation and test (969,30,1)",
    )
    add(
        "--tokenizer",
        metavar="SOURCE",
        help="'bytes', a folder or a hub id (that of --init, else bytes)",
    )
    add(
        "--chat-template",
        metavar="SOURCE",
        help="a Jinja file, or a model whose template is taken; it is saved with the model",
    )
    add_columns_argument(add)
    add("--eod-id", type=int, metavar="N", help="the token that ends a document (the tokenizer's)")
    add(
        "--segment-length",
        type=positive_int,
        metavar="N",
        help="stop attention and state every N tokens, in place of the ends of documents",
    )
    add(
        "--instructions",
        type=_table,
        metavar="KEYS",
        help="how MindSpeed's instruction files are read, such as 'shuffle=false, mean_over=1'",
    )
    for flag, text in _SWITCHES.items():
        add(flag, action=argparse.BooleanOptionalAction, help=text)
    add(
        "--data-cache",
        metavar="DIR",
        help="keep tokenized text and large orders for the next start",
    )


def add_columns_argument(add: Callable[..., argparse.Action]) -> None:
    add(
        "--columns",
        nargs="+",
        action="extend",
        metavar="ROLE=NAME",
        help="what the data's columns hold, as in prompt=question completion=answer",
    )


def with_data_flags(config: DataConfig, args: argparse.Namespace) -> DataConfig:
    """The config with the keys whose flags were given."""
    values = {field.name: getattr(args, field.name) for field in dataclasses.fields(config)}
    changes = {name: value for name, value in values.items() if value is not None}
    if args.split and changes.get("valid_paths", config.valid_paths):
        raise InputError(
            "with validation data of its own, all of --data is trained on; drop --split"
        )
    return config.replace(**changes)


def _table(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(f"table = {{{text}}}")["table"]
    except ValueError:
        raise argparse.ArgumentTypeError(f"needs TOML keys like cut='end', not {text!r}") from None


def _shares(text: str) -> list[float]:
    if re.fullmatch(r"[0-9]*\.?[0-9]+( *, *[0-9]*\.?[0-9]+){0,2}", text.strip()):
        return [*map(float, text.split(",")), 0, 0][:3]
    raise argparse.ArgumentTypeError(f"needs up to three shares like 90,10,0, not {text!r}")
