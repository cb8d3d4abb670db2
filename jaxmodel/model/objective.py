"""The training loss."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxmodel.config.mtp import MTP_INPUT
from jaxmodel.config.training import Remat
from jaxmodel.layers.auxiliary import Aux
from jaxmodel.layers.calls import Inputs
from jaxmodel.layers.named import with_arrays
from jaxmodel.model.cross_entropy import cross_entropy_sum
from jaxmodel.model.language import Model, hidden_states
from jaxmodel.model.targets import weighted_targets
from jaxmodel.model.vocabulary import check_tokens, head
from jaxmodel.sharding import target_platform
from jaxmodel.sharding.explicit import with_auto_axes
from jaxmodel.support.errors import InputError, require_type, suggestion

_BATCH_KEYS = ("tokens", "targets", "weights", "mask", "segment_ids", "positions")


def loss(
    model: Model,
    batch: Mapping[str, ArrayLike],
    key: PRNGKeyArray | None = None,
    *,
    train: bool = True,
    remat: Remat = "none",
    normalizer: ArrayLike | None = None,
) -> tuple[Float[Array, ""], dict[str, Array]]:
    """The mean cross-entropy plus the routers' weighted losses, and the metrics.

    In training, a model with multi-token prediction adds its weighted "mtp_loss".

    Args:
        batch: (batch, seq) arrays: "tokens" and, optionally, "targets", "weights" (of each
            target), "mask", "segment_ids" and "positions". Without "targets", each token
            predicts the next real token of its document. Given ones are not shifted, and a
            negative one, such as -100, does not count.
        remat: What the backward pass recomputes; see `TrainConfig`.
        normalizer: Divides the summed cross-entropy in place of the summed weights, so that
            the parts of a larger batch add up exactly. With multi-token prediction it may have
            an entry for the model and then one for each depth.
    """
    value, aux = loss_and_aux(model, batch, key, train=train, remat=remat, normalizer=normalizer)
    return value, aux.statistics()


def loss_and_aux(
    model: Model,
    batch: Mapping[str, ArrayLike],
    key: PRNGKeyArray | None,
    *,
    train: bool,
    remat: Remat,
    normalizer: ArrayLike | None,
) -> tuple[Float[Array, ""], Aux]:
    """`loss`, with metrics that say how they add up over microbatches."""
    require_type(model, Model, "loss takes a jaxmodel.Model")
    if not isinstance(batch, Mapping) or batch.get("tokens") is None:
        raise InputError('the batch must be a dict with "tokens", of shape (batch, seq)')
    for name in batch:
        if name not in _BATCH_KEYS:
            raise InputError(f"unknown batch key {name!r}; {suggestion(name, _BATCH_KEYS)}")
    arrays = {name: jnp.asarray(value) for name, value in batch.items() if value is not None}
    for name, value in arrays.items():
        if value.shape != arrays["tokens"].shape:
            raise InputError(f"{name} is {value.shape}, and tokens {arrays['tokens'].shape}")
    inputs = Inputs.of(
        arrays.get("mask"), arrays.get("segment_ids"), arrays.get("positions"), None, key
    )
    tokens = check_tokens(arrays["tokens"], inputs, model.config)
    settings = {"platform": target_platform(model.mesh), "train": train, "remat": remat}
    return _loss(model, arrays | {"tokens": tokens}, inputs, normalizer, **settings)


@functools.partial(jax.jit, static_argnames=("platform", "train", "remat"))
def _loss(model: Model, *args: Any, **settings: Any) -> tuple[Float[Array, ""], Aux]:
    return with_auto_axes(functools.partial(_over_depths, **settings), model.mesh)(model, *args)


def _over_depths(
    model: Model,
    batch: Mapping[str, Array],
    inputs: Inputs,
    normalizer: ArrayLike | None,
    *,
    platform: str,
    train: bool,
    remat: Remat,
) -> tuple[Float[Array, ""], Aux]:
    config, mtp = model.config, model.config.mtp if train else None
    depths = weighted_targets(batch, mtp.depth if mtp else 0)
    counts = divisors = jnp.stack([targets.weights.sum() for targets in depths])
    if normalizer is not None:
        own = jnp.ndim(normalizer) or not mtp
        divisors = jnp.broadcast_to(normalizer, counts.shape) * (
            1 if own else counts / _or_one(counts[0])
        )

    means, aux, previous = [], Aux(), None
    for depth, (tokens, targets, weights) in enumerate(depths):
        _, hidden, _, found = hidden_states(
            model,
            tokens,
            inputs,
            previous,
            depth=depth,
            platform=platform,
            train=train,
            remat=remat,
        )
        previous, found = found.taps.get(MTP_INPUT), dataclasses.replace(found, taps={})
        aux |= _of_depth(found, aux, depth, config.mtp_block(depth)) if depth else found
        projection = head(model.arrays(), model.dtype)
        total = cross_entropy_sum(
            projection, hidden, targets, weights, config, platform, model.mesh
        )
        means.append(total / _or_one(divisors[depth]))
        if mtp and mtp.detach and depth == 0:
            model = with_arrays(model, jax.lax.stop_gradient(model.arrays()))
            previous = jax.lax.stop_gradient(previous)

    metrics = {"cross_entropy": means[0], "router_loss": aux.total_loss()}
    value = means[0] + metrics["router_loss"]
    if mtp:
        metrics["mtp_loss"] = jnp.stack(means[1:]).mean()
        value += mtp.loss_weight * metrics["mtp_loss"]
    return value, aux | Aux(means=metrics, sums={"tokens": counts[0]})


def _of_depth(found: Aux, earlier: Aux, depth: int, block: int) -> Aux:
    """A depth's values under its name. A block that depths share gets the sum of their loads."""
    own, sums = found.under(f"mtp.{depth - 1}"), found.under(f"mtp.{block}").sums
    return dataclasses.replace(own, sums={k: x + earlier.sums.get(k, 0) for k, x in sums.items()})


def _or_one(count: Array) -> Array:
    return jnp.where(count > 0, count, 1)
