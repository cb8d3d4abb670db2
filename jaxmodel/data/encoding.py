"""From documents to token files: for `jaxmodel tokenize`, and for training straight from text."""

import contextlib
import dataclasses
import hashlib
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from jaxmodel.console import track
from jaxmodel.data.chat import encode_chat
from jaxmodel.data.corpus import Corpus
from jaxmodel.data.documents import Document, is_json_lines, read_documents
from jaxmodel.data.indexed import pair, read_indexed, token_type, write_indexed
from jaxmodel.errors import InputError
from jaxmodel.formats.stored import Assets
from jaxmodel.formats.tokenizer import Tokenizer, is_bytewise

_CACHE_VERSION = 1  # Part of every cache key: raise it when the same files give other tokens.
_CHARACTERS_AT_ONCE = 1 << 21


def end_of_document(tokenizer: Tokenizer, chosen: int | None) -> int:
    """The token that is appended to each text."""
    eod_id = tokenizer.eos_id if chosen is None else chosen
    if eod_id is None:
        raise InputError(
            "the tokenizer names no end-of-document token; "
            "set eod_id under [data], or pass --eod-id to jaxmodel tokenize"
        )
    return eod_id


def _text_groups(documents: Iterable[Document]) -> Iterator[list[str]]:
    """Texts in groups that keep a tokenizer's threads busy in bounded memory."""
    group: list[str] = []
    size = 0
    for text, where in documents:
        if not isinstance(text, str):
            raise InputError(
                f"{where}: a chat cannot join plain text or a .bin file; "
                "train on the chat file itself, with a weight if there is other data"
            )
        group.append(text)
        size += len(text)
        if size >= _CHARACTERS_AT_ONCE:
            yield group
            group, size = [], 0
    yield group


def write_texts(
    documents: Iterable[Document], prefix: Path, assets: Assets, *, eod_id: int | None
) -> None:
    """Write a `.bin/.idx` pair with one sequence for each text, ending in `eod_id` if given."""
    tokenizer, as_bytes = Tokenizer(assets), is_bytewise(assets)
    with write_indexed(prefix, token_type(max(tokenizer.vocab_size, (eod_id or 0) + 1))) as add:
        for texts in _text_groups(documents):
            if as_bytes:
                encoded = [np.frombuffer(text.encode(), np.uint8) for text in texts]
            else:
                encoded = [np.array(ids, np.int32) for ids in tokenizer.encode_batch(texts)]
            for ids in encoded:
                ended = eod_id is None or ids[-1:].tolist() == [eod_id]
                add(ids if ended else np.append(ids, np.array([eod_id], np.int32)))


def _answers_prefix(prefix: Path) -> Path:
    return Path(f"{prefix}_answers")


def _write_chats(documents: Iterable[Document], prefix: Path, tokenizer: Tokenizer) -> None:
    with (
        write_indexed(prefix, token_type(tokenizer.vocab_size)) as add_tokens,
        write_indexed(_answers_prefix(prefix), np.uint8) as add_answers,
    ):
        for messages, where in documents:
            if isinstance(messages, str):
                raise InputError(
                    f"{where}: plain text cannot join chats; give each kind its own file and weight"
                )
            try:
                ids, answers = encode_chat(tokenizer, messages)
            except InputError as error:
                raise InputError(f"{where}: {error}") from None
            add_tokens(ids)
            add_answers(answers)


def all_documents(
    files: Sequence[Path], name: str, *, json_key: str = "text"
) -> tuple[Iterator[Document], bool]:
    """The documents of all files, of which there must be some, and whether they are chats."""
    each = (read_documents(path, json_key=json_key) for path in files)
    documents = itertools.chain.from_iterable(each)
    first = next(documents, None)
    if first is None:
        raise InputError(f"{name} is empty; name data that holds some text")
    documents_again = track(itertools.chain([first], documents), f"Tokenizing {name}")
    return documents_again, not isinstance(first.content, str)


def _cache_key(files: Sequence[Path], assets: Assets, eod_id: int | None) -> str:
    key = hashlib.sha256(f"{_CACHE_VERSION} {eod_id}".encode())
    for name, content in sorted(assets.files):
        key.update(name.encode() + hashlib.sha256(content).digest())
    for path in files:
        with path.open("rb") as file:
            key.update(bytes([is_json_lines(path)]) + hashlib.file_digest(file, "sha256").digest())
    return key.hexdigest()[:32]


def tokenized(
    files: Sequence[Path], name: str, assets: Assets, *, eod_id: int | None, cache_dir: Path | None
) -> Corpus:
    """The files as a memory-mapped corpus, kept in `cache_dir` under a hash of all inputs."""
    with contextlib.ExitStack() as stack:
        if cache_dir is None:
            # The maps outlive the files' names.
            scratch = tempfile.TemporaryDirectory(prefix="jaxmodel-", ignore_cleanup_errors=True)
            prefix = Path(stack.enter_context(scratch)) / "tokens"
        else:
            prefix = cache_dir / _cache_key(files, assets, eod_id)
        if not pair(prefix)[1].exists():
            documents, are_chats = all_documents(files, name)
            if are_chats:
                _write_chats(documents, prefix, Tokenizer(assets))
            else:
                eod_id = end_of_document(Tokenizer(assets), eod_id)
                write_texts(documents, prefix, assets, eod_id=eod_id)
        are_chats = pair(_answers_prefix(prefix))[1].exists()
        answers = read_indexed(_answers_prefix(prefix)).tokens if are_chats else None
        return dataclasses.replace(read_indexed(prefix), name=name, answers=answers)
