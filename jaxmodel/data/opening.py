"""From paths to sources: which tokenizer applies, and what each path holds."""

import datetime
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jaxmodel.config.data import DataConfig
from jaxmodel.config.presets import BYTE_VOCAB_SIZE
from jaxmodel.data.blend import parse_blend
from jaxmodel.data.encoding import tokenized
from jaxmodel.data.indexed import bare_prefix, pair, read_indexed
from jaxmodel.data.instructions import instruction_prefix, open_instructions
from jaxmodel.data.listing import label, list_files
from jaxmodel.data.source import DataSource
from jaxmodel.data.token_record import RECORD_SUFFIX, TokenRecord, read_record
from jaxmodel.formats.encoder import Encoder
from jaxmodel.formats.retemplating import with_chat_template
from jaxmodel.formats.retokenizing import with_tokenizer
from jaxmodel.formats.stored import Assets
from jaxmodel.formats.tokenizer import byte_assets, load_assets
from jaxmodel.support.errors import InputError, notice
from jaxmodel.support.files import PathLike, local_path


def indexed_prefix(name: str) -> Path | None:
    """The `.bin/.idx` prefix that `name` means. A whole pair wins over a file of that name."""
    path = local_path(name)
    for prefix in (path, bare_prefix(path)):
        found = sum(os.path.isfile(file) for file in pair(prefix))
        if found == 2 or (found and (prefix != path or not os.path.exists(path))):
            return prefix
    return None


def _has_tokenizer(assets: Assets) -> bool:
    return assets.get("tokenizer.json") is not None


def choose_assets(config: DataConfig, initial: Assets, vocab_size: int) -> Assets:
    """The tokenizer, with the config's chat template if it names one."""
    assets = _choose_tokenizer(config, initial, vocab_size)
    if config.chat_template is None:
        return assets
    return with_chat_template(assets, config.chat_template)


def _choose_tokenizer(config: DataConfig, initial: Assets, vocab_size: int) -> Assets:
    """The config's, else the initial model's, else the byte tokenizer if it fits."""
    if config.tokenizer is not None:
        return with_tokenizer(initial, load_assets(config.tokenizer))
    if _has_tokenizer(initial):
        return initial
    names = parse_blend(config.paths)[0] + parse_blend(config.valid_paths)[0]
    names = [name for name in names if not name.endswith(RECORD_SUFFIX)]
    prefixes = [indexed_prefix(name) or instruction_prefix(name) for name in names]
    records = [record for prefix in prefixes if prefix and (record := read_record(prefix))]
    are_bytes = any(record.is_bytewise for record in records)
    if all(prefixes) and not are_bytes and (records or not 256 < vocab_size <= BYTE_VOCAB_SIZE):
        if records:
            name = records[0].tokenizer
            notice(f"the model is saved without a tokenizer; to keep one, add --tokenizer {name}")
        return initial
    if vocab_size > BYTE_VOCAB_SIZE:
        cause = (
            "no tokenizer is known, so text {} read as bytes, which use 257 of the model's "
            f"{vocab_size} tokens; name its tokenizer, or 'bytes'"
        )
        if initial.files:  # The model was trained, and not on bytes.
            raise InputError(cause.format("would be"))
        notice(cause.format("is"))
    return with_tokenizer(initial, byte_assets())


class OpenedSource(NamedTuple):
    """A source, and the validation files that came with it."""

    source: DataSource
    valid: DataSource | None = None


class SourceOpener:
    """Opens paths with one tokenizer, and collects the `corrections` that apply to them."""

    def __init__(
        self,
        config: DataConfig,
        assets: Assets,
        vocab_size: int,
        *,
        cache_dir: Path | None,
        started: datetime.datetime,
        exclude: Sequence[PathLike],
    ) -> None:
        self._config, self._vocab_size = config, vocab_size
        self._cache_dir, self._started = cache_dir, started
        self._exclude = [*exclude, *filter(None, [cache_dir])]
        self._encoder = Encoder(assets) if _has_tokenizer(assets) else None
        self._records: dict[Path, TokenRecord] = {}
        known = self._encoder.eos_id if self._encoder else None
        self.eod_id = known if config.eod_id is None else config.eod_id
        self.corrections: list[str] = []
        if self._encoder and self._encoder.has_overrides:
            self.corrections.append("the tokens that a tokenizer's settings list now count")

    def open(self, words: Sequence[str], *, held_out: bool) -> list[OpenedSource]:
        """A source for each weight or prefix. Text that has no weights is joined into one."""
        names, weights = parse_blend(words)
        opened, texts = [], []
        for number, name in enumerate(names):
            weight = weights[number] if weights else None
            prefix = indexed_prefix(name)
            if (self._config.instructions or not prefix) and instruction_prefix(name):
                files = open_instructions(
                    name, weight, eod_id=self.eod_id, vocab_size=self._vocab_size
                )
                opened.append(OpenedSource(files))
            elif prefix:
                opened.append(OpenedSource(self._token_files(prefix, weight)))
            elif weights:
                opened.append(self._text([name], weight, held_out))
            elif not name.endswith(RECORD_SUFFIX):  # A shell's `corpus/*` names the records too.
                texts.append(name)
        if names and not opened and not texts:
            raise InputError(f"{names[0]} holds no tokens; leave out {RECORD_SUFFIX}")
        return [*opened, self._text(texts, None, held_out)] if texts else opened

    def _token_files(self, prefix: Path, weight: float | None) -> DataSource:
        corpus, record, eod_id = read_indexed(prefix), read_record(prefix), self.eod_id
        if record:
            record.require_describes(prefix, corpus)
            self._require_same_tokenizer(prefix, record)
            if self._config.eod_id is None and record.eod_id != eod_id:
                eod_id = record.eod_id
                self.corrections.append("token files now say which token ends their documents")
        for ids in corpus.token_slices():
            corpus.require_in_vocabulary(ids, self._vocab_size)
        return DataSource(
            corpus, weight, indexed=True, eod_id=eod_id, has_record=record is not None
        )

    def _require_same_tokenizer(self, prefix: Path, record: TokenRecord) -> None:
        if self._encoder:
            record.require_tokenizer(prefix, self._encoder)
        for other, earlier in self._records.items():
            if earlier.vocabulary != record.vocabulary:
                raise InputError(
                    f"{other} was tokenized with {earlier.tokenizer!r} and {prefix} with "
                    f"{record.tokenizer!r}; run jaxmodel tokenize with one --tokenizer for both"
                )
        self._records[prefix] = record

    def _text(self, names: Sequence[str], weight: float | None, held_out: bool) -> OpenedSource:
        listing = list_files(names, exclude=self._exclude, held_out=held_out)
        files, name = listing.files, label(names)
        if not held_out:
            self.corrections += listing.corrections
        if self._config.valid_paths or not self._config.split[1]:
            return OpenedSource(self._tokenized(files, name, weight))
        if listing.valid:
            valid = self._tokenized(listing.valid, label(listing.valid), weight)
            return OpenedSource(self._tokenized(files, name, weight), valid)
        return OpenedSource(self._tokenized(self._deduplicated(files), name, weight))

    def _deduplicated(self, files: Sequence[Path]) -> list[Path]:
        """A file that is named twice could fall on both sides of the split."""
        firsts: dict[tuple[int, int], Path] = {}
        for path, status in zip(files, map(Path.stat, files), strict=True):
            firsts.setdefault((status.st_dev, status.st_ino), path)
        if extra := len(files) - len(firsts):
            notice(f"{extra} data file(s) are named twice and read once; a weight repeats data")
            self.corrections.append("a file that is named twice is now read once")
        return list(firsts.values())

    def _tokenized(self, files: Sequence[Path], name: str, weight: float | None) -> DataSource:
        assert self._encoder is not None
        if self._encoder.stored_size > self._vocab_size:
            raise InputError(
                f"the tokenizer has {self._encoder.stored_size} tokens and the model only "
                f"{self._vocab_size}; raise vocab_size, or choose another tokenizer"
            )
        corpus, conversations = tokenized(
            files,
            name,
            self._encoder,
            eod_id=self._config.eod_id,
            cache_dir=self._cache_dir,
            started=self._started,
            columns=self._config.columns,
        )
        # Settings often add a token, such as one for padding, that the model has no row for.
        if self._encoder.vocab_size > self._vocab_size:
            corpus.require_in_vocabulary(corpus.tokens, self._vocab_size)
        return DataSource(
            corpus, weight, indexed=False, conversations=conversations, files=tuple(files)
        )
