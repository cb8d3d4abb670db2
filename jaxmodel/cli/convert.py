"""`jaxmodel convert`: move weights between formats, one tensor at a time."""

import argparse
import dataclasses
from typing import Any, get_args

from jaxmodel.checkpoint.sources import on_newest_checkpoint, open_source
from jaxmodel.cli import source_flags
from jaxmodel.cli.arguments import flag_name, given
from jaxmodel.config import count_parameters
from jaxmodel.formats import folders
from jaxmodel.formats.megatron.experts import Form
from jaxmodel.formats.megatron.model import Trainer
from jaxmodel.formats.stored import StoredModel
from jaxmodel.support.errors import InputError
from jaxmodel.support.files import real_path
from jaxmodel.support.progress import say
from jaxmodel.terminal.console import Parser, positive_int

_WRITE_OPTIONS = {
    "hf": ("family",),
    "peft": ("family",),
    "blackmamba": ("safetensors",),
    "megatron": (
        *("tp", "pp", "ep", "virtual_stages"),
        *("expert_form", "tp_extend_ep", "mla_mm_split", "for_trainer"),
    ),
}


def main(argv: list[str]) -> None:
    args = _parser().parse_args(argv)
    options = _write_options(args)
    source, dest = real_path(args.source), real_path(args.dest)
    if args.overwrite and not folders.is_run(source) and source in (dest, dest / "release"):
        raise InputError(f"replacing {args.dest} would delete {args.source}; name a new folder")
    if args.adapter is not None and real_path(args.adapter) == dest:
        raise InputError(f"replacing {args.dest} would delete the adapter; name a new folder")
    on_newest_checkpoint(lambda: _convert(args, options))


def _convert(args: argparse.Namespace, options: dict[str, Any]) -> None:
    stored = open_source(args.source, **source_flags.read_options(args))
    stored = stored.with_rope_length(args.rope_length)
    if args.tokenizer is not None:
        stored = _with_tokenizer(stored, args.tokenizer)
    if args.dtype:
        stored = folders.cast(stored, args.dtype)
    if args.drop_mtp:
        stored = stored.without_mtp()
    folders.write_model(stored, args.dest, format=args.to, overwrite=args.overwrite, **options)
    size = f"{count_parameters(stored.config, mtp=True):,} parameters"
    say(f"wrote {'the adapter' if args.to == 'peft' else size} to {args.dest} ({args.to})")


def _parser() -> Parser:
    parser = Parser(
        "jaxmodel convert",
        "Move weights between formats, one tensor at a time. The source's format is detected.",
        "jaxmodel convert runs/tiny tiny-hf --to hf --dtype bfloat16",
    )
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a run folder, a model folder of any format, or a hub id")
    add("dest", metavar="DEST", help="the folder to write; it appears whole or not at all")
    add(
        "--to",
        choices=folders.WRITABLE,
        default="native",
        help="the format to write (native); peft is a run's LoRA adapter, which the others merge",
    )
    add("--overwrite", action="store_true", help="replace the model in DEST; its other files stay")
    add(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="the weights' type (as stored); routers and the scan's decays stay float32",
    )
    add("--tokenizer", metavar="SOURCE", help="put in that of a folder or a hub id, or 'bytes'")
    add(
        "--rope-length",
        type=positive_int,
        metavar="N",
        help="the length that selects longrope's factors and the dynamic base",
    )
    add("--drop-mtp", action="store_true", help="leave out multi-token prediction")
    add(
        "--family", metavar="MODEL_TYPE", help="with --to hf or peft (the source's, or the nearest)"
    )
    add(
        "--safetensors",
        action="store_true",
        help="with --to blackmamba, in place of pytorch_model.bin",
    )
    source_flags.add_arguments(parser)
    add = parser.add_argument_group("writing a Megatron checkpoint").add_argument
    for name, what in (("tp", "tensor"), ("pp", "pipeline"), ("ep", "expert")):
        add(f"--{name}", type=positive_int, metavar="N", help=f"the {what}-parallel size (1)")
    add("--virtual-stages", type=positive_int, metavar="N", help="model chunks in a stage (1)")
    add("--expert-form", choices=get_args(Form), help="how a rank stores its experts")
    add("--tp-extend-ep", action="store_true", help="whole experts over tp x ep")
    add("--mla-mm-split", action="store_true", help="latent attention as that flag splits it")
    add("--for-trainer", choices=get_args(Trainer), help="whose key names to use")
    return parser


def _write_options(args: argparse.Namespace) -> dict[str, Any]:
    by_format = {format: given(args, *names) for format, names in _WRITE_OPTIONS.items()}
    own = by_format.get(args.to, {})
    for format, options in by_format.items():
        if options and options != own:
            raise InputError(f"{flag_name(next(iter(options)))} needs --to {format}")
    return own


def _with_tokenizer(stored: StoredModel, source: str) -> StoredModel:
    from jaxmodel.formats.encoder import Encoder
    from jaxmodel.formats.retokenizing import with_tokenizer
    from jaxmodel.formats.tokenizer import load_assets

    assets = load_assets(source)
    size, rows = Encoder(assets).stored_size, stored.config.vocab_size
    if size > rows:
        raise InputError(f"--tokenizer {source} has {size} tokens, and the model only {rows}")
    return dataclasses.replace(stored, assets=with_tokenizer(stored.assets, assets))
