"""Picking each row's next token from its logits."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Int32

from jaxmodel.config.sampling import Sampling
from jaxmodel.formats.replies import NOT_FINITE


class Rule(NamedTuple):
    """The options of `Sampling` that shape the compiled program."""

    greedy: bool
    top_k: int | None
    top_p: float | None
    logprobs: int | None

    @classmethod
    def of(cls, sampling: Sampling) -> "Rule":
        return cls(not sampling.temperature, sampling.top_k, sampling.top_p, sampling.logprobs)

    def fields(self, vocab: int) -> int:
        """The width of a row of `pick`'s result."""
        return 1 if self.logprobs is None else 2 + 2 * min(self.logprobs, vocab)


class Settings(NamedTuple):
    """The options that need no new program. `seen` marks the tokens that get the penalty."""

    temperature: Any
    penalty: Any
    seen: Bool[Any, "batch vocab"] | None


def pick(
    logits: Float[Array, "batch vocab"],
    draws: Float[Array, " batch"],
    settings: Settings,
    rule: Rule,
) -> Int32[Array, "batch fields"]:
    """Each row's token, as `replies.Records`."""
    scores = logits
    if settings.seen is not None:
        penalized = jnp.where(logits < 0, logits * settings.penalty, logits / settings.penalty)
        scores = jnp.where(settings.seen, penalized, logits)
    if rule.greedy:
        chosen = scores.argmax(-1)
    else:
        chosen = sample(scores, draws, settings.temperature, rule.top_k, rule.top_p)
    tokens = jnp.where(jnp.isfinite(logits.sum(-1)), chosen, NOT_FINITE)[:, None].astype(jnp.int32)
    if rule.logprobs is None:
        return tokens
    logprobs = jax.nn.log_softmax(logits)
    own = jnp.take_along_axis(logprobs, chosen[:, None], axis=1)
    top, ids = jax.lax.top_k(logprobs, min(rule.logprobs, logits.shape[1]))
    return jnp.concatenate([tokens, own.view(jnp.int32), ids, top.view(jnp.int32)], axis=1)


def sample(
    logits: Float[Array, "batch vocab"],
    draws: Float[Array, " batch"],
    temperature: Any,
    top_k: int | None,
    top_p: float | None,
) -> Int[Array, " batch"]:
    """The token, in the vocabulary's order, at which the cumulative probability passes the draw."""
    # Shifted first, so that a tiny temperature cannot make the best logit infinite.
    logits, vocab = logits - logits.max(-1, keepdims=True), logits.shape[-1]
    weights = jnp.exp(logits / temperature)
    if top_k or top_p:
        ranked = jax.lax.top_k(logits, min(top_k or vocab, vocab))[0]
        shares = jax.nn.softmax(ranked / temperature).cumsum(-1)
        last = (shares[:, :-1] < (top_p if top_p and top_p < 1 else 2)).sum(-1, keepdims=True)
        weights = jnp.where(logits >= jnp.take_along_axis(ranked, last, axis=1), weights, 0)
    # A parallel sum can rise by rounding at a token that has no weight.
    cumulative = jnp.where(weights > 0, weights.cumsum(-1), 0)
    return (cumulative > draws[:, None] * cumulative.max(-1, keepdims=True)).argmax(-1)
