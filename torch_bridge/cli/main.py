"""The `torch-bridge` command."""

from collections.abc import Sequence

from jaxmodel.terminal.console import Parser, dispatch

COMMANDS = {
    "generate": "continue a prompt",
    "serve": "serve a model over OpenAI's API",
    "perplexity": "measure how well a model predicts a text file",
    "selfcheck": "compare each fused operator with its plain version on this device",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(
        "torch-bridge",
        "Run a jaxmodel model in PyTorch, on an Ascend NPU, a GPU or the CPU.",
        'torch-bridge generate tiny-model --prompt "The"',
    )
    return dispatch(parser, "torch_bridge.cli", COMMANDS, argv)
