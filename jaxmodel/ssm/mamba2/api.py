"""The Mamba2 scan: its arguments, the choice of implementation, and its place on a mesh."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from jaxmodel.config.branches.mamba2 import ScanImplementation
from jaxmodel.ops.kernels import choose, tuning
from jaxmodel.sharding import target_platform
from jaxmodel.sharding.shards import on_shards, shard_axes, shard_count
from jaxmodel.ssm.arguments import (
    NO_LIMIT,
    check_chunk_size,
    check_floating,
    check_shapes,
    document_starts,
    gate,
    step_sizes,
)
from jaxmodel.ssm.carry import states_around_shard
from jaxmodel.ssm.decays import LEAST_LOG_DECAY
from jaxmodel.ssm.mamba2 import reference, xla
from jaxmodel.ssm.mamba2.reference import Tokens
from jaxmodel.support.errors import InputError


def ssd(
    x: Float[Array, "batch seq heads head_dim"],
    dt: Float[Array, "batch seq heads"],
    A: Float[Array, " heads"],
    B: Float[Array, "batch seq groups state"],
    C: Float[Array, "batch seq groups state"],
    *,
    chunk_size: int | None = None,
    D: Float[Array, " heads"] | Float[Array, "heads head_dim"] | None = None,
    z: Float[Array, "batch seq heads head_dim"] | None = None,
    dt_bias: Float[Array, " heads"] | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = NO_LIMIT,
    initial_state: Float[Array, "batch heads head_dim state"] | None = None,
    segment_ids: Int[Array, "batch seq"] | None = None,
    implementation: ScanImplementation = "auto",
    mesh: Mesh | None = None,
) -> tuple[Float[Array, "batch seq heads head_dim"], Float[Array, "batch heads head_dim state"]]:
    """The Mamba2 scan (state space duality, arXiv 2405.21060). For each head:

        d = clamp(softplus(dt + dt_bias), *dt_limit)
        S = exp(d * A) * S + d * outer(x, B)
        y = (S @ C + D * x) * silu(z)

    Args:
        A: Already negative.
        B: Like `C`, shared by each run of `heads / groups` neighbouring heads.
        chunk_size: Changes only rounding and speed. None chooses it for the platform.
        initial_state: The state before each row's first document; zero by default.
        segment_ids: The state restarts from zero wherever the id changes.
        implementation: "sequential", "associative", "pallas", "reference", or "auto" to choose
            for the platform. One that is named never falls back to another.
        mesh: Shard the batch, the sequence and the heads over this mesh, where their sizes allow.

    Returns:
        `y` in the shape and type of `x`, and the float32 (batch, heads, head_dim, state) `S`
        after the last token.
    """
    _check("batch seq", x, dt, A, B, C, D, z, dt_bias, initial_state, segment_ids)
    check_chunk_size(chunk_size)
    y, state = scan_steps(
        x,
        step_sizes(dt, dt_bias, dt_softplus, dt_limit),
        A,
        B,
        C,
        D=D,
        state=initial_state,
        segment_ids=segment_ids,
        implementation=implementation,
        chunk_size=chunk_size,
        mesh=mesh,
    )
    return gate(y, z), state


def ssd_step(
    state: Float[Array, "batch heads head_dim state"],
    x: Float[Array, "batch heads head_dim"],
    dt: Float[Array, "batch heads"],
    A: Float[Array, " heads"],
    B: Float[Array, "batch groups state"],
    C: Float[Array, "batch groups state"],
    *,
    D: Float[Array, " heads"] | Float[Array, "heads head_dim"] | None = None,
    z: Float[Array, "batch heads head_dim"] | None = None,
    dt_bias: Float[Array, " heads"] | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = NO_LIMIT,
) -> tuple[Float[Array, "batch heads head_dim"], Float[Array, "batch heads head_dim state"]]:
    """One token of `ssd`, continuing from `state`. Returns `y` and the new float32 state."""
    _check("batch", x, dt, A, B, C, D, z, dt_bias, state, None)
    step = step_sizes(dt, dt_bias, dt_softplus, dt_limit)
    y, state = scan_steps(x[:, None], step[:, None], A, B[:, None], C[:, None], D=D, state=state)
    return gate(y[:, 0], z), state


def scan_steps(
    x: Array,
    step: Array,
    A: Array,
    B: Array,
    C: Array,
    *,
    D: Array | None,
    state: Array | None,
    segment_ids: Array | None = None,
    implementation: ScanImplementation = "auto",
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
) -> tuple[Array, Array]:
    """`ssd` before its gate, given the finished steps. A step of zero is padding."""
    batch, length, heads, width = x.shape
    rows, seq, head_axes = shard_axes(mesh, batch=batch, seq=length, heads=heads)
    # With fewer groups than shards of heads, each shard gets a copy of the group that it reads.
    shards = shard_count(mesh, head_axes)
    copies = math.lcm(B.shape[2], shards) // B.shape[2]
    B, C = (jnp.repeat(part.astype(x.dtype), copies, axis=2) for part in (B, C))
    log_decay = jnp.maximum(step * A.astype(jnp.float32), LEAST_LOG_DECAY)
    tokens = Tokens(x, step, log_decay, B, C, document_starts(segment_ids))
    D = jnp.zeros(heads) if D is None else D
    D = jnp.broadcast_to(D.astype(jnp.float32).reshape(heads, -1), (heads, width))
    state = jnp.zeros((batch, heads, width, B.shape[-1])) if state is None else state
    platform = target_platform(mesh)
    shape = {"heads": heads // shards, "head_dim": width}
    shape |= {"groups": B.shape[2] // shards, "state": B.shape[3]}
    shape |= {"chunk": int(chunk_size)} if chunk_size else {}
    name, measured = choose("mamba2 scan", platform, x.dtype, implementation, shape=shape)
    scan = functools.partial(_scan_shard, name, chunk_size or measured, platform)

    def on_shard(tokens: Tokens, D: Array, state: Array) -> tuple[Array, Array]:
        if seq is None:
            return scan(tokens, D, state)
        before, final = states_around_shard(xla.sequence_span(tokens), state, seq)
        return scan(tokens, D, before)[0], final

    token_spec, state_spec = P(rows, seq, head_axes), P(rows, head_axes)
    specs = Tokens._make([token_spec] * 5 + [P(rows, seq)])
    run = on_shards(on_shard, mesh, (specs, P(head_axes), state_spec), (token_spec, state_spec))
    return run(tokens, D, state.astype(jnp.float32))


def _scan_shard(
    name: str, size: int | None, platform: str, tokens: Tokens, D: Array, state: Array
) -> tuple[Array, Array]:
    length = tokens.x.shape[1]
    if length == 1:  # A single token needs no scan.
        state, y = reference.advance(D, state, jax.tree.map(lambda x: x[:, 0], tokens))
        return y[:, None], state
    if name == "reference":
        return reference.scan(tokens, D, state)
    size = min(size or tuning(platform).mamba2_chunk, length)
    if name == "pallas":
        from jaxmodel.ssm.mamba2.pallas import call  # Importing Pallas is slow.

        return call.scan(platform, tokens, D, state, size)
    return xla.scan(name, platform, tokens, D, state, size)


def _check(
    rows: str,
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    D: Array | None,
    z: Array | None,
    dt_bias: Array | None,
    state: Array | None,
    segment_ids: Array | None,
) -> None:
    sizes = check_shapes(
        x=(x, f"{rows} heads head_dim"),
        dt=(dt, f"{rows} heads"),
        A=(A, "heads"),
        B=(B, f"{rows} groups state"),
        C=(C, f"{rows} groups state"),
        D=(D, "heads head_dim" if D is not None and D.ndim > 1 else "heads"),
        z=(z, f"{rows} heads head_dim"),
        dt_bias=(dt_bias, "heads"),
        segment_ids=(segment_ids, rows),
        **{"initial_state" if "seq" in rows else "state": (state, "batch heads head_dim state")},
    )
    check_floating("x", x)
    if sizes["heads"] % sizes["groups"]:
        raise InputError(f"B's {sizes['groups']} groups must divide x's {sizes['heads']} heads")
