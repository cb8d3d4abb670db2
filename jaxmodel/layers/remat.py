"""What the backward pass recomputes."""

from collections.abc import Callable

import jax

from jaxmodel.config.training import Remat
from jaxmodel.support.errors import InputError, suggestion

_POLICIES = {
    "selective": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    "full": jax.checkpoint_policies.nothing_saveable,
}


def recomputed(function: Callable, remat: Remat, *, in_scan: bool = False) -> Callable:
    if remat == "none":
        return function
    if remat not in _POLICIES:
        hint = suggestion(str(remat), ["none", *_POLICIES])
        raise InputError(f"remat cannot be {remat!r}; {hint}")
    return jax.checkpoint(function, policy=_POLICIES[remat], prevent_cse=not in_scan)
