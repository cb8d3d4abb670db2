"""What the mixers share: the conv with its cached history, and steps that skip padding."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmodel.layers.context import Context, State
from jaxmodel.ops.matmul import Weights
from jaxmodel.ssm.conv import causal_conv


def convolved(
    weights: Weights, name: str, x: Array, context: Context, state: State | None
) -> tuple[Array, Array]:
    """The output and new history of the conv `name`, which is also its name in a cache."""
    return causal_conv(
        x,
        weights[name],
        bias=weights.get(f"{name}_bias"),
        history=state[name] if state else None,
        segment_ids=context.segment_ids,
        lengths=context.lengths if state else None,
        mesh=context.mesh,
    )


def skip_padding(
    step: Float[Array, "batch seq width"], context: Context
) -> Float[Array, "batch seq width"]:
    """Steps of zero on padding, which then leaves the state as it is."""
    mask = context.mask
    return step if mask is None else jnp.where(mask[..., None], step, 0)
