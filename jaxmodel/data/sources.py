"""The paths of a `DataConfig`, opened as corpora and split."""

import dataclasses
import datetime
import functools
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from jaxmodel.config.presets import BYTE_VOCAB_SIZE
from jaxmodel.config.training import DataConfig
from jaxmodel.data.blend import parse_blend
from jaxmodel.data.corpus import Corpus, split_points
from jaxmodel.data.documents import find_files, label
from jaxmodel.data.encoding import tokenized
from jaxmodel.data.indexed import bare_prefix, pair, read_indexed
from jaxmodel.errors import InputError, notice
from jaxmodel.files import PathLike, is_remote, local_path
from jaxmodel.formats.retokenizing import with_tokenizer
from jaxmodel.formats.stored import Assets
from jaxmodel.formats.tokenizer import Tokenizer, byte_assets, load_assets


@dataclasses.dataclass(frozen=True)
class Source:
    """A corpus and how it is used.

    Attributes:
        weight: Its share of a blend, if the user gave one.
        indexed: It came as a `.bin/.idx` pair, so Megatron's rules hold to the letter.
        eod_id: The token that ends its documents. None: its index ends them.
    """

    corpus: Corpus
    weight: float | None
    indexed: bool
    eod_id: int | None = None

    def split(self, shares: Sequence[float]) -> tuple["Source", "Source"]:
        """The training part and the validation part."""
        corpus = self.corpus
        if self.indexed or corpus.answers is not None:
            cut = corpus.sequences
            train, valid = split_points(len(corpus), shares, at_least=0 if self.indexed else 1)
        else:
            # Text may be a single document, or a few of very unequal length: split it by tokens.
            cut = corpus.span
            train, valid = split_points(corpus.token_count, shares, at_least=2)
        return (
            dataclasses.replace(self, corpus=cut(0, train)),
            dataclasses.replace(self, corpus=cut(train, valid)),
        )

    def digest(self) -> str:
        corpus = self.corpus
        digest = hashlib.sha256(f"{corpus.digest()} {self.weight} {self.eod_id}".encode())
        if not self.indexed:  # It was all read a moment ago, so it is small enough to hash whole.
            digest.update(corpus.tokens.data)
        if corpus.answers is not None:
            digest.update(corpus.answers.data)
        return digest.hexdigest()


def _indexed_prefix(name: str) -> Path | None:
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
    """The tokenizer: the config's, else the initial model's, else bytes where that can be meant."""
    if config.tokenizer is not None:
        return with_tokenizer(initial, load_assets(config.tokenizer))
    if _has_tokenizer(initial):
        return initial
    names = parse_blend(config.paths)[0] + parse_blend(config.valid_paths)[0]
    if not 256 < vocab_size <= BYTE_VOCAB_SIZE and all(map(_indexed_prefix, names)):
        return initial  # Token files do not say which tokenizer wrote them.
    if vocab_size > BYTE_VOCAB_SIZE:
        notice(
            f"no tokenizer is known, so text is read as bytes, which use 257 of the model's "
            f"{vocab_size} tokens; name its tokenizer, or 'bytes'"
        )
    return with_tokenizer(initial, byte_assets())


def open_sources(
    words: Sequence[str],
    *,
    assets: Assets,
    eod_id: int | None,
    vocab_size: int,
    cache_dir: Path | None,
    exclude: Sequence[PathLike],
) -> list[Source]:
    """A source for each weight or prefix. Text that has no weights is joined into one."""
    names, weights = parse_blend(words)
    tokenizer = Tokenizer(assets) if _has_tokenizer(assets) else None

    def from_text(names: Sequence[str], weight: float | None) -> Source:
        files = find_files(names, exclude=exclude)
        if tokenizer is not None and tokenizer.vocab_size > vocab_size:
            raise InputError(
                f"the tokenizer has {tokenizer.vocab_size} tokens and the model only {vocab_size}; "
                "raise vocab_size, or choose another tokenizer"
            )
        corpus = tokenized(files, label(names), assets, eod_id=eod_id, cache_dir=cache_dir)
        return Source(corpus, weight, indexed=False)

    sources, texts = [], []
    for number, name in enumerate(names):
        weight = weights[number] if weights else None
        if prefix := _indexed_prefix(name):
            corpus = read_indexed(prefix)
            for probe in corpus.probes():
                corpus.require_in_vocabulary(probe, vocab_size)
            end = tokenizer.eos_id if eod_id is None and tokenizer is not None else eod_id
            sources.append(Source(corpus, weight, indexed=True, eod_id=end))
        elif weights:
            sources.append(from_text([name], weight))
        else:
            texts.append(name)
    return [*sources, from_text(texts, None)] if texts else sources


@dataclasses.dataclass(frozen=True)
class Splits:
    """All that a `DataConfig` names, before it is put in order.

    Attributes:
        fingerprint: It changes with the tokens, the split and the packing, but not with paths.
        corrections: Why a run folder of version 1 may have read other samples from these files.
    """

    train: list[Source]
    valid: list[Source]
    assets: Assets
    fingerprint: str
    corrections: tuple[str, ...] = ()


def open_data(
    config: DataConfig,
    assets: Assets,
    vocab_size: int,
    *,
    validate: bool,
    cache_dir: PathLike | None,
    started: datetime.datetime | None = None,
    exclude: Sequence[PathLike] = (),
) -> Splits:
    """Open and split a run's data.

    Args:
        started: The time that chat templates are told it is.
        exclude: Folders that the run writes to, which are no data even inside a data folder.
    """
    if not config.paths:
        raise InputError("no data was named; pass --data, or set paths under [data]")
    if config.eod_id is not None and config.eod_id >= vocab_size:
        raise InputError(f"eod_id ({config.eod_id}) must be below vocab_size ({vocab_size})")
    if cache_dir is not None and is_remote(cache_dir):
        raise InputError(f"the data cache {cache_dir} must be on a local or mounted disk")
    assets = choose_assets(config, assets, vocab_size)
    open_all = functools.partial(
        open_sources,
        assets=assets,
        eod_id=config.eod_id,
        vocab_size=vocab_size,
        cache_dir=None if cache_dir is None else local_path(cache_dir),
        exclude=exclude,
    )
    sources = open_all(config.paths)
    shares = (1, 0, 0) if config.valid_paths else config.split
    parts = [source.split(shares) for source in sources]
    train, valid = [part for part, _ in parts], [part for _, part in parts if shares[1]]
    if config.valid_paths:
        valid = open_all(config.valid_paths)
    elif validate:
        valid = [part for part in valid if _can_validate(part)]

    packing = (config.reset_attention, config.reset_positions, config.mask_eod_loss)
    identity = [source.digest() for source in sources], [p.corpus.token_count for p in train]
    fingerprint = hashlib.sha256(f"{identity} {packing}".encode()).hexdigest()[:32]
    return Splits(train, valid if validate else [], assets, fingerprint)


def _can_validate(part: Source) -> bool:
    """Text too short to share is only trained on. For token files, that is an error later."""
    if part.indexed or len(part.corpus):
        return True
    notice(f"{part.corpus.name} is too short to hold any of it out for validation")
    return False
