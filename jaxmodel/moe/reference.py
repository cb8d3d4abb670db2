"""The experts with no custom gradient, so that `jax.jvp` and higher derivatives apply."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmodel.moe.permutation import permute, sort_choices, unpermute
from jaxmodel.sharding.collectives import gather


def dispatch(
    mlp: Callable[[Array, Array], Array],
    local: int,
    x: Float[Array, "tokens hidden"],
    experts: Int[Array, "tokens k"],
    gates: Float[Array, "tokens k"],
    peers: tuple[str, ...],
) -> Float[Array, "tokens hidden"]:
    """Each device takes all its peers' tokens through its `local` experts, and the parts add up."""
    x, experts, gates = (gather(array, peers, 0) for array in (x, experts, gates))
    own = experts - local * jax.lax.axis_index(peers) if peers else experts
    permutation, sizes = sort_choices(jnp.where((own >= 0) & (own < local), own, local), local)
    y = unpermute.fun(mlp(permute.fun(x, permutation), sizes), gates, permutation)
    return jax.lax.psum_scatter(y, peers, tiled=True) if peers else y
