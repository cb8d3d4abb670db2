"""The order in which MindSpeed trains on instructions, and how much each of them counts."""

import functools
import threading
from collections.abc import Callable

import numpy as np

from jaxmodel.config.data import InstructionConfig
from jaxmodel.data.rows import Row

_BLOCK_SAMPLES = 1 << 14
_BLOCKS_KEPT = 2


class EpochOrder:
    """`order[i]` is the row of sample `i`. One generator shuffles each epoch in turn, endlessly.

    Attributes:
        epoch: The samples in an epoch.
    """

    def __init__(self, rows: int, config: InstructionConfig, seed: int) -> None:
        self.epoch = rows + -rows % config.epoch_multiple
        self._rows, self._shuffle = rows, config.shuffle
        self._epochs_in_block = -(-_BLOCK_SAMPLES // self.epoch)
        self._random = np.random.RandomState(seed)
        self._states = [self._random.get_state()]  # The generator's, at the start of each block.
        self._block = functools.lru_cache(_BLOCKS_KEPT)(self._shuffled)
        self._lock = threading.Lock()

    def __getitem__(self, index: int) -> int:
        if not self._shuffle:
            return index % self.epoch % self._rows
        number, offset = divmod(index, self._epochs_in_block * self.epoch)
        with self._lock:
            for earlier in range(len(self._states) - 1, number):
                self._shuffled(earlier)
            return int(self._block(number)[offset]) % self._rows

    def _shuffled(self, number: int) -> np.ndarray:
        self._random.set_state(self._states[number])
        epochs = [self._random.permutation(self.epoch) for _ in range(self._epochs_in_block)]
        if number + 1 == len(self._states):
            self._states.append(self._random.get_state())
        return np.concatenate(epochs)


def with_group_means(read: Callable[[int], Row], size: int) -> Callable[[int], Row]:
    """Reads rows whose weights sum to 1 over each `size` consecutive ones.

    A batch's weighted mean is then the mean of its groups' means.
    """

    @functools.lru_cache(64)
    def total(group: int) -> float:
        return sum(float(read(group * size + row).weights.sum()) for row in range(size))

    def weighted(index: int) -> Row:
        row = read(index)
        return row._replace(weights=row.weights / (total(index // size) or 1))

    return weighted
