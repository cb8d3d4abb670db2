"""Perplexity."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from jaxmodel import console
from jaxmodel.errors import InputError
from torch_bridge.model import Model

DEFAULT_WINDOW = 2048
_PIECE = 512  # Tokens of a row that run at once, which bounds the memory of the logits.


class Score(NamedTuple):
    """`loss` is the mean cross-entropy in nats, over `tokens` predictions."""

    perplexity: float
    loss: float
    tokens: int


@torch.inference_mode()
def perplexity(
    model: Model,
    tokens: Sequence[int] | np.ndarray,
    *,
    window: int | None = None,
    stride: int | None = None,
    batch_size: int = 1,
) -> Score:
    """Score every token of one long sequence, except the first, exactly once.

    Args:
        window: The most tokens that a prediction sees: 2048 by default, or the model's limit if
            that is less.
        stride: How far each window moves on; by default, a whole window. With less, windows
            overlap, and each scores only what the one before did not.
    """
    ids = np.asarray(tokens)
    limit = model.config.max_length
    window = min(DEFAULT_WINDOW, limit or DEFAULT_WINDOW) if window is None else window
    stride = window if stride is None else stride
    _check(ids, window, stride, batch_size, model)
    count = len(ids) - 1
    window = min(window, count)
    starts = np.arange(0, count - window + stride, stride)
    total = 0.0
    for first in console.track(range(0, len(starts), batch_size), "scoring"):
        batch = starts[first : first + batch_size, None]
        places = batch + np.arange(min(window, count - batch[0, 0]))
        scored = (places < count) & ((batch == 0) | (places >= batch + window - stride))
        places = places.clip(max=count - 1)
        total += _loss(model, ids[places], ids[places + 1], scored)
    loss = total / count
    return Score(math.exp(loss) if not loss > 700 else math.inf, loss, count)


def _loss(model: Model, inputs: np.ndarray, targets: np.ndarray, scored: np.ndarray) -> float:
    """The summed cross-entropy of the scored tokens. The filling of a short row comes last."""
    cache = model.init_cache(*inputs.shape)
    total = 0.0
    for start in range(0, inputs.shape[1], _PIECE):
        piece = np.s_[:, start : start + _PIECE]
        hidden = model(inputs[piece], cache=cache, logits="none").hidden.flatten(0, 1)
        rows = torch.from_numpy(np.flatnonzero(scored[piece])).to(model.device)
        wanted = torch.from_numpy(targets[piece][scored[piece]].astype(np.int64)).to(model.device)
        if len(rows):
            logits = model.project(hidden.index_select(0, rows))
            total += float(F.cross_entropy(logits, wanted, reduction="sum"))
    return total


def _check(ids: np.ndarray, window: int, stride: int, batch_size: int, model: Model) -> None:
    limit, vocab = model.config.max_length, model.config.vocab_size
    if ids.ndim != 1 or len(ids) < 2 or ids.dtype.kind not in "iu":
        raise InputError("perplexity needs one sequence of at least 2 token ids")
    if ids.min() < 0 or ids.max() >= vocab:
        raise InputError(
            f"the tokens run from {ids.min()} to {ids.max()}, outside the model's vocabulary of "
            f"{vocab}; use the model's own tokenizer"
        )
    if not 0 < stride <= window or batch_size < 1:
        raise InputError(
            f"stride ({stride}) must be from 1 to the window ({window}), "
            f"and batch_size ({batch_size}) at least 1"
        )
    if limit and window > limit:
        raise InputError(f"the window ({window}) must be at most the model's limit of {limit}")
