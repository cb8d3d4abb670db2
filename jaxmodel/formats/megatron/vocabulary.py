"""What a launch needs from its tokenizer: its size, and the token that ends a document."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from jaxmodel.formats.megatron.flags import Flags
from jaxmodel.support.errors import InputError, require
from jaxmodel.support.files import local_path, read_json

_SENTENCEPIECE = ("Llama2Tokenizer", "GPTSentencePieceTokenizer", "SentencePieceTokenizer")
_HUGGING_FACE = {
    "PretrainedFromHF": "tokenizer_name_or_path",
    "HuggingFaceTokenizer": "tokenizer_model",
}
# Field numbers of SentencePiece's ModelProto, and of the TrainerSpec inside it.
_PIECE, _TRAINER, _EOS_ID = 1, 2, 42


class Vocabulary(NamedTuple):
    size: int
    eod_id: int | None


def padded_size(flags: Flags) -> int:
    """The rows of the embedding."""
    if flags.padded_vocab_size:
        return flags.padded_vocab_size
    size = flags.vocab_size or _vocabulary(flags, "--vocab-size").size
    multiple = flags.make_vocab_size_divisible_by * flags.tensor_model_parallel_size
    return -(-size // multiple) * multiple


def end_of_document(flags: Flags, text: str | None = None) -> int:
    """`text` is the token that a prompt type puts in place of a Hugging Face tokenizer's own."""
    token = flags.eod_id if flags.given("eod_id") else _vocabulary(flags, "--eod-id", text).eod_id
    missing = f"the tokenizer has no end-of-document token{f' {text}' if text else ''}"
    require(token is not None, f"{missing}; give --eod-id")
    return token or 0


def tokenizer_source(flags: Flags) -> str | None:
    """The folder or hub id of a Hugging Face tokenizer, if the flags name one."""
    return getattr(flags, _HUGGING_FACE.get(flags.tokenizer_type, "tokenizer_name_or_path"))


def _vocabulary(flags: Flags, alternative: str, eod: str | None = None) -> Vocabulary:
    kind = flags.tokenizer_type
    try:
        if kind in _SENTENCEPIECE:
            return _sentencepiece(flags.needed("tokenizer_model", kind))
        if kind == "GPT2BPETokenizer":
            tokens = read_json(flags.needed("vocab_file", kind))
            return Vocabulary(len(tokens), tokens.get("<|endoftext|>"))
        if source := tokenizer_source(flags):
            from jaxmodel.formats.tokenizer import Tokenizer, load_assets

            tokenizer = Tokenizer(load_assets(source))
            eod_id = tokenizer.backend.token_to_id(eod) if eod else tokenizer.eos_id
            return Vocabulary(tokenizer.vocab_size, eod_id)
    except InputError as error:
        raise InputError(f"the tokenizer: {error}, or give {alternative}") from None
    raise InputError(
        f"the flags name no tokenizer that can be read; give {alternative}, or --tokenizer-type "
        "PretrainedFromHF with --tokenizer-name-or-path"
    )


def _sentencepiece(path: str) -> Vocabulary:
    """Two numbers are all that is needed, so the protobuf is parsed without the library."""
    try:
        data = local_path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None
    with contextlib.suppress(ValueError, IndexError, TypeError):
        fields = list(_protobuf_fields(data))
        if size := sum(number == _PIECE for number, _ in fields):
            trainer = dict(_protobuf_fields(bytes(dict(fields).get(_TRAINER, b""))))
            eos = int(trainer.get(_EOS_ID, 2))
            return Vocabulary(size, eos if eos < size else None)
    raise InputError(f"{path} is not a SentencePiece model; check --tokenizer-model")


def _protobuf_fields(data: bytes) -> Iterator[tuple[int, int | bytes]]:
    at = 0

    def varint() -> int:
        nonlocal at
        value = 0
        for shift in range(0, 70, 7):
            value, at = value | (data[at] & 0x7F) << shift, at + 1
            if data[at - 1] < 0x80:
                return value
        raise ValueError("the number does not end")

    while at < len(data):
        number, wire = divmod(varint(), 8)
        if wire == 0 and number != _TRAINER:
            yield number, varint()
            continue
        length = varint() if wire == 2 else {1: 8, 5: 4}.get(wire)
        if length is None or at + length > len(data):
            raise ValueError("not a whole field")
        at += length
        yield number, data[at - length : at]
