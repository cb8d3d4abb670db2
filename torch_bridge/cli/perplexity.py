"""`torch-bridge perplexity`."""

import json
import math
from collections.abc import Sequence

from jaxmodel import files, prompting
from jaxmodel.console import Parser, positive_int
from jaxmodel.errors import InputError
from torch_bridge.cli import _running


def main(words: Sequence[str]) -> None:
    parser = Parser(
        "torch-bridge perplexity",
        "Measure how well a model predicts a text file. Each token but the first is scored once.",
        "torch-bridge perplexity tiny-model notes.txt --window 128",
    )
    prompting.add_model_arguments(parser)
    parser.add_argument("file", metavar="FILE", help="the text")
    for flag, text in (
        (
            "--window",
            "the most tokens that a prediction sees (default: 2048, or the model's limit)",
        ),
        ("--stride", "how far each window moves on (default: a whole window)"),
        ("--batch-size", "how many windows run at once (default: 1)"),
    ):
        parser.add_argument(flag, type=positive_int, metavar="N", help=text)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    _running.add_arguments(parser)
    args = parser.parse_args(words)

    text = files.read_text(args.file)
    stored = _running.open_model(args)
    prompting.check_rope_length(args.rope_length, stored.config)
    tokenizer = prompting.open_tokenizer(args, stored.assets)
    tokens = tokenizer.encode(text)
    if len(tokens) < 2:
        raise InputError(f"{args.file} holds {len(tokens)} tokens; perplexity needs at least 2")
    with _running.running(args, stored, "--window") as model:
        from torch_bridge.evaluation import perplexity

        score = perplexity(
            model, tokens, window=args.window, stride=args.stride, batch_size=args.batch_size or 1
        )
        scored_bytes = max(len(text.encode()) - len(tokenizer.decode(tokens[:1]).encode()), 1)
        bits = score.loss * score.tokens / scored_bytes / math.log(2)
        if args.json:
            fields = score._asdict() | {"bits_per_byte": bits}
            print(json.dumps({k: v if math.isfinite(v) else None for k, v in fields.items()}))
        else:
            print(
                f"perplexity {score.perplexity:.4f}, loss {score.loss:.4f} nats, "
                f"{bits:.4f} bits per byte, over {score.tokens} tokens"
            )
