"""`torch-bridge generate`."""

from collections.abc import Sequence

from jaxmodel import prompting
from jaxmodel.console import Parser
from torch_bridge.cli import _running
from torch_bridge.switches import PREFILL_CHUNK


def main(words: Sequence[str]) -> None:
    parser = Parser(
        "torch-bridge generate",
        "Continue prompts in PyTorch. Under torchrun, the ranks share the experts.",
        'torch-bridge generate tiny-model --prompt "The " --max-new-tokens 100',
    )
    prompting.add_arguments(parser)
    _running.add_arguments(parser)
    parser.set_defaults(prefill_chunk=PREFILL_CHUNK)
    args = parser.parse_args(words)
    stored = _running.open_model(args)
    request = prompting.Request(args, stored.config, stored.assets)
    with _running.running(args, stored, "--prefill-chunk") as model:
        request.run(model.generate)
