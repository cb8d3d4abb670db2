"""The paths of a `DataConfig`, opened and split, with validation data kept out of training."""

import dataclasses
import datetime
import hashlib
from collections.abc import Collection, Sequence

from jaxmodel.config.data import DataConfig
from jaxmodel.data import overlap
from jaxmodel.data.blend import parse_blend
from jaxmodel.data.documents import check_columns
from jaxmodel.data.listing import label
from jaxmodel.data.opening import SourceOpener, choose_assets
from jaxmodel.data.source import DataSource
from jaxmodel.formats.stored import Assets
from jaxmodel.support.errors import InputError, notice
from jaxmodel.support.files import PathLike, is_remote, local_path


def _without_validation_documents(
    source: DataSource, valid: Sequence[DataSource], ends: Collection[int]
) -> DataSource:
    """The source without the documents that are validated on."""
    for other in valid:
        corpus, held_out = source.corpus, other.corpus
        largest_pair = max(len(part.corpus) if part.indexed else 0 for part in (source, other))
        if largest_pair > overlap.MAX_COMPARED:
            if overlap.one_contains_the_other(corpus, held_out, ends):
                raise InputError(
                    f"{corpus.name} and the validation data {held_out.name} share documents; "
                    "tokenize them apart, or let the split hold out validation data"
                )
        elif len(repeated := overlap.repeated(corpus, held_out, ends)):
            notice(
                f"{corpus.name}: {len(repeated)} of {len(corpus)} documents are also in "
                f"{held_out.name}, which is for validation, so they are not trained on"
            )
            source = source.without(repeated)
    return source


@dataclasses.dataclass(frozen=True)
class Splits:
    """The training and validation sources of a `DataConfig`, before shuffling.

    Attributes:
        fingerprint: It changes with the tokens, the split and the packing, but not with paths.
        corrections: Changes since run format 1 that alter the samples read from these files.
    """

    train: list[DataSource]
    valid: list[DataSource]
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
        started: The current time for chat templates.
        exclude: Folders that the run writes to, which are skipped inside a data folder.
    """
    if not config.paths:
        raise InputError("no data was named; pass --data, or set paths under [data]")
    if config.eod_id is not None and config.eod_id >= vocab_size:
        raise InputError(f"eod_id ({config.eod_id}) must be below vocab_size ({vocab_size})")
    if cache_dir is not None and is_remote(cache_dir):
        raise InputError(f"the data cache {cache_dir} must be on a local or mounted disk")
    assets = choose_assets(config, assets, vocab_size)
    opener = SourceOpener(
        config,
        assets,
        vocab_size,
        cache_dir=None if cache_dir is None else local_path(cache_dir),
        started=started or datetime.datetime.now(),
        exclude=exclude,
    )
    opened = opener.open(config.paths, held_out=False)
    given = [source for source, _ in opener.open(config.valid_paths, held_out=True)]
    files = [path for source in (*given, *(s for s, _ in opened)) for path in source.files]
    check_columns(config.columns, files)
    held_out = given + [own_valid for _, own_valid in opened if own_valid]
    eod_ids = {opener.eod_id, *(s.eod_id for s in held_out), *(s.eod_id for s, _ in opened)}
    ends = [eod_id for eod_id in eod_ids if eod_id is not None]

    corrections = opener.corrections
    sources, train, valid = [], [], given
    for whole, own_valid in opened:
        source = _without_validation_documents(whole, held_out, ends)
        if source is not whole:
            corrections.append("documents that are validated on are no longer trained on")
            if not len(source.corpus):
                continue
        shares = (1, 0, 0) if config.valid_paths or own_valid else config.split
        first, second = source.split(shares)
        sources.append(source)
        train.append(first)
        if own_valid or (validate and shares[1] and _can_validate(second)):
            valid.append(own_valid or second)
        if source.conversations is not None:
            corrections.append("chats now get loss on what the model would generate")
        if source.indexed and source.splits_by_tokens(shares):
            corrections.append("token files with few documents are now split by tokens")
    if not train:
        raise InputError(
            f"all of {label(parse_blend(config.paths)[0])} is validation data too; name other "
            "validation data, or none, so that the split holds some out"
        )

    packing: tuple = (config.reset_attention, config.reset_positions, config.mask_eod_loss)
    packing += (config.segment_length,) if config.segment_length else ()
    packing += () if config.pack else ("unpacked",)
    packing += tuple(config.instructions.to_dict().values()) if config.instructions else ()
    identity = [source.digest() for source in sources], [p.corpus.token_count for p in train]
    fingerprint = hashlib.sha256(f"{identity} {packing}".encode()).hexdigest()[:32]
    reasons = tuple(dict.fromkeys(corrections))
    return Splits(train, valid if validate else [], assets, fingerprint, reasons)


def _can_validate(part: DataSource) -> bool:
    """Data too short to split is only trained on. For Megatron's files, that is an error later."""
    if (part.indexed and not part.has_record) or len(part.corpus):
        return True
    notice(f"{part.corpus.name} is too short to hold any of it out for validation")
    return False
