"""`torch-bridge serve`."""

import argparse
import contextlib
import os
import socket
from collections.abc import Sequence

from jaxmodel.support import progress
from jaxmodel.support.errors import InputError, import_extra
from jaxmodel.terminal import generating
from jaxmodel.terminal.console import Parser, positive_int
from torch_bridge import switches
from torch_bridge.cli import runtime
from torch_bridge.device import import_torch
from torch_bridge.server import address


def main(words: Sequence[str]) -> None:
    args = _parser().parse_args(words)
    key = address.api_key(args.api_key)
    for module in ("fastapi", "prometheus_client", "uvicorn"):
        import_extra(module, "serve", "torch-bridge serve")
    with contextlib.ExitStack() as stack:
        listener = None
        if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("RANK") == "0":
            listener = stack.enter_context(address.listen(args.host, args.port, has_key=bool(key)))
        _serve(args, listener, key)


def _serve(args: argparse.Namespace, listener: socket.socket | None, key: str | None) -> None:
    from torch_bridge.server.orders import Service

    stored = runtime.open_model(args)
    max_length = switches.slot_length(stored.config, args.max_length, "--max-length")
    tokenizer = generating.open_tokenizer(args, stored.assets)
    name, places = args.name or args.model, args.slots + args.queue
    service = Service(name, stored.config, tokenizer, max_length=max_length, places=places)

    import_torch()
    from torch_bridge.engine import Engine
    from torch_bridge.server.running import Server, on_signals
    from torch_bridge.server.worker import Worker

    with runtime.loaded_model(args, stored, "--slots or --max-length") as model:
        sizes = {"slots": args.slots, "max_length": max_length, "prefill_chunk": args.prefill_chunk}
        try:
            engine = Engine(model, **sizes, graph=not args.no_graph)
        except InputError as error:
            raise InputError(f"{error}, with --max-length or --slots") from None
        worker = Worker(engine, service, model.ranks.host_group())
        if listener is None:
            with on_signals(lambda _: None):  # torchrun signals every rank, and the first decides.
                return worker.follow()
        server = Server(service, worker, listener, key=key, host=args.host)
        with on_signals(server.stop):
            defaults = ", ".join(f"{name} {value}" for name, value in service.defaults.items())
            progress.say(f"{args.slots} slots of {max_length} tokens; by default, {defaults}")
            progress.say(f"serving {name} at {address.url(listener)}/v1")
            server.run()


def _parser() -> Parser:
    parser = Parser(
        "torch-bridge serve",
        "Serve a model over OpenAI's API, with continuous batching. Under torchrun, the ranks\n"
        "share the model, and the first listens.",
        "torch-bridge serve tiny-model --slots 16",
    )
    generating.add_model_arguments(parser)
    add = parser.add_argument_group("server").add_argument
    add(
        "--host",
        default="127.0.0.1",
        help="the address to listen on; one that other machines can reach needs an API key "
        "(default: %(default)s)",
    )
    add("--port", type=_port, default=8000, help="0 takes a free one (default: %(default)s)")
    add(
        "--api-key",
        metavar="KEY",
        help=f"the key that clients must send; {address.KEY_VARIABLE} sets it too, and keeps it "
        "out of the process list",
    )
    add("--name", help="the model's name in requests (default: MODEL, as typed)")
    for flag, default, text in (
        ("--slots", switches.SLOTS, "how many choices are generated at once"),
        ("--max-length", None, "the most tokens of a prompt and its reply together"),
        ("--queue", 256, "how many more choices may wait, before requests get status 429"),
        ("--prefill-chunk", switches.SERVING_CHUNK, "read prompts N tokens at a time"),
    ):
        shown = default or f"{switches.SLOT_LENGTH}, or the model's limit"
        add(
            flag, type=positive_int, default=default, metavar="N", help=f"{text} (default: {shown})"
        )
    runtime.add_arguments(parser)
    runtime.add_graph(parser)
    return parser


def _port(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 6 and int(text) < 2**16):
        raise argparse.ArgumentTypeError(f"needs a number from 0 to 65535, not {text!r}")
    return int(text)
