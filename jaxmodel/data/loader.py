"""Grain datasets of samples, and batches of them that are read ahead of the step."""

import dataclasses
import datetime
import functools
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import grain
import numpy as np

from jaxmodel.config.data import DataConfig, InstructionConfig
from jaxmodel.data.blend import Blend, samples_covering, samples_needed
from jaxmodel.data.chat.packing import ChatRows
from jaxmodel.data.instruction_order import EpochOrder, with_group_means
from jaxmodel.data.instructions import InstructionRows, Instructions
from jaxmodel.data.rows import Example, Row, to_example
from jaxmodel.data.shuffles import MAX_ORDER_ENTRIES, require_order_fits
from jaxmodel.data.source import DataSource
from jaxmodel.data.sources import Splits, open_data
from jaxmodel.data.windows import Windows
from jaxmodel.formats.stored import Assets
from jaxmodel.support.errors import InputError
from jaxmodel.support.files import PathLike, local_path

_BATCHES_AHEAD = 4


@dataclasses.dataclass(frozen=True)
class Data:
    """A run's samples. Sample `i` depends only on `i`, so the number consumed is enough to resume.

    Attributes:
        assets: The tokenizer, to be saved with the model. It is empty if none is known.
        fingerprint: It changes with the tokens, the split and the packing, but not with paths.
        corrections: Changes since run format 1 that alter the samples read from these files.
    """

    train: grain.MapDataset[Example]
    valid: grain.MapDataset[Example] | None
    assets: Assets
    fingerprint: str
    corrections: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class _Sampler:
    config: DataConfig
    seq_len: int
    vocab_size: int
    seed: int
    cache_dir: Path | None
    # By the source's identity. `Samples` keeps the sources alive.
    _padded: dict[int, tuple[grain.MapDataset[Row], int]] = dataclasses.field(default_factory=dict)

    def epoch(self, sources: Sequence[DataSource], purpose: str) -> float:
        """See `Samples.epoch`."""
        self.require_tokens(sources, purpose)
        sizes = [
            self.epochs(source, None)[1]
            if source.is_padded
            else max(source.corpus.token_count - 1, 1) / self.seq_len
            for source in sources
        ]
        if len(sources) == 1:
            return sizes[0]
        if weights := [source.weight for source in sources if source.weight is not None]:
            return samples_covering(weights, [math.ceil(size) for size in sizes])
        return max(sum(map(math.floor, sizes)), 1)  # This blend repeats only whole samples.

    def epochs(self, source: DataSource, planned: int | None) -> tuple[grain.MapDataset[Row], int]:
        """One source's rows, repeated endlessly, and how many make up its planned epochs."""
        if self.config.instructions or source.is_padded:
            if id(source) not in self._padded:
                self._padded[id(source)] = self.padded_epochs(source)
            return self._padded[id(source)]
        windows = Windows(
            source.corpus,
            seq_len=self.seq_len,
            planned=planned or 0,
            seed=self.seed,
            vocab_size=self.vocab_size,
            eod_id=source.eod_id,
            mask_eod_loss=self.config.mask_eod_loss,
            cache_dir=self.cache_dir,
        )
        if planned:
            return grain.MapDataset.range(sys.maxsize).map(windows.__getitem__), len(windows)
        if not len(windows):
            raise InputError(
                f"{source.corpus.name}: a part of {source.corpus.token_count} tokens does not "
                f"fill one sample of {self.seq_len}; give each path a weight, so it repeats"
            )
        return grain.MapDataset.source(windows).repeat(), len(windows)

    def padded_epochs(self, source: DataSource) -> tuple[grain.MapDataset[Row], int]:
        if self.config.instructions or isinstance(source, Instructions):
            return self.instruction_epochs(source)
        chats = self.chat_rows(source, self.seed)
        return grain.MapDataset.source(chats).shuffle(self.seed).repeat(), len(chats)

    def chat_rows(self, source: DataSource, seed: int | None) -> ChatRows:
        return ChatRows(source.corpus, seq_len=self.seq_len, seed=seed, pack=self.config.pack)

    def instruction_epochs(self, source: DataSource) -> tuple[grain.MapDataset[Row], int]:
        """`epochs`, in MindSpeed's order."""
        config = self.config.instructions or InstructionConfig()
        rows: InstructionRows | ChatRows
        if isinstance(source, Instructions):
            rows = InstructionRows(source, config, seq_len=self.seq_len, vocab_size=self.vocab_size)
        elif source.is_padded:
            rows = self.chat_rows(source, self.seed if config.shuffle else None)
        else:
            raise InputError(
                f"{source.corpus.name} is not instruction data; name chats, or the part of "
                "MindSpeed's file names before _packed_, or drop --is-instruction-dataset"
            )
        if not len(rows):
            raise InputError(f"{source.corpus.name}: the split leaves a part empty; change --split")
        order = EpochOrder(len(rows), config, self.seed)
        return grain.MapDataset.range(sys.maxsize).map(lambda i: rows[order[i]]), order.epoch

    def blend(
        self, sources: Sequence[DataSource], samples: int, planned: int
    ) -> grain.MapDataset[Row]:
        weights = [source.weight for source in sources if source.weight is not None]
        plans = samples_needed(weights, planned) if weights else [None] * len(sources)
        parts, sizes = zip(*map(self.epochs, sources, plans), strict=True)
        order = grain.MapDataset.source(Blend(weights or sizes, samples))
        return order.map(lambda choice: parts[choice[0]][choice[1]])

    def require_tokens(self, sources: Sequence[DataSource], purpose: str) -> None:
        for source in sources:
            if not source.corpus.token_count:
                raise InputError(
                    f"{source.corpus.name} has too few sequences for the split "
                    f"{self.config.split}, which leaves none for {purpose}; give it a larger "
                    "share with --split, or with split under [data]"
                )

    def dataset(
        self, sources: Sequence[DataSource], samples: int, planned: int, purpose: str
    ) -> grain.MapDataset[Example]:
        if not 0 < samples <= MAX_ORDER_ENTRIES:
            raise InputError(
                f"{purpose} takes 1 to {MAX_ORDER_ENTRIES} samples, not {samples}; "
                "change the steps or the batch size"
            )
        self.require_tokens(sources, purpose)
        instructions = self.config.instructions
        group = instructions.mean_over if instructions and purpose == "training" else None
        if len(sources) == 1:
            rows = self.epochs(sources[0], planned)[0]
        else:
            rows = self.blend(sources, samples + (group or 0), planned)
        if group:
            rows = grain.MapDataset.range(samples).map(with_group_means(rows.__getitem__, group))
        masked = any(source.is_padded for source in sources)
        return rows[:samples].map(functools.partial(to_example, config=self.config, masked=masked))


def load_data(
    config: DataConfig,
    *,
    seq_len: int,
    vocab_size: int,
    seed: int = 0,
    train_samples: int,
    valid_samples: int = 0,
    assets: Assets | None = None,
    cache_dir: PathLike | None = None,
    planned_samples: int | None = None,
    started: datetime.datetime | None = None,
    exclude: Sequence[PathLike] = (),
) -> Data:
    """Open a run's data, and put it in Megatron's order.

    Args:
        vocab_size: The model's. A token id beyond it is an error.
        train_samples: The length of `.train`: steps times the global batch size.
        valid_samples: The length of `.valid`, which is None for 0 or where the split has no share.
        assets: The initial model's tokenizer, used unless `config` names one.
        cache_dir: A local folder that keeps tokenized text and large orders for the next start.
        planned_samples: The `train_samples` of a run's first start. Megatron's order depends on
            it, so with this a longer run keeps that order, and new epochs follow.
        started: The current time for chat templates; now by default.
        exclude: Folders that the run writes to, which are skipped inside a data folder.
    """
    planned = train_samples if planned_samples is None else planned_samples
    require_order_fits(config, seq_len=seq_len, samples=planned)
    opened = open_samples(
        config,
        seq_len=seq_len,
        vocab_size=vocab_size,
        seed=seed,
        validate=valid_samples > 0,
        assets=assets,
        cache_dir=cache_dir,
        started=started,
        exclude=exclude,
    )
    return opened.ordered(train_samples, valid_samples, planned)


@dataclasses.dataclass(frozen=True)
class Samples:
    """Data that is tokenized and split, before a run's length puts it in order."""

    splits: Splits
    _sampler: _Sampler

    @functools.cached_property
    def epoch(self) -> float:
        """The samples in one pass over the training data.

        With weights, a pass lasts until every source has been read whole, and the others repeat.
        """
        return self._sampler.epoch(self.splits.train, "training")

    def validation_samples(self, steps: int, batch_size: int) -> int:
        """Those of `steps` batches, or of as few as read every held-out chat once.

        Text and MindSpeed's instruction data keep Megatron's count, on which their order depends.
        """
        sources, sampler = self.splits.valid, self._sampler
        if sources and all(x.is_padded for x in sources) and not sampler.config.instructions:
            steps = min(steps, math.ceil(sampler.epoch(sources, "validation") / batch_size))
        return steps * batch_size

    def ordered(self, train_samples: int, valid_samples: int, planned: int) -> Data:
        """See `load_data`."""
        splits, sampler = self.splits, self._sampler
        require_order_fits(sampler.config, seq_len=sampler.seq_len, samples=planned)
        train, valid = sampler.dataset(splits.train, train_samples, planned, "training"), None
        if splits.valid:
            valid = sampler.dataset(splits.valid, valid_samples, valid_samples, "validation")
        return Data(train, valid, splits.assets, splits.fingerprint, splits.corrections)


def open_samples(
    config: DataConfig,
    *,
    seq_len: int,
    vocab_size: int,
    seed: int,
    validate: bool,
    assets: Assets | None,
    cache_dir: PathLike | None,
    started: datetime.datetime | None = None,
    exclude: Sequence[PathLike] = (),
) -> Samples:
    """The first half of `load_data`, for a run whose length depends on its data."""
    splits = open_data(
        config,
        assets or Assets(),
        vocab_size,
        validate=validate,
        cache_dir=cache_dir,
        started=started,
        exclude=exclude,
    )
    cache = None if cache_dir is None else local_path(cache_dir)
    return Samples(splits, _Sampler(config, seq_len, vocab_size, seed, cache))


def batches(
    dataset: grain.MapDataset[Example],
    *,
    batch_size: int,
    start_step: int = 0,
    start_sample: int = 0,
    rows: Sequence[int] | np.ndarray | None = None,
) -> Iterator[Example]:
    """Whole batches from `start_step` (counted from 0), read a few steps ahead in a thread.

    Args:
        batch_size: The global batch. Step `s` is samples `start_sample + s * batch_size` onward.
        start_sample: How many samples were consumed before, at any batch size.
        rows: The rows of each global batch that this host needs. No others are read.
    """
    wanted = range(batch_size) if rows is None else [int(row) for row in rows]
    if (
        not wanted
        or min(start_step, start_sample) < 0
        or not all(0 <= row < batch_size for row in wanted)
    ):
        raise InputError(
            f"rows must be some of 0 to batch_size - 1 ({batch_size - 1}), "
            f"and start_step ({start_step}) and start_sample ({start_sample}) at least 0"
        )

    def read(step: int) -> Example:
        examples = [dataset[start_sample + step * batch_size + row] for row in wanted]
        return {key: np.stack([example[key] for example in examples]) for key in examples[0]}

    steps = grain.MapDataset.range(max(len(dataset) - start_sample, 0) // batch_size)[start_step:]
    options = grain.ReadOptions(num_threads=2, prefetch_buffer_size=_BATCHES_AHEAD)
    return iter(steps.map(read).to_iter_dataset(options))
