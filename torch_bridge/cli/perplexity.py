"""`torch-bridge perplexity`."""

import json
import math
from collections.abc import Sequence

from jaxmodel.support.errors import InputError
from jaxmodel.terminal import generating
from jaxmodel.terminal.console import Parser, positive_int
from torch_bridge.cli import runtime


def main(words: Sequence[str]) -> None:
    parser = Parser(
        "torch-bridge perplexity",
        "Measure how well a model predicts a file. Each token but a text's first is scored once.",
        "torch-bridge perplexity tiny-model notes.txt --window 128",
    )
    generating.add_model_arguments(parser)
    parser.add_argument(
        "file", metavar="FILE", help='text, or JSON Lines with a "text" on each line'
    )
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
    runtime.add_arguments(parser)
    args = parser.parse_args(words)

    from torch_bridge.scoring import read_texts, window_sizes

    stored = runtime.open_model(args)
    window, stride = window_sizes(stored.config, args.window, args.stride)
    tokenizer = generating.open_tokenizer(args, stored.assets)
    documents, scored_bytes = [], 0
    for text in read_texts(args.file):
        (ids,) = tokenizer.encode_arrays([text])
        if len(ids) > 1:
            documents.append(ids)
            scored_bytes += len(text.encode()) - len(tokenizer.decode(ids[:1]).encode())
    if not documents:
        raise InputError(f"{args.file} has too few tokens; perplexity needs at least 2 in a text")
    with runtime.loaded_model(args, stored, "--batch-size or --window") as model:
        from torch_bridge.evaluation import score_documents

        score = score_documents(
            model, documents, window=window, stride=stride, batch_size=args.batch_size or 1
        )
        bits = score.loss * score.tokens / max(scored_bytes, 1) / math.log(2)
        if args.json:
            fields = score._asdict() | {"bits_per_byte": bits}
            print(json.dumps({k: v if math.isfinite(v) else None for k, v in fields.items()}))
        else:
            print(
                f"perplexity {score.perplexity:.4f}, loss {score.loss:.4f} nats, "
                f"{bits:.4f} bits per byte, over {score.tokens} tokens"
            )
