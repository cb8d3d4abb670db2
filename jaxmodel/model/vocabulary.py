"""From tokens to hidden states, and from hidden states to logits."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxmodel.config import ModelConfig
from jaxmodel.config.weights import vocabulary_specs
from jaxmodel.layers.calls import Inputs
from jaxmodel.layers.context import Context
from jaxmodel.layers.linear import scaled, sharded_products
from jaxmodel.ops.matmul import Dense, Weights, add_bias, cast, project
from jaxmodel.sharding import constrain
from jaxmodel.sharding.axes import RESIDUAL
from jaxmodel.sharding.collectives import TokenLayout, gather_weight, weight_spec
from jaxmodel.sharding.shards import axis_names, on_shards
from jaxmodel.support.errors import InputError


def check_tokens(tokens: Any, inputs: Inputs, config: ModelConfig) -> Any:
    """The tokens as an array. Values are checked outside `jit`; inside, a bad one gives NaN."""
    tokens = tokens if isinstance(tokens, jax.Array) else np.asarray(tokens)
    if tokens.ndim != 2 or (tokens.size and not jnp.issubdtype(tokens.dtype, jnp.integer)):
        raise InputError(
            f"tokens must be integers of shape (batch, seq), not {tokens.dtype} {tokens.shape}"
        )
    _check_inputs(inputs, tokens.shape, config)
    if all(map(_readable, jax.tree.leaves((tokens, inputs.mask)))):
        real = np.asarray(tokens)[_real(inputs, tokens.shape)]
        _check_range("the token id", real, "vocab_size", config.vocab_size)
    return tokens


def check_embeddings(x: Any, inputs: Inputs, config: ModelConfig) -> Any:
    """`check_tokens`, for rows that stand in for the tokens' own."""
    x = x if isinstance(x, jax.Array) else np.asarray(x)
    if x.shape[2:] != (config.hidden_size,) or not jnp.issubdtype(x.dtype, jnp.floating):
        raise InputError(
            f"inputs_embeds must be floats of shape (batch, seq, {config.hidden_size}), "
            f"not {x.dtype} {x.shape}"
        )
    _check_inputs(inputs, x.shape[:2], config)
    return x


def check_targets(targets: Any, shape: tuple[int, ...], config: ModelConfig) -> Any:
    targets = targets if isinstance(targets, jax.Array) else np.asarray(targets)
    if targets.shape != shape or not jnp.issubdtype(targets.dtype, jnp.integer):
        raise InputError(
            f"targets must be integers of shape {shape}, not {targets.dtype} {targets.shape}"
        )
    if _readable(targets):
        _check_range("the target", np.asarray(targets).clip(0), "vocab_size", config.vocab_size)
    return targets


def _real(inputs: Inputs, shape: tuple[int, ...]) -> np.ndarray:
    return np.ones(shape, bool) if inputs.mask is None else np.asarray(inputs.mask, bool)


def _check_inputs(inputs: Inputs, shape: tuple[int, ...], config: ModelConfig) -> None:
    inputs.check(*shape)
    limited = config.learned_positions and inputs.segment_ids is None
    if limited and config.max_length and all(map(_readable, jax.tree.leaves(inputs))):
        mask = _real(inputs, shape)
        seen = (
            np.asarray(inputs.cache.length) - np.asarray(inputs.cache.start) if inputs.cache else 0
        )
        last = np.maximum(seen + mask.sum(1) - 1, 0)
        used = last if inputs.positions is None else np.asarray(inputs.positions)[mask]
        _check_range("the position", used, "max_length", config.max_length)


def _readable(x: object) -> bool:
    if isinstance(x, jax.core.Tracer):
        return False
    return not isinstance(x, jax.Array) or x.is_fully_addressable


def _check_range(what: str, values: np.ndarray, field: str, limit: int) -> None:
    if (outside := values[(values < 0) | (values >= limit)]).size:
        raise InputError(f"{what} {outside[0]} is outside the model's {field} of {limit}")


def embed(
    weights: Weights,
    tokens: Int[Array, "batch seq"] | Float[Array, "batch seq hidden"],
    config: ModelConfig,
    context: Context,
    dtype: jnp.dtype,
) -> Float[Array, "batch seq hidden"]:
    """The stack's input, from tokens or from rows that stand in for theirs."""

    def rows_of(name: str, indices: Array, axis: str) -> Array:
        # Padding may hold any id.
        indices = indices if context.mask is None else jnp.where(context.mask, indices, 0)
        return look_up(weights[name], indices, axis, context.mesh, dtype)

    if tokens.ndim == 2:
        x = rows_of("embedding", tokens, "vocab")
    else:
        x = tokens if context.mask is None else jnp.where(context.mask[..., None], tokens, 0)
    x = scaled(x.astype(dtype), config.embedding_scale)
    if config.learned_positions:
        x = x + rows_of("positions", context.positions, "positions")
    x = context.fold(len(config.stack)).dropout(x, config.dropout)
    return constrain(x, context.mesh, RESIDUAL)


def look_up(table: Array, ids: Array, axis: str, mesh: Mesh | None, dtype: jnp.dtype) -> Array:
    """The rows of a table, or NaN for an id outside it. Each device gives those that it holds."""
    ids = ids.astype(jnp.int32)  # In a narrower type, the table's length could wrap.
    if mesh is None or mesh.size == 1:
        return table.at[ids].get(mode="fill", wrap_negative_indices=False).astype(dtype)
    tokens, axes, count = TokenLayout.of(mesh, ids.shape), (axis, "embed"), len(table)
    spec = weight_spec(mesh, table, axes)
    holders = axis_names(spec[0])

    def on_shard(table: Array, ids: Array) -> Array:
        # It crosses the mesh in the compute type, but a frequent token's gradient sums in float32.
        table = gather_weight(table, spec, axes).astype(jnp.float32)
        own = ids - len(table) * jax.lax.axis_index(holders) if holders else ids
        rows = table.at[own].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        rows = jnp.where(((ids >= 0) & (ids < count))[..., None], rows.astype(dtype), jnp.nan)
        return tokens.scatter(rows, holders) if holders else rows

    inputs = spec, tokens.inner() if holders else tokens.residual()
    return on_shards(on_shard, mesh, inputs, tokens.residual())(table.astype(dtype), ids)


def head(weights: Weights, dtype: jnp.dtype) -> Weights:
    """The head's weights, with its matrix in the compute type."""
    matrix = cast(weights["head" if "head" in weights else "embedding"], dtype)
    return {"head": matrix, "head_bias": weights.get("head_bias")}


def to_logits(
    head: Weights,
    hidden: Float[Array, "... hidden"],
    config: ModelConfig,
    platform: str,
    mesh: Mesh | None = None,
) -> Float[Array, "... vocab"]:
    """`logit_scale * (hidden @ head.T + bias)`, in float32."""
    product = Dense(platform, transposed=True, out=jnp.float32)
    if mesh is None or mesh.size == 1:
        return scaled(project(head, "head", hidden, product), config.logit_scale)
    specs = vocabulary_specs(config.replace(tied_head=False))
    logits = sharded_products({"head": head["head"]}, specs, hidden, product, mesh)["head"]
    return scaled(add_bias(head, "head", logits, product), config.logit_scale)
