"""What the commands that run a model share: the device, the ranks and the operator report."""

import argparse
import contextlib
import io
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from jaxmodel.support import progress
from jaxmodel.support.errors import InputError
from jaxmodel.terminal.allocator import keep_freed_pages
from torch_bridge import switches
from torch_bridge.device import choose_device, memory_errors

if TYPE_CHECKING:
    from jaxmodel.formats import StoredModel
    from torch_bridge.model import Model


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        default="auto",
        help="npu, cuda, cpu, npu:N or cuda:N (default: auto, the first kind that is there)",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    parser.add_argument("--adapter", metavar="FOLDER", help="a PEFT adapter to merge in")
    parser.add_argument(
        "--quantize",
        choices=switches.QUANTIZATIONS,
        help="round the matrices, experts and vocabulary to 8 bits as they are read",
    )
    parser.add_argument(
        "--plain-ops",
        metavar="NAMES",
        default="",
        help=f"keep these operators off the NPU's fused path, as {switches.PLAIN_VARIABLE} "
        f"does: all, or some of {', '.join(switches.KERNELS)}, with commas between",
    )
    parser.add_argument(
        "--report-ops",
        action="store_true",
        help="at the end, print which path each operator took, and why",
    )


def add_graph(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-graph",
        action="store_true",
        help="on an NPU or a GPU, launch each operator of a decode step, and replay no graph",
    )


def open_model(args: argparse.Namespace) -> "StoredModel":
    """The model's config and tokenizer. No weight is read yet, and torch is not loaded."""
    from jaxmodel import formats

    switches.parse_plain(args.plain_ops, "--plain-ops")
    return formats.open_model(args.model, adapter=args.adapter).with_rope_length(args.rope_length)


@contextlib.contextmanager
def loaded_model(
    args: argparse.Namespace, stored: "StoredModel", size_flags: str
) -> Iterator["Model"]:
    """The model on its device. Under `torchrun`, ranks share it, and the first prints."""
    kind, _, index = args.device.partition(":")
    if index and kind != "cpu" and os.environ.get("LOCAL_WORLD_SIZE", "1") != "1":
        raise InputError(
            f"--device {args.device} would put all ranks on one device; give --device {kind}"
        )
    device, reason = choose_device(args.device)
    if device.type == "cpu":
        keep_freed_pages()

    from torch_bridge.model import Model
    from torch_bridge.ranks import torchrun_group

    with torchrun_group(device) as group, contextlib.ExitStack() as stack:
        if group is not None and os.environ["RANK"] != "0":
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        ranks = "" if group is None else f", heads, widths and experts over {group.size()} ranks"
        progress.say(f"device: {device} ({reason}){ranks}")
        model = Model.from_stored(
            stored,
            device=device,
            dtype=args.dtype,
            quantize=args.quantize,
            plain=args.plain_ops,
            group=group,
        )
        with memory_errors(device, "this input", f"lower {size_flags}"):
            yield model
        if args.report_ops:
            progress.say(model.ops.report())
