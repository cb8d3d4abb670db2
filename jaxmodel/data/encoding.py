"""From documents to token files: for `jaxmodel tokenize`, and for training straight from text."""

import contextlib
import dataclasses
import datetime
import hashlib
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from jaxmodel.data.chat.samples import chat_samples
from jaxmodel.data.corpus import Corpus
from jaxmodel.data.documents import read_documents
from jaxmodel.data.indexed import pair, read_indexed, token_type, write_indexed
from jaxmodel.data.readers.base import Document
from jaxmodel.data.readers.detect import detect_format
from jaxmodel.formats.chat.format import ChatFormat
from jaxmodel.formats.encoder import Encoder
from jaxmodel.formats.stored import Assets
from jaxmodel.formats.tokenizer import is_bytewise
from jaxmodel.support.errors import InputError
from jaxmodel.support.progress import track

_CACHE_VERSION = 3  # Part of every cache key: raise it when the same files give other tokens.
_BATCH_CHARACTERS = 1 << 21


def end_of_document(encoder: Encoder, chosen: int | None) -> int:
    """The token that is appended to each text."""
    eod_id = encoder.eos_id if chosen is None else chosen
    if eod_id is None:
        raise InputError(
            "the tokenizer names no end-of-document token; "
            "pass --eod-id, or set eod_id under [data]"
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
        if size >= _BATCH_CHARACTERS:
            yield group
            group, size = [], 0
    yield group


def write_texts(
    documents: Iterable[Document], prefix: Path, encoder: Encoder, *, eod_id: int | None
) -> set[int]:
    """Write a pair with one sequence for each text, ending in `eod_id` if given. Return its ids."""
    as_bytes = is_bytewise(encoder.assets) and not encoder.has_overrides
    used = np.zeros(max(encoder.vocab_size, (eod_id or 0) + 1), bool)
    with write_indexed(prefix, token_type(len(used))) as add:
        for texts in _text_groups(documents):
            if as_bytes:
                encoded = [np.frombuffer(text.encode(), np.uint8) for text in texts]
            else:
                encoded = encoder.encode(texts)
            for ids in encoded:
                ended = eod_id is None or ids[-1:].tolist() == [eod_id]
                document: np.ndarray = (
                    ids if ended else np.append(ids, np.array([eod_id], np.int32))
                )
                add(document)
                used[document] = True
    return set(np.flatnonzero(used).tolist())


def _loss_mask_prefix(prefix: Path) -> Path:
    return Path(f"{prefix}_answers")


def _write_chats(
    documents: Iterable[Document], prefix: Path, chat: ChatFormat, vocab_size: int, name: str
) -> None:
    """A sequence of tokens for each sample, and a loss mask for each whole conversation."""
    with (
        write_indexed(prefix, token_type(vocab_size)) as add_tokens,
        write_indexed(_loss_mask_prefix(prefix), np.uint8) as add_loss_mask,
    ):
        is_empty = True
        for conversation, where in documents:
            if isinstance(conversation, str):
                raise InputError(
                    f"{where}: plain text cannot join chats; give each kind its own file and weight"
                )
            loss_mask = []
            with _errors_at(where):
                for sample in chat_samples(chat, conversation):
                    add_tokens(sample.ids)
                    loss_mask.append(sample.loss_mask)
            if loss_mask:
                add_loss_mask(np.concatenate(loss_mask))
                is_empty = False
        if is_empty:
            raise InputError(f'{name}: every answer has the "weight" 0; give some the weight 1')


@contextlib.contextmanager
def _errors_at(where: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    except RecursionError:
        raise InputError(f"{where}: nested too deeply; repair or remove the line") from None


def all_documents(
    files: Sequence[Path], name: str, *, columns: Sequence[str] = ()
) -> tuple[Iterator[Document], Document]:
    """The documents of all files, and the first one. Having none is an error."""
    documents = read_documents(*files, columns=columns)
    first = next(documents, None)
    if first is None:
        raise InputError(f"{name} is empty; name data that holds some text")
    return track(itertools.chain([first], documents), f"Tokenizing {name}"), first


def _cache_key(files: Sequence[Path], assets: Assets, settings: object) -> str:
    key = hashlib.sha256(f"{_CACHE_VERSION} {settings}".encode())
    for name, content in sorted(assets.files):
        key.update(name.encode() + hashlib.sha256(content).digest())
    for path in files:
        with path.open("rb") as file:
            format = detect_format(path).value
            key.update(bytes([format]) + hashlib.file_digest(file, "sha256").digest())
    return key.hexdigest()[:32]


def tokenized(
    files: Sequence[Path],
    name: str,
    encoder: Encoder,
    *,
    eod_id: int | None,
    cache_dir: Path | None,
    started: datetime.datetime,
    columns: Sequence[str] = (),
) -> tuple[Corpus, np.ndarray | None]:
    """The files as a memory-mapped corpus, kept in `cache_dir` under a hash of all inputs.

    For chats, the second result is the number of each sequence's conversation.
    """
    documents, first = all_documents(files, name, columns=columns)
    with _errors_at(first.where):
        chat = None if isinstance(first.content, str) else ChatFormat(encoder, started)
    with contextlib.ExitStack() as stack:
        if cache_dir is None:
            # The memory maps stay valid after the files are removed.
            scratch = tempfile.TemporaryDirectory(prefix="jaxmodel-", ignore_cleanup_errors=True)
            prefix = Path(stack.enter_context(scratch)) / "tokens"
        else:
            settings = chat.template.times() if chat else eod_id
            key = _cache_key(files, encoder.assets, (settings, *columns) if columns else settings)
            prefix = cache_dir / key
        if not pair(prefix)[1].exists():
            if chat:
                _write_chats(documents, prefix, chat, encoder.vocab_size, name)
            else:
                write_texts(documents, prefix, encoder, eod_id=end_of_document(encoder, eod_id))
        corpus = dataclasses.replace(read_indexed(prefix), name=name)
        if not chat:
            return corpus, None
        loss_mask = read_indexed(_loss_mask_prefix(prefix))
        ends = np.cumsum(loss_mask.lengths, dtype=np.int64)
        conversations = np.searchsorted(ends, np.cumsum(corpus.lengths, dtype=np.int64))
        return dataclasses.replace(corpus, loss_mask=loss_mask.tokens), conversations
