"""A model's loss over all of some data."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
from jaxtyping import Array

from jaxmodel.config import MoEConfig
from jaxmodel.data.scoring import ScoredData
from jaxmodel.model import Model, loss
from jaxmodel.support.progress import track
from jaxmodel.train.batch import shard_batch

_TOKENS_A_DEVICE = 2048


class Score(NamedTuple):
    """`loss` is in nats for each of `tokens`. Without a tokenizer there is no `bits_per_byte`."""

    loss: float
    tokens: int
    perplexity: float
    bits_per_byte: float | None


@jax.jit
def _mean_cross_entropy(model: Model, batch: Mapping[str, Array]) -> Array:
    return loss(model, batch, train=False)[1]["cross_entropy"]


def evaluate(
    model: Model, data: ScoredData, *, batch_size: int | None = None, data_shards: int = 1
) -> Score:
    """Score every row of `data`, in batches that `data_shards` devices share evenly."""
    # A router's capacity is shared by `micro_batch` rows, so no batch may split such a group.
    groups = (moe.router.micro_batch for moe in model.config.branches(MoEConfig))
    multiple = math.lcm(data_shards, *groups)
    wanted = batch_size or max(_TOKENS_A_DEVICE // data.width, 1) * data_shards
    size = -(-min(wanted, len(data)) // multiple) * multiple
    total, tokens = 0.0, 0
    for batch in track(data.batches(size), "Scoring", total=-(-len(data) // size)):
        count = int((batch["weights"] > 0).sum())
        total += count * float(_mean_cross_entropy(model, shard_batch(batch, model.mesh)))
        tokens += count
    try:
        perplexity = math.exp(total / tokens)
    except OverflowError:
        perplexity = math.inf
    bits = total / math.log(2) / data.text_bytes if data.text_bytes else None
    return Score(total / tokens, tokens, perplexity, bits)
