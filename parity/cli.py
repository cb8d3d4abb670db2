"""The `jaxmodel-parity` command."""

import argparse
import importlib.util
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jaxmodel.support.errors import InputError
from jaxmodel.support.files import local_path
from jaxmodel.support.progress import say
from jaxmodel.terminal.console import Parser, positive_int, run_command
from jaxmodel.terminal.prompts import checked_text
from torch_bridge.switches import QUANTIZATIONS

if TYPE_CHECKING:
    from jaxmodel.formats.stored import StoredModel
    from parity.report import Report

_RANDOM_INPUT = ("batch_size", "seq_len", "seed")
_JAX_SIDE = (*_RANDOM_INPUT, "prompt", "mesh", "rope_length")
_PYTORCH_SIDE = ("device", "quantize", "tolerance", "json", "html")


def _parser() -> Parser:
    parser = Parser(
        "jaxmodel-parity",
        "Run a model in JAX and in PyTorch, and name the first layer at which they differ.\n"
        "The exit status is 0 if they agree, 1 if they do not, and 2 for bad input.",
        "jaxmodel-parity my-model --grads --html report.html",
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model folder of any format, a run folder or a hub id")
    add("other", metavar="OTHER", nargs="?", help="a second copy, for PyTorch to run in its place")
    add(
        "--against",
        choices=("torch", "transformers"),
        default="torch",
        help="what PyTorch runs: torch_bridge (the default) or transformers",
    )
    add(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="the type of weights and activations (default: float32, or the recording's)",
    )
    add(
        "--quantize",
        choices=QUANTIZATIONS,
        help="load the bridge with int8 weights, and judge it against JAX in float32",
    )
    add("--grads", action="store_true", default=None, help="compare the loss's gradients too")
    add(
        "--tolerance",
        type=float,
        metavar="X",
        help="the relative error allowed in one layer (default: 1e-4 in float32, else more)",
    )
    add("--device", help="for PyTorch: auto (the default), npu, cuda, cpu, npu:N or cuda:N")
    add("--mesh", metavar="SIZES", help="spread the JAX model over devices: tp=2,ep=2")
    add(
        "--rope-length",
        type=positive_int,
        metavar="N",
        help="pin longrope's factors or the dynamic base to this length's (default: as stored)",
    )
    parser.add_version()

    add = parser.add_argument_group(
        "input (by default random tokens: plain, padded and packed)"
    ).add_argument
    add("--prompt", metavar="TEXT", help="this text, with no padding or packed documents")
    add("--batch-size", type=positive_int, metavar="N", help="rows (default: 2)")
    add("--seq-len", type=positive_int, metavar="N", help="tokens in each row (default: 75)")
    add("--seed", type=int, metavar="N", help="the seed of the tokens (default: 0)")

    add = parser.add_argument_group("output").add_argument
    add("--json", action="store_true", default=None, help="print JSON in place of the table")
    add("--html", metavar="FILE", help="also write a page with a plot of error by depth")

    add = parser.add_argument_group("two machines").add_mutually_exclusive_group().add_argument
    add("--record", metavar="FILE", help="run only JAX, and write its results")
    add("--replay", metavar="FILE", help="run only PyTorch, against a recording; needs no JAX")
    return parser


def _given(args: argparse.Namespace, names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def _refuse(args: argparse.Namespace, names: Sequence[str], reason: str) -> None:
    for name in _given(args, names):
        flag = "OTHER" if name == "other" else f"--{name.replace('_', '-')}"
        raise InputError(f"{flag} has no effect with {reason}")


def _tokens(prompt: str, stored: "StoredModel") -> list[list[int]]:
    from jaxmodel.formats.tokenizer import Tokenizer

    return [list(Tokenizer(stored.assets).encode(checked_text(prompt)))]


def _jax_options(args: argparse.Namespace) -> dict[str, Any]:
    """Start JAX, and give the arguments that `record` and `compare` share."""
    if importlib.util.find_spec("jax") is None:
        raise InputError("JAX is not installed; use --record where it is, and --replay here")
    from jaxmodel.cli.runtime import prepare
    from jaxmodel.config import MeshConfig
    from parity.inputs import open_any

    sizes = MeshConfig() if args.mesh is None else MeshConfig.parse(args.mesh)
    prepare(sizes.devices)
    stored = open_any(args.model)
    stored.config.check_mesh(sizes)
    options = _given(args, ("dtype", "grads", "rope_length", *_RANDOM_INPUT))
    if args.prompt is not None:
        options["tokens"] = _tokens(args.prompt, stored)
    if args.mesh is not None:
        from jaxmodel.sharding import make_mesh

        options["mesh"] = make_mesh(**sizes.to_dict())
    return options


def _record(args: argparse.Namespace) -> None:
    from jaxmodel.formats.folders import is_run
    from parity import api, output, recording

    output.require_writable(args.record, recording.MARK)
    options = _jax_options(args)
    api.require_bridge_for_gradients(args.against, grads=bool(args.grads))
    api.record(args.model, **options).save(args.record)
    model = "what jaxmodel convert makes of the run" if is_run(args.model) else "the model"
    say(f"wrote {args.record}; copy it and {model} to the other machine, and use --replay there")


def _report(args: argparse.Namespace) -> "Report":
    from parity import api
    from parity.recording import Recording

    options = _given(args, ("against", "device", "dtype", "quantize", "tolerance"))
    if args.replay is not None:
        recording = Recording.load(args.replay)
        if args.grads and not recording.gradients:
            raise InputError(f"{args.replay} holds no gradients; record it with --grads")
        return api.replay(recording, args.model, **options)
    return api.compare(args.model, args.other, **options | _jax_options(args))


def _run(words: Sequence[str] | None) -> int:
    args = _parser().parse_intermixed_args(words)
    if args.seed is not None and args.seed < 0:
        raise InputError(f"--seed must be 0 or more, not {args.seed}")
    if args.other is not None and local_path(args.other).is_file():
        raise InputError(f"{args.other} is a file; name a model folder, or give it to --replay")
    if args.prompt is not None:
        _refuse(args, _RANDOM_INPUT, "--prompt; drop one of them")
    if args.record is not None:
        _refuse(args, ("other", *_PYTORCH_SIDE), "--record; give it to --replay")
        _record(args)
        return 0
    if args.replay is not None:
        _refuse(args, ("other",), "--replay; name only the model that PyTorch is to run")
        _refuse(args, _JAX_SIDE, "--replay, which follows the recording; give it to --record")

    from parity import output
    from parity.render import page

    if args.html is not None:
        output.require_writable(args.html, page.MARK)
    report = _report(args)
    if args.html is not None:
        output.write_file(args.html, report.to_html().encode(), page.MARK)
    print(report.to_json() if args.json else report)
    return 0 if report.passed else 1


def main(argv: Sequence[str] | None = None) -> int:
    return run_command("jaxmodel-parity", lambda: _run(argv))
