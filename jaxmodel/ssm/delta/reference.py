"""The definition of the gated delta rule, one token at a time.

Letters: b batch, t tokens, h heads, g key heads, n key width, p value width.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxmodel.ops.dots import einsum

State = Float[Array, "b h n p"]
Output = Float[Array, "b t h p"]


class Tokens(NamedTuple):
    """The rule's inputs. Zeros are valid padding, since they neither decay nor write.

    `log_decay` and `beta` are float32. `q`, `k` and `v` have the type that matmuls run in.
    `resets` is true where a token starts a document.
    """

    q: Float[Array, "b t g n"]
    k: Float[Array, "b t g n"]
    v: Float[Array, "b t h p"]
    log_decay: Float[Array, "b t h"]
    beta: Float[Array, "b t h"]
    resets: Bool[Array, "b t"] | None


def advance(state: State, token: Tokens) -> tuple[State, Float[Array, "b h p"]]:
    """One token, given without its `t` axis: the new state and the output."""
    copies = token.v.shape[1] // token.k.shape[1]
    q, k = (jnp.repeat(x.astype(jnp.float32), copies, axis=1) for x in (token.q, token.k))
    decay = jnp.exp(token.log_decay)
    if token.resets is not None:
        decay = jnp.where(token.resets[:, None], 0, decay)
    state = decay[..., None, None] * state
    write = token.beta[..., None] * (token.v - einsum("bhn,bhnp->bhp", k, state))
    state = state + k[..., None] * write[:, :, None]
    return state, einsum("bhn,bhnp->bhp", q, state).astype(token.v.dtype)


def scan(tokens: Tokens, state: State) -> tuple[Output, State]:
    """The output and the last state."""
    state, y = jax.lax.scan(advance, state, jax.tree.map(lambda x: x.swapaxes(0, 1), tokens))
    return y.swapaxes(0, 1), state
