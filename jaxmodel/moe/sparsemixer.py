"""SparseMixer (arXiv 2409.12136), the router of Phi-3.5-MoE."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray


def sparsemixer(
    logits: Float[Array, "*tokens experts"], top_k: int, eps: float, key: PRNGKeyArray | None
) -> tuple[Int[Array, "*tokens k"], Float[Array, "*tokens k"]]:
    """Choose one expert at a time among those near the best that is left, and gate it among them.

    With a `key` the choice is sampled. A gate is then cut to a third three times in four, unless
    its expert is the best, while its gradient stays whole. That estimates the choice's gradient.
    """
    fixed, taken = jax.lax.stop_gradient(logits), jnp.zeros(logits.shape, bool)
    experts, gates = [], []
    for turn in range(top_k):
        left = jnp.where(taken, -jnp.inf, fixed)
        best, expert = left.max(-1, keepdims=True), left.argmax(-1)
        near = ~taken & (best - fixed <= 2 * eps * jnp.maximum(jnp.abs(fixed), best))
        candidates, factor = jnp.where(near, logits, -jnp.inf), jnp.ones(expert.shape)
        if key is not None:
            choice_key, factor_key = jax.random.split(jax.random.fold_in(key, turn))
            drawn = jax.random.categorical(choice_key, jax.lax.stop_gradient(candidates))
            whole = (drawn == expert) | jax.random.bernoulli(factor_key, 0.25, expert.shape)
            expert, factor = drawn, jnp.where(whole, 1, 1 / 3)
        pick = expert[..., None] == jnp.arange(logits.shape[-1])
        gate = jnp.where(pick, jax.nn.softmax(candidates), 0).sum(-1)
        taken |= pick
        experts.append(expert.astype(jnp.int32))
        gates.append(gate + jax.lax.stop_gradient(gate * (factor - 1)))
    return jnp.stack(experts, -1), jnp.stack(gates, -1)
