"""`jaxmodel eval`: a model's loss, perplexity and bits per byte on text or chats."""

import argparse
import json
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxmodel.checkpoint.sources import on_newest_checkpoint, open_source
from jaxmodel.cli import runtime
from jaxmodel.cli.arguments import add_base_argument, given
from jaxmodel.cli.data_flags import add_columns_argument
from jaxmodel.config import DataConfig, MeshConfig
from jaxmodel.formats.run_paths import is_run
from jaxmodel.formats.stored import StoredModel
from jaxmodel.terminal import generating
from jaxmodel.terminal.console import Parser, positive_int

if TYPE_CHECKING:
    from jaxmodel.data.scoring import ScoredData
    from jaxmodel.model import Model
    from jaxmodel.train.evaluation import Score


def _parser() -> Parser:
    parser = Parser(
        "jaxmodel eval",
        "Measure how well a model predicts text, token files, or the answers in chats.\n"
        "Every target is scored once. MODEL may also be a run folder.",
        "jaxmodel eval runs/tiny --data held-out.txt --json",
    )
    generating.add_model_arguments(parser)
    add = parser.add_argument
    add("--step", type=positive_int, metavar="N", help="of a run's checkpoint (the newest)")
    add_base_argument(add)
    add("--adapter", metavar="FOLDER", help="a PEFT adapter for the model")
    add("--mesh", metavar="AXES", help="spread the work over devices: dp=2,tp=2")
    add("--batch-size", type=positive_int, metavar="N", help="rows at once; it changes no result")
    add("--json", action="store_true", help="print one JSON object")
    add = parser.add_argument_group("data").add_argument
    add(
        "--data",
        dest="paths",
        required=True,
        nargs="+",
        action="extend",
        metavar="PATH",
        help="as for jaxmodel train; of a folder with its own splits, the held-out one is scored",
    )
    add(
        "--seq-len",
        type=positive_int,
        metavar="N",
        help="the most tokens that a prediction sees (whole chats; for text a run's own, or 2048)",
    )
    add(
        "--chat-template", metavar="SOURCE", help="a Jinja file, or a model whose template is taken"
    )
    add_columns_argument(add)
    add("--eod-id", type=int, metavar="N", help="the token that ends a document (as in training)")
    return parser


def _open_data(args: argparse.Namespace, config: DataConfig, stored: StoredModel) -> "ScoredData":
    from jaxmodel.checkpoint.runs import RunFolder
    from jaxmodel.data.scoring import open_scored

    run = RunFolder(args.model).read_record().config if is_run(args.model) else None
    if run and config.eod_id is None and config.tokenizer is None:
        config = config.replace(eod_id=run.data.eod_id)
    return open_scored(
        config,
        stored.config,
        stored.assets,
        seq_len=args.seq_len,
        trained_length=run.train.seq_len if run else None,
    )


def _report(score: "Score", data: "ScoredData", args: argparse.Namespace) -> str:
    from jaxmodel.data.listing import label

    if args.json:
        numbers = score._asdict().items()
        fields = {key: x if x is not None and math.isfinite(x) else None for key, x in numbers}
        return json.dumps(
            fields | {"bytes": data.text_bytes, "seq_len": data.seq_len, "files": data.files}
        )
    bits = "" if score.bits_per_byte is None else f", {score.bits_per_byte:.4f} bits per byte"
    return (
        f"loss {score.loss:.4f} nats, perplexity {score.perplexity:.4f}{bits}, over "
        f"{score.tokens} tokens of {label(data.files)}, in rows of {data.seq_len}"
    )


def main(argv: Sequence[str]) -> None:
    args = _parser().parse_args(argv)
    config = DataConfig().replace(
        **given(args, "paths", "tokenizer", "chat_template", "columns", "eod_id")
    )
    sizes = MeshConfig() if args.mesh is None else MeshConfig.parse(args.mesh)
    runtime.prepare(sizes.devices)

    from jaxmodel.model.weights import from_stored
    from jaxmodel.sharding import make_mesh
    from jaxmodel.train.evaluation import evaluate

    data: ScoredData | None = None

    def read() -> tuple["Model", "ScoredData"]:
        nonlocal data
        stored = open_source(args.model, **given(args, "step", "base", "adapter"))
        stored = stored.with_rope_length(args.rope_length)
        stored.config.check_mesh(sizes)
        mesh = make_mesh(**sizes.to_dict()) if sizes.devices > 1 else None
        if data is None:  # Before the weights, so that bad data is refused soon; and not per retry.
            data = _open_data(args, config, stored)
        return from_stored(stored, dtype=args.dtype, mesh=mesh), data

    model, data = on_newest_checkpoint(read)
    score = evaluate(model, data, batch_size=args.batch_size, data_shards=sizes.data_shards)
    print(_report(score, data, args))
