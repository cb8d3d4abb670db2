"""`jaxmodel tokenize`: write Megatron's `.bin/.idx` token files."""

import os
from collections.abc import Sequence

from jaxmodel.support.errors import InputError
from jaxmodel.support.files import is_remote, local_path
from jaxmodel.terminal.console import Parser


def _parser() -> Parser:
    parser = Parser(
        "jaxmodel tokenize",
        "Write PREFIX.bin and PREFIX.idx, the token files that jaxmodel and Megatron train on.\n"
        "Each text file, and each record of JSON or a table, is one document.\n"
        "PREFIX.jaxmodel.json records the tokenizer.",
        "jaxmodel tokenize web.jsonl.gz books/ --tokenizer my-model --out data/corpus",
    )
    add = parser.add_argument
    add("inputs", nargs="+", metavar="PATH", help="text, JSON, Parquet or CSV files, or folders")
    add("--out", required=True, metavar="PREFIX", help="the files' name, without an extension")
    add(
        "--tokenizer",
        default="bytes",
        metavar="SOURCE",
        help="a folder, a hub id or 'bytes' (the default)",
    )
    column = parser.add_mutually_exclusive_group().add_argument
    column(
        "--json-key", default="text", metavar="KEY", help="the column of the text (default: text)"
    )
    column("--columns", metavar="text=KEY", help="the same, as jaxmodel train spells it")
    end = parser.add_mutually_exclusive_group()
    end.add_argument(
        "--eod-id", type=int, metavar="N", help="ends each document (default: the tokenizer's)"
    )
    end.add_argument("--no-eod", action="store_true", help="append no end-of-document token")
    add("--overwrite", action="store_true", help="replace existing files")
    return parser


def main(argv: Sequence[str]) -> None:
    args = _parser().parse_args(argv)

    from jaxmodel.data import documents, encoding, indexed, listing
    from jaxmodel.data.token_record import TokenRecord, record_path
    from jaxmodel.formats.encoder import Encoder
    from jaxmodel.formats.tokenizer import load_assets

    if os.path.basename(args.out) in ("", ".", "..", "~") or is_remote(args.out):
        raise InputError(f"--out takes a local prefix such as data/corpus, not {args.out!r}")
    prefix = indexed.bare_prefix(local_path(args.out))
    outputs = (*indexed.pair(prefix), record_path(prefix))
    for path in indexed.pair(prefix):
        if os.path.exists(path) and not args.overwrite:
            raise InputError(f"{path} exists; choose another --out, or pass --overwrite")
    files = documents.find_files(args.inputs, exclude=outputs)
    columns = [args.columns] if args.columns else []
    if args.json_key != "text":
        columns = [f"text={args.json_key}"]
    if columns and not any(map(documents.holds_records, files)):
        flag = "--columns" if args.columns else "--json-key"
        raise InputError(
            f"{flag} is for JSON Lines or tables, and no input is that; name it *.jsonl"
        )

    encoder = Encoder(load_assets(args.tokenizer))
    if args.eod_id is not None and not 0 <= args.eod_id < encoder.vocab_size:
        raise InputError(f"--eod-id must be from 0 to {encoder.vocab_size - 1}")
    eod_id = None if args.no_eod else encoding.end_of_document(encoder, args.eod_id)
    texts, _ = encoding.all_documents(files, listing.label(args.inputs), columns=columns)
    used = encoding.write_texts(texts, prefix, encoder, eod_id=eod_id)

    corpus = indexed.read_indexed(prefix)
    TokenRecord.of(corpus, encoder, name=args.tokenizer, used=used, eod_id=eod_id).write(prefix)
    print(f"{prefix}: {len(corpus)} documents, {corpus.token_count} tokens, {corpus.tokens.dtype}")
