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
    runtime.add_graph(parser)
    parser.set_defaults(prefill_chunk=PREFILL_CHUNK)
    args = parser.parse_args(words)
    stored = runtime.open_model(args)
    request = generating.Request(args, stored.config, stored.assets)
    with runtime.loaded_model(args, stored, "--batch-size or --prefill-chunk") as model:
        from torch_bridge.generation import decode

        graph = not args.no_graph
        request.run(functools.partial(decode, model, batch_size=args.batch_size, graph=graph))
