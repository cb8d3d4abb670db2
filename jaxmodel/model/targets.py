"""What each position of a batch predicts."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


class Targets(NamedTuple):
    """The token that each position reads, its target, and how much that counts."""

    tokens: Int[Array, "batch seq"]
    targets: Int[Array, "batch seq"]
    weights: Float[Array, "batch seq"]


def weighted_targets(batch: Mapping[str, Array], depth: int = 0) -> list[Targets]:
    """Those of the model, and then of each depth of multi-token prediction.

    Each depth takes those of the depth before from the next real token. At the end of a document
    there is none, so the token and the weight are zero.
    """
    tokens, length = batch["tokens"], batch["tokens"].shape[1]
    real = batch.get("mask", jnp.ones(tokens.shape)).astype(bool)
    weights = batch.get("weights", jnp.ones(tokens.shape)).astype(jnp.float32) * real
    indices = jnp.where(real, jnp.arange(length), length)
    following = jnp.pad(indices[:, 1:], ((0, 0), (0, 1)), constant_values=length)
    following = jax.lax.cummin(following, axis=1, reverse=True)
    take = functools.partial(jnp.take_along_axis, indices=following, axis=1, mode="clip")
    ids = batch.get("segment_ids", jnp.zeros_like(tokens))
    goes_on = real & (following < length) & (take(ids) == ids)
    if "targets" in batch:
        found = [Targets(tokens, batch["targets"], weights * (batch["targets"] >= 0))]
    else:
        found = [Targets(tokens, take(tokens), weights * goes_on)]
    for _ in range(depth):
        found.append(Targets._make(jnp.where(goes_on, take(x), 0) for x in found[-1]))
    return found
