"""Grain datasets of samples, and batches of them that are read ahead of the step."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import grain
import numpy as np

from jaxmodel.config.training import DataConfig
from jaxmodel.data.blend import Blend, samples_needed
from jaxmodel.data.chat_rows import ChatRows
from jaxmodel.data.rows import Example, Row, to_example
from jaxmodel.data.sources import Source, open_data
from jaxmodel.data.windows import MAX_ORDER_ENTRIES, Windows
from jaxmodel.errors import InputError
from jaxmodel.files import PathLike
from jaxmodel.formats.stored import Assets

_BATCHES_AHEAD = 4


@dataclasses.dataclass(frozen=True)
class Data:
    """A run's samples. Sample `i` depends on nothing but `i`, so the step is the whole position.

    Attributes:
        assets: The tokenizer, to be saved with the model. It is empty if none is known.
        fingerprint: It changes with the tokens, the split and the packing, but not with paths.
    """

    train: grain.MapDataset[Example]
    valid: grain.MapDataset[Example] | None
    assets: Assets
    fingerprint: str


@dataclasses.dataclass(frozen=True)
class _Sampler:
    config: DataConfig
    seq_len: int
    vocab_size: int
    seed: int

    def epochs(self, source: Source, samples: int | None) -> grain.MapDataset[Row]:
        """One source's rows. Whoever reads past their end finds more epochs."""
        if source.corpus.answers is not None:
            chats = ChatRows(source.corpus, seq_len=self.seq_len, seed=self.seed)
            return grain.MapDataset.source(chats).shuffle(self.seed)
        windows = Windows(
            source.corpus,
            seq_len=self.seq_len,
            samples=samples,
            seed=self.seed,
            vocab_size=self.vocab_size,
            eod_id=source.eod_id,
            mask_eod_loss=self.config.mask_eod_loss,
        )
        return grain.MapDataset.source(windows)

    def blend(self, sources: Sequence[Source], samples: int) -> grain.MapDataset[Row]:
        if weights := [source.weight for source in sources if source.weight is not None]:
            parts = list(map(self.epochs, sources, samples_needed(weights, samples)))
        else:
            parts = [self.epochs(source, None) for source in sources]
            weights = [len(part) for part in parts]
        for source, part in zip(sources, parts, strict=True):
            if not len(part):
                raise InputError(
                    f"{source.corpus.name}: a part of {source.corpus.token_count} tokens does not "
                    f"fill one sample of {self.seq_len}; give each path a weight, so it repeats"
                )
        endless = [part.repeat() for part in parts]
        order = grain.MapDataset.source(Blend(weights, samples))
        return order.map(lambda choice: endless[choice[0]][choice[1]])

    def dataset(
        self, sources: Sequence[Source], samples: int, purpose: str
    ) -> grain.MapDataset[Example]:
        if not 0 < samples <= MAX_ORDER_ENTRIES:
            raise InputError(
                f"{purpose} takes 1 to {MAX_ORDER_ENTRIES} samples, not {samples}; "
                "change the steps or the batch size"
            )
        for source in sources:
            if not source.corpus.token_count:
                raise InputError(
                    f"{source.corpus.name} has too few sequences for the split "
                    f"{self.config.split}, which leaves none for {purpose}; change the split"
                )
        if len(sources) == 1:
            rows = self.epochs(sources[0], samples).repeat()[:samples]
        else:
            rows = self.blend(sources, samples)
        return rows.map(functools.partial(to_example, config=self.config))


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
) -> Data:
    """Open a run's data, and put it in Megatron's order.

    Args:
        vocab_size: The model's. A token id beyond it is an error.
        train_samples: The length of `.train`: steps times the global batch size.
        valid_samples: The length of `.valid`, which is None for 0 or where the split has no share.
        assets: The initial model's tokenizer, used unless `config` names one.
        cache_dir: A local folder that keeps tokenized text for the next start.
    """
    opened = open_data(
        config, assets or Assets(), vocab_size, validate=valid_samples > 0, cache_dir=cache_dir
    )
    sampler = _Sampler(config, seq_len, vocab_size, seed)
    return Data(
        sampler.dataset(opened.train, train_samples, "training"),
        sampler.dataset(opened.valid, valid_samples, "validation") if opened.valid else None,
        opened.assets,
        opened.fingerprint,
    )


def batches(
    dataset: grain.MapDataset[Example],
    *,
    batch_size: int,
    start_step: int = 0,
    rows: Sequence[int] | np.ndarray | None = None,
) -> Iterator[Example]:
    """Whole batches from `start_step` (counted from 0), read a few steps ahead in a thread.

    Args:
        batch_size: The global batch. Step `s` is samples `s * batch_size` onward.
        rows: The rows of each global batch that this host needs. No others are read.
    """
    wanted = range(batch_size) if rows is None else [int(row) for row in rows]
    if not wanted or start_step < 0 or not all(0 <= row < batch_size for row in wanted):
        raise InputError(
            f"rows must be some of 0 to batch_size - 1 ({batch_size - 1}), "
            f"and start_step ({start_step}) at least 0"
        )

    def read(step: int) -> Example:
        examples = [dataset[step * batch_size + row] for row in wanted]
        return {key: np.stack([example[key] for example in examples]) for key in examples[0]}

    steps = grain.MapDataset.range(len(dataset) // batch_size)[start_step:]
    options = grain.ReadOptions(num_threads=2, prefetch_buffer_size=_BATCHES_AHEAD)
    return iter(steps.map(read).to_iter_dataset(options))
