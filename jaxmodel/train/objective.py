"""The loss that a training step takes: ours, or a user's in the same form."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxmodel.config.mtp import MTP_INPUT
from jaxmodel.config.training import Remat
from jaxmodel.layers.auxiliary import Aux
from jaxmodel.model import Model, loss
from jaxmodel.model.objective import loss_and_aux
from jaxmodel.support.errors import InputError, require

Loss = Callable[..., tuple[Array, Mapping[str, Any]]]
Objective = Callable[..., tuple[Array, Aux]]

_FORM = "loss(model, batch, key, *, train, remat, normalizer) -> (value, metrics)"


def as_objective(function: Loss | None) -> Objective:
    """A function in the form of `loss_and_aux`, from one in that of `jaxmodel.loss`."""
    if function is None or function is loss:
        return loss_and_aux
    try:
        inspect.signature(function).bind(0, 0, 0, train=0, remat=0, normalizer=0)
    except TypeError as error:
        raise InputError(f"loss= must have the form {_FORM}: {error}") from None
    return functools.partial(_with_aux, function)


def loss_name(function: Loss | None) -> str | None:
    """What `run.json` calls a loss that was given."""
    if function is loss:
        return "jaxmodel.loss"
    function = getattr(function, "func", function)
    return None if function is None else getattr(function, "__name__", type(function).__name__)


def _with_aux(
    function: Loss,
    model: Model,
    batch: Mapping[str, Array],
    key: PRNGKeyArray,
    *,
    train: bool,
    remat: Remat,
    normalizer: Array | None,
) -> tuple[Array, Aux]:
    """The model's own statistics add up as they always do. Other metrics are means."""
    share = normalizer if normalizer is None or model.config.mtp else normalizer[0]
    result = function(model, batch, key, train=train, remat=remat, normalizer=share)
    paired = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
    require(paired and not jnp.shape(result[0]), f"the loss must give a scalar and a dict: {_FORM}")
    for name, x in result[1].items():
        require(
            np.isscalar(x) or hasattr(x, "shape"),
            f"the loss's metric {name!r} must be a number or an array",
        )
    value, metrics = result[0], {k: jnp.asarray(x) for k, x in result[1].items() if k != MTP_INPUT}

    ours = functools.partial(loss_and_aux, train=train, remat="none", normalizer=None)
    known = jax.eval_shape(ours, model, {"tokens": jax.ShapeDtypeStruct((1, 8), jnp.int32)}, key)[1]
    sums, maxima = (
        {name: metrics.pop(name) for name in group if name in metrics}
        for group in (known.sums, known.maxima)
    )
    return value, Aux(means=metrics, sums=sums, maxima=maxima)
