"""What the commands that run a model share: the device, the ranks and the operator report."""

import argparse
import contextlib
import io
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from jaxmodel import console
from torch_bridge import switches
from torch_bridge.device import choose_device

if TYPE_CHECKING:
    from jaxmodel.formats import StoredModel
    from torch_bridge.model import Model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        default="auto",
        help="auto, npu, cuda or cpu, or npu:N or cuda:N; auto takes the first that is there",
    )
    switches.add_arguments(parser)


def open_model(args: argparse.Namespace) -> "StoredModel":
    """The model's config and tokenizer. No weight is read yet, and torch is not loaded."""
    from jaxmodel import formats

    switches.parse_plain(args.plain_ops, "--plain-ops")
    return formats.open_model(args.model).with_rope_length(args.rope_length)


@contextlib.contextmanager
def running(args: argparse.Namespace, stored: "StoredModel") -> Iterator["Model"]:
    """The model on its device. Under `torchrun`, ranks share the experts, and the first prints."""
    device, reason = choose_device(args.device)

    from torch_bridge.model import Model
    from torch_bridge.ops import Operators
    from torch_bridge.ranks import torchrun_group

    with torchrun_group(device) as group, contextlib.ExitStack() as stack:
        if group is not None and os.environ["RANK"] != "0":
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        ranks = "" if group is None else f", experts over {group.size()} ranks"
        console.say(f"device: {device} ({reason}){ranks}")
        ops = Operators(plain=args.plain_ops)
        yield Model.from_stored(stored, device=device, dtype=args.dtype, ops=ops, group=group)
        if args.report_ops:
            console.say(ops.report())
