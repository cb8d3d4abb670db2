"""The head and the cross-entropy as one operation, which holds one chunk of logits at a time."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from jaxmodel.config import ModelConfig
from jaxmodel.model.vocabulary import to_logits
from jaxmodel.ops.matmul import Weights, cast
from jaxmodel.ops.padding import pad_to_multiple
from jaxmodel.sharding.collectives import TokenLayout, gather_weight, weight_spec
from jaxmodel.sharding.shards import axis_names, on_shards, shard_axes, shard_count, spec_axes

_AXES = ("vocab", "embed")
_CHUNK = 2**23  # The logits of a chunk, unless that would be too few tokens.
_FEW_TOKENS = 2048


def cross_entropy_sum(
    head: Weights,
    hidden: Float[Array, "batch seq hidden"],
    targets: Int[Array, "batch seq"],
    weights: Float[Array, "batch seq"],
    config: ModelConfig,
    platform: str,
    mesh: Mesh | None,
) -> Float[Array, ""]:
    """`sum(weights * (logsumexp(logits) - logits[targets]))`, or NaN for a bad target that counts.

    On a mesh the logits stay sharded by vocabulary, and the head's gradient crosses it once.
    """
    layout = _Layout(config, mesh, targets.shape)

    def chunk_loss(head: Weights, chunk: tuple[Array, ...]) -> Array:
        hidden, targets, weights = chunk
        losses = _token_losses(to_logits(head, hidden, config, platform), targets, layout.vocab)
        valid = (targets >= 0) & (targets < config.vocab_size) | (weights == 0)
        return (jnp.where(valid, losses, jnp.nan) * weights).sum()

    def on_chunks(head: Weights, chunks: tuple[Array, ...], _: tuple[int, ...]) -> Array:
        if len(chunks[0]) == 1:
            return chunk_loss(head, tuple(x[0] for x in chunks))[None]
        return _sum_over_chunks(chunk_loss, head, chunks)[None]

    each = layout.run(on_chunks, P(mesh and mesh.axis_names), head, hidden, targets, weights)
    # Devices that hold the same tokens give the same sum.
    return each.mean() * shard_count(mesh, spec_axes(layout.labels))


def token_log_probs(
    head: Weights,
    hidden: Float[Array, "batch seq hidden"],
    targets: Int[Array, "batch seq"],
    config: ModelConfig,
    platform: str,
    mesh: Mesh | None,
) -> Float[Array, "batch seq"]:
    """`log_softmax(logits)[targets]`: 0 for a negative target, and NaN for one that is too large.

    The backward pass computes each chunk's logits again.
    """
    layout = _Layout(config, mesh, targets.shape)

    def on_chunks(head: Weights, chunks: tuple[Array, ...], shape: tuple[int, ...]) -> Array:
        wide = cast(head, jnp.float32)  # So that the chunks' gradients add up in float32.

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def chunk_losses(chunk: tuple[Array, ...]) -> Array:
            own = jax.tree.map(lambda x, like: x.astype(like.dtype), wide, head)
            return _token_losses(to_logits(own, chunk[0], config, platform), chunk[1], layout.vocab)

        return jax.lax.map(chunk_losses, chunks).ravel()[: math.prod(shape)].reshape(shape)

    targets = targets.astype(jnp.int32)
    losses = layout.run(on_chunks, layout.labels, head, hidden, targets)
    return jnp.where(targets < 0, 0, jnp.where(targets < config.vocab_size, -losses, jnp.nan))


class _Layout:
    """How the tokens of a batch lie on the mesh at the head, and are cut into chunks there.

    Attributes:
        vocab: The mesh axes that shard the vocabulary.
        labels: The spec of the targets, and of all else that each token has one of.
    """

    def __init__(self, config: ModelConfig, mesh: Mesh | None, shape: tuple[int, ...]) -> None:
        self._config, self._mesh, self._tokens = config, mesh, TokenLayout.of(mesh, shape)
        self.vocab = axis_names(shard_axes(mesh, vocab=config.vocab_size)[0])
        self.labels = self._tokens.inner() if self.vocab else self._tokens.residual()

    def run(
        self, body: Callable, output: P, head: Weights, hidden: Array, targets: Array, *more: Array
    ) -> Array:
        """`body(head, chunks, shape)` on each device, whose tokens have that (batch, seq) shape."""
        config, mesh, tokens, vocab = self._config, self._mesh, self._tokens, self.vocab
        spec = weight_spec(mesh, head["head"], _AXES)

        def on_shard(matrix: Any, bias: Array | None, hidden: Array, *labels: Array) -> Array:
            head = {"head": gather_weight(matrix, spec, _AXES), "head_bias": bias}
            arrays = tokens.gather(hidden) if vocab else hidden, *labels
            # Each chunk adds to the head's whole gradient, and one smaller than that saves little.
            width = config.vocab_size // shard_count(mesh, vocab)
            count = -(-labels[0].size // max(_CHUNK // width, min(config.hidden_size, _FEW_TOKENS)))
            flat = (pad_to_multiple(x.reshape(-1, *x.shape[2:]), 0, count) for x in arrays)
            chunks = tuple(x.reshape(count, -1, *x.shape[1:]) for x in flat)
            return body(head, chunks, labels[0].shape)

        labels = targets.astype(jnp.int32), *more
        inputs = spec, P(vocab or None), tokens.residual(), *[self.labels] * len(labels)
        run = on_shards(on_shard, mesh, inputs, output)
        return run(head["head"], head["head_bias"], hidden, *labels)


def _token_losses(
    logits: Float[Array, "tokens vocab"], targets: Int[Array, " tokens"], vocab: tuple[str, ...]
) -> Float[Array, " tokens"]:
    """From this device's part of the logits, of a vocabulary sharded along the axes `vocab`."""
    width, peak = logits.shape[-1], jax.lax.stop_gradient(logits).max(-1)
    if vocab:
        peak, targets = jax.lax.pmax(peak, vocab), targets - width * jax.lax.axis_index(vocab)
    # A comparison in place of a gather has a gradient with no scatter.
    chosen = jnp.where(jnp.arange(width) == targets[:, None], logits, 0).sum(-1)
    total, chosen = jax.lax.psum((jnp.exp(logits - peak[:, None]).sum(-1), chosen), vocab)
    return jnp.log(total) + (peak - chosen)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sum_over_chunks(function: Callable, shared: Any, chunks: Any) -> Array:
    """The sum of `function(shared, chunk)`.

    Its derivative takes each chunk's gradient along with its value. So no chunk's logits are kept,
    and none are computed twice.
    """
    return jax.lax.map(functools.partial(function, shared), chunks).sum()


def _sum_over_chunks_jvp(function: Callable, primals: tuple, tangents: tuple) -> tuple:
    def moving(primal: Any, tangent: Any) -> Any:
        return jax.tree.map(
            lambda x, t: None if isinstance(t, SymbolicZero) else x, primal, tangent
        )

    def with_moving(parts: tuple, fixed: tuple) -> Array:
        return function(*jax.tree.map(lambda x, part: x if part is None else part, fixed, parts))

    def step(total: Any, chunk: Any) -> tuple[Any, tuple]:
        fixed = primals[0], chunk
        value, (dshared, dchunk) = jax.value_and_grad(with_moving)(moving(fixed, tangents), fixed)
        return jax.tree.map(jnp.add, total, dshared), (value, dchunk)

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), moving(primals[0], tangents[0]))
    dshared, (values, dchunks) = jax.lax.scan(step, zeros, primals[1])
    terms = jax.tree.map(
        lambda g, t: (g.astype(jnp.float32) * t).sum(),
        (dshared, dchunks),
        moving(tangents, tangents),
    )
    return values.sum(), sum(jax.tree.leaves(terms), jnp.float32(0))


_sum_over_chunks.defjvp(_sum_over_chunks_jvp, symbolic_zeros=True)
