"""One row of a batch, and the arrays that keep its documents apart."""

from typing import NamedTuple

import numpy as np

from jaxmodel.config.data import DataConfig

Example = dict[str, np.ndarray]


class Row(NamedTuple):
    """Arrays of the sequence length. `ends` is true at the last input of each document.

    The last `padding` positions hold no token.
    """

    tokens: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    ends: np.ndarray
    padding: int = 0


def to_example(row: Row, config: DataConfig, *, masked: bool = False) -> Example:
    """The row under the keys that `jaxmodel.loss` reads.

    `masked` adds the "mask" that hides padding from the routers. A batch needs it in every row if
    any source `is_padded`.
    """
    example: Example = {
        "tokens": row.tokens.astype(np.int32),
        "targets": row.targets.astype(np.int32),
        "weights": row.weights.astype(np.float32),
    }
    starts = np.concatenate([[False], row.ends[:-1]])
    indices = np.arange(len(starts), dtype=np.int32)
    if masked:
        example["mask"] = indices < len(indices) - row.padding
    if config.segment_length:
        example["segment_ids"] = indices // config.segment_length
    elif config.reset_attention:
        example["segment_ids"] = np.cumsum(starts, dtype=np.int32)
    if config.reset_positions:
        example["positions"] = indices - np.maximum.accumulate(indices * starts)
    elif config.reset_attention:
        # Left to itself, the model would restart positions with each segment.
        example["positions"] = indices
    return example
