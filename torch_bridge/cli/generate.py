"""`torch-bridge generate`."""

import functools
from collections.abc import Sequence

from jaxmodel.terminal import generating
from jaxmodel.terminal.console import Parser
from torch_bridge.cli import runtime
from torch_bridge.switches import PREFILL_CHUNK


def main(words: Sequence[str]) -> None:
    parser = Parser(
        "torch-bridge generate",
        "Continue prompts in PyTorch. Under torchrun, the ranks share the model.",
        'torch-bridge generate tiny-model --prompt "The " --max-new-tokens 100',
    )
    generating.add_arguments(parser)
    runtime.add_arguments(parser)
    parser.add_argument(
        "--no-graph",
        action="store_true",
        help="on an NPU or a GPU, launch each operator of a decode step, and replay no graph",
    )
    parser.set_defaults(prefill_chunk=PREFILL_CHUNK)
    args = parser.parse_args(words)
    stored = runtime.open_model(args)
    request = generating.Request(args, stored.config, stored.assets)
    with runtime.loaded_model(args, stored, "--prefill-chunk") as model:
        request.run(functools.partial(model.generate, graph=not args.no_graph))
