"""All of some data, to score a model on: its batches, and the bytes of the text that counts."""

import dataclasses
import datetime
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from jaxmodel.config.data import DataConfig
from jaxmodel.config.model import ModelConfig
from jaxmodel.config.presets import BYTE_VOCAB_SIZE
from jaxmodel.data.blend import parse_blend
from jaxmodel.data.documents import check_columns
from jaxmodel.data.instructions import Instructions
from jaxmodel.data.opening import SourceOpener, choose_assets, indexed_prefix
from jaxmodel.data.rows import Example, to_example
from jaxmodel.data.scoring_rows import TextRows, WholeChatRows, padded_row
from jaxmodel.data.source import DataSource
from jaxmodel.data.text_bytes import scored_bytes
from jaxmodel.data.token_record import RECORD_SUFFIX
from jaxmodel.formats.encoder import Encoder
from jaxmodel.formats.stored import Assets
from jaxmodel.support.errors import InputError, notice, require
from jaxmodel.support.files import local_path, real_path

_TEXT_LENGTH = 2048
_LONGEST_CHAT = 8192
_LENGTH_STEP = 64


@dataclasses.dataclass(frozen=True)
class ScoredData:
    """Data in rows that do not depend on the batch size.

    Attributes:
        seq_len: The most tokens that a prediction sees.
        width: The length of the rows, which is less where all the data is shorter.
        text_bytes: The UTF-8 bytes of the targets, or None without a tokenizer.
    """

    parts: Sequence[TextRows | WholeChatRows]
    seq_len: int
    width: int
    text_bytes: int | None
    files: list[str]

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def batches(self, batch_size: int) -> Iterator[Example]:
        """Every row once. Rows of padding fill the last batch."""
        rows = (part[index] for part in self.parts for index in range(len(part)))
        none = np.zeros(0, bool)
        blank = padded_row(none, none, none, none, self.width)
        while batch := list(itertools.islice(rows, batch_size)):
            batch += [blank] * (batch_size - len(batch))
            examples = [to_example(row, DataConfig(), masked=True) for row in batch]
            yield {key: np.stack([example[key] for example in examples]) for key in examples[0]}


def open_scored(
    config: DataConfig,
    model: ModelConfig,
    assets: Assets,
    *,
    seq_len: int | None = None,
    trained_length: int | None = None,
) -> ScoredData:
    """All of `config.paths`. Of a folder with its own splits, that is the held-out one.

    Args:
        seq_len: By default, chats get the length of the longest, and text `trained_length`.
    """
    names, weights = parse_blend(config.paths)
    require(not weights, "every token is scored once, so --data takes no weights; leave them out")
    if seq_len and model.max_length and seq_len > model.max_length:
        beyond = f"--seq-len ({seq_len}) is beyond the model's max_length ({model.max_length})"
        require(not model.learned_positions, f"{beyond}, and it has no more positions; lower it")
        notice(beyond)
    assets = _assets(config, assets, model.vocab_size)
    sources = _sources(config, names, assets, model.vocab_size)
    seq_len = seq_len or _default_length(sources, model.max_length, trained_length)
    width = min(seq_len, _rounded(max(source.corpus.token_count for source in sources)))
    parts = [_rows(source, width) for source in sources]
    text_bytes = None
    if assets.get("tokenizer.json"):
        encoder = Encoder(assets)
        text_bytes = sum(scored_bytes(source, encoder, config.columns) for source in sources)
    files = [str(file) for source in sources for file in source.files or [source.corpus.name]]
    return ScoredData(parts, seq_len, width, text_bytes, files)


def _assets(config: DataConfig, own: Assets, vocab_size: int) -> Assets:
    if config.tokenizer or own.get("tokenizer.json") or 256 < vocab_size <= BYTE_VOCAB_SIZE:
        return choose_assets(config, own, vocab_size)
    require(
        config.chat_template is None
        and all(indexed_prefix(p) or p.endswith(RECORD_SUFFIX) for p in config.paths),
        "the model has no tokenizer, so it can score only token files; name one with --tokenizer",
    )
    return own


def _sources(
    config: DataConfig, names: Sequence[str], assets: Assets, vocab_size: int
) -> list[DataSource]:
    """One for each path, so that text and chats can be scored together."""
    if config.eod_id is not None and config.eod_id >= vocab_size:
        raise InputError(f"--eod-id ({config.eod_id}) must be below vocab_size ({vocab_size})")
    opener = SourceOpener(
        config, assets, vocab_size, cache_dir=None, started=datetime.datetime.now(), exclude=()
    )
    # A shell's `corpus/*` names both files of a pair, and its record.
    names = [name for name in names if not name.endswith(RECORD_SUFFIX)] or names
    distinct = {real_path(indexed_prefix(name) or local_path(name)): name for name in names}
    sources = [s for name in distinct.values() for s, _ in opener.open([name], held_out=True)]
    check_columns(config.columns, [file for source in sources for file in source.files])
    for source in sources:
        corpus = source.corpus
        require(
            not isinstance(source, Instructions),
            f"{corpus.name} is one of MindSpeed's instruction files, which are only for training; "
            "name the chats that it was made from",
        )
        require(corpus.token_count > 1, f"{corpus.name} has too few tokens; a score needs two")
        corpus.require_in_vocabulary(corpus.tokens, vocab_size)
    return sources


def _rounded(length: int) -> int:
    return -(-length // _LENGTH_STEP) * _LENGTH_STEP


def _default_length(sources: Sequence[DataSource], limit: int | None, trained: int | None) -> int:
    def needed(source: DataSource) -> int:
        if source.corpus.loss_mask is None:
            return trained or _TEXT_LENGTH
        return min(_rounded(int(source.corpus.lengths.max())), _LONGEST_CHAT)

    length = max(map(needed, sources))
    return min(length, limit or length)


def _rows(source: DataSource, length: int) -> TextRows | WholeChatRows:
    corpus = source.corpus
    if corpus.loss_mask is None:
        return TextRows(source, length)
    if long := int((corpus.lengths > length + 1).sum()):
        notice(
            f"{corpus.name}: {long} of {len(corpus)} conversations are longer than {length} "
            "tokens, so their later answers are scored without their beginning; "
            f"--seq-len {corpus.lengths.max() - 1} holds them all"
        )
    rows = WholeChatRows(corpus, length)
    require(len(rows), f"{corpus.name} has no answer to score; name data that has some")
    return rows
