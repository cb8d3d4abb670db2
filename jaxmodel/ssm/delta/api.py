"""The gated delta rule: its arguments, the choice of implementation, and its place on a mesh."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from jaxmodel.config.branches.delta import DeltaImplementation
from jaxmodel.ops.dots import einsum
from jaxmodel.ops.kernels import choose, tuning
from jaxmodel.ops.sums import spread, sum_over
from jaxmodel.sharding import target_platform
from jaxmodel.sharding.shards import on_shards, shard_axes, shard_count
from jaxmodel.ssm.arguments import check_chunk_size, check_floating, check_shapes, document_starts
from jaxmodel.ssm.carry import MatrixSpan, states_around_shard
from jaxmodel.ssm.decays import LEAST_LOG_DECAY
from jaxmodel.ssm.delta import reference, xla
from jaxmodel.ssm.delta.reference import Output, State, Tokens
from jaxmodel.support.errors import InputError

_NORM_EPS = 1e-6


def gated_delta_rule(
    q: Float[Array, "batch seq key_heads key_dim"],
    k: Float[Array, "batch seq key_heads key_dim"],
    v: Float[Array, "batch seq heads head_dim"],
    log_decay: Float[Array, "batch seq heads"],
    beta: Float[Array, "batch seq heads"],
    *,
    chunk_size: int | None = None,
    initial_state: Float[Array, "batch heads key_dim head_dim"] | None = None,
    segment_ids: Int[Array, "batch seq"] | None = None,
    implementation: DeltaImplementation = "auto",
    mesh: Mesh | None = None,
) -> tuple[Float[Array, "batch seq heads head_dim"], Float[Array, "batch heads key_dim head_dim"]]:
    """The gated delta rule (arXiv 2412.06464). For each head, with `q` and `k` of unit length:

        S = exp(log_decay) * S
        S = S + outer(k, beta * (v - k @ S))
        y = q @ S / sqrt(key_dim)

    Args:
        k: Like `q`, it is divided by `sqrt(sum(k ** 2) + 1e-6)` here, and is shared by each run
            of `heads / key_heads` neighbouring heads.
        log_decay: 0 or less. Where it and `beta` are 0, a token leaves the state as it is.
        chunk_size: Changes only rounding and speed. None chooses it for the platform.
        initial_state: The state before each row's first document; zero by default.
        segment_ids: The state restarts from zero wherever the id changes.
        implementation: "sequential", "associative", "reference", or "auto" to choose for the
            platform.
        mesh: Shard the batch, the sequence and the heads over this mesh, where their sizes allow.

    Returns:
        `y` in the shape and type of `v`, and the float32 `S` after the last token.
    """
    sizes = check_shapes(
        q=(q, "batch seq key_heads key_dim"),
        k=(k, "batch seq key_heads key_dim"),
        v=(v, "batch seq heads head_dim"),
        log_decay=(log_decay, "batch seq heads"),
        beta=(beta, "batch seq heads"),
        initial_state=(initial_state, "batch heads key_dim head_dim"),
        segment_ids=(segment_ids, "batch seq"),
    )
    check_floating("v", v)
    check_chunk_size(chunk_size)
    batch, length, groups, key_dim, heads, width = sizes.values()
    if heads % groups:
        raise InputError(f"k's {groups} key heads must divide v's {heads} heads")
    platform = target_platform(mesh)
    rows, seq, head_axes = shard_axes(mesh, batch=batch, seq=length, heads=heads)
    # With fewer key heads than shards of heads, each shard gets a copy of the one that it reads.
    shards = shard_count(mesh, head_axes)
    copies = math.lcm(groups, shards) // groups
    q, k = (
        jnp.repeat(_with_length(x, scale, v.dtype, platform), copies, axis=2)
        for x, scale in ((q, key_dim**-0.5), (k, 1.0))
    )
    log_decay = jnp.maximum(log_decay.astype(jnp.float32), LEAST_LOG_DECAY)
    tokens = Tokens(q, k, v, log_decay, beta.astype(jnp.float32), document_starts(segment_ids))
    state = jnp.zeros((batch, heads, key_dim, width)) if initial_state is None else initial_state

    shape = {"heads": heads // shards, "head_dim": width}
    shape |= {"key_heads": k.shape[2] // shards, "key_dim": key_dim}
    shape |= {"chunk": int(chunk_size)} if chunk_size else {}
    name, measured = choose("delta rule", platform, v.dtype, implementation, shape=shape)
    scan: Callable = functools.partial(_scan_shard, name, chunk_size or measured, platform)
    if seq:
        scan = functools.partial(_scan_across_shards, scan, seq)
    token_spec, state_spec = P(rows, seq, head_axes), P(rows, head_axes)
    specs = Tokens._make([token_spec] * 5 + [P(rows, seq)]), state_spec
    return on_shards(scan, mesh, specs, (token_spec, state_spec))(tokens, state.astype(jnp.float32))


@functools.partial(jax.checkpoint, static_argnums=(1, 2, 3), prevent_cse=False)
def _with_length(x: Array, length: float, dtype: jnp.dtype, platform: str) -> Array:
    x = x.astype(jnp.float32)
    factor = length * jax.lax.rsqrt(sum_over(jnp.square(x), -1, platform) + _NORM_EPS)
    return (x * spread(factor, x.shape[-1], platform)).astype(dtype)


def _scan_shard(
    name: str, size: int | None, platform: str, tokens: Tokens, state: State
) -> tuple[Output, State]:
    length = tokens.v.shape[1]
    if length == 1:  # A single token needs no scan.
        state, y = reference.advance(state, jax.tree.map(lambda x: x[:, 0], tokens))
        return y[:, None], state
    if name == "reference":
        return reference.scan(tokens, state)
    return xla.scan(
        name, platform, tokens, state, min(size or tuning(platform).delta_chunk, length)
    )


def _scan_across_shards(
    scan: Callable, axis: tuple[str, ...], tokens: Tokens, state: State
) -> tuple[Output, State]:
    """A shard of the sequence, which exchanges only its map of the state with the others.

    The rule is linear in the values and the state. So columns of zero values, from a state that is
    the identity, show how the output and the last state depend on the state before the shard.
    """
    key_dim, width = state.shape[2:]
    values = jnp.pad(tokens.v, [(0, 0)] * 3 + [(0, key_dim)])
    start = jnp.broadcast_to(
        jnp.eye(key_dim, width + key_dim, width), (*state.shape[:3], width + key_dim)
    )
    y, end = scan(tokens._replace(v=values), start)
    before, final = states_around_shard(MatrixSpan(end[..., width:], end[..., :width]), state, axis)
    carried = einsum("bthn,bhnp->bthp", y[..., width:], before, jnp.float32)
    return (y[..., :width] + carried).astype(y.dtype), final
