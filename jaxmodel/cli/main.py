"""The `jaxmodel` command."""

from collections.abc import Sequence

from jaxmodel.terminal.console import Parser, dispatch

COMMANDS = {
    "train": "train a preset or a config, or fine-tune a model",
    "pretrain": "train from the flags of a Megatron or MindSpeed launch script",
    "eval": "measure a model's loss on text or chats",
    "tokenize": "write .bin/.idx token files",
    "convert": "move weights between formats",
    "describe": "show a model's layers and sizes",
    "generate": "continue a prompt",
    "plan": "see whether a run fits a TPU slice, and on which mesh",
    "selfcheck": "check and time the kernels on this device",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(
        "jaxmodel",
        "Train, convert and run hybrid Mamba2, attention and MoE language models.",
        "jaxmodel train --preset tiny --data notes.txt --out runs/tiny",
    )
    return dispatch(parser, "jaxmodel.cli", COMMANDS, argv)
