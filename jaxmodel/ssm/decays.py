"""The decays within one chunk of a scan that has one for each head, and their gradient.

Letters: b batch, t and s tokens (t reads what s wrote), h heads, g groups, r heads of a group.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmodel.ops.sums import cumsum, sum_over

LEAST_LOG_DECAY = -40.0
"""A decay of exp(-40) forgets the state to float32's precision, and well beyond. Stopping there
keeps a chunk's running sum small, so that its differences stay accurate after a huge step."""


class Decays(NamedTuple):
    """The decays inside a chunk. They are zero from one document into another."""

    total: Float[Array, "b h t"]  # The running sum of the log decay.
    documents: Array | None  # The number of document starts up to each token.
    from_start: Float[Array, "b t h"]  # From the state before the chunk to each token.
    to_end: Float[Array, "b t h"]  # From each token to the state after the chunk.

    @classmethod
    def of(cls, platform: str, log_decay: Float[Array, "b t h"], resets: Array | None) -> "Decays":
        total = cumsum(log_decay.mT, -1, platform)
        from_start, to_end = jnp.exp(total).mT, jnp.exp(total[..., -1:] - total).mT
        if resets is None:
            return cls(total, None, from_start, to_end)
        documents = cumsum(resets.astype(jnp.float32), -1, platform)
        first, last = documents == 0, documents == documents[:, -1:]
        return cls(total, documents, from_start * first[..., None], to_end * last[..., None])

    def pairs(self, groups: int, *, writer_first: bool) -> Float[Array, "b g r _ _"]:
        """The decay from each writer to each reader, as (t, s) or (s, t)."""

        def gaps(x: Array) -> Array:
            rows, columns = x[..., :, None], x[..., None, :]
            return columns - rows if writer_first else rows - columns

        causal = gaps(jnp.arange(self.total.shape[-1])) >= 0
        if self.documents is not None:
            causal = causal & (gaps(self.documents) == 0)[:, None, None]
        total = self.total.reshape(len(self.total), groups, -1, self.total.shape[-1])
        # Masked before `exp`, which would overflow where the writer comes after the reader.
        return jnp.exp(jnp.where(causal, gaps(total), -jnp.inf))


def log_decay_gradient(
    platform: str,
    paths: Float[Array, "b h s t"],
    from_state: Float[Array, "b t h"],
    to_state: Float[Array, "b t h"],
    through: Float[Array, "b 1 h"],
) -> Float[Array, "b t h"]:
    """The gradient of each token's log decay, which scales every path that passes the token.

    Paths start in the initial state or at a token, and end at a token or in the final state. The
    arguments are those four kinds, each as a decay times its own gradient. Both sums over `paths`
    use the same float32 numbers, so those that start and end after a token cancel, even in
    bfloat16.
    """
    ending = (sum_over(paths, -2, platform) - sum_over(paths, -1, platform)).mT + from_state
    later = cumsum(ending, -2, platform, reverse=True)
    return later + cumsum(to_state, -2, platform, exclusive=True) + through
