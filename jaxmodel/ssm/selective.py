"""The Mamba-1 scan: its arguments, the choice of implementation, and its place on a mesh."""

from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from jaxmodel.sharding import target_platform
from jaxmodel.sharding.shards import cuts, on_shards
from jaxmodel.ssm import channels
from jaxmodel.ssm.arguments import (
    check_floating,
    check_settings,
    check_shapes,
    gate,
    openings,
    step_sizes,
)
from jaxmodel.ssm.carry import Span, states_around_shard
from jaxmodel.ssm.channels import Tokens

Implementation = Literal["auto", "associative", "sequential", "reference"]


def selective_scan(
    x: Float[Array, "batch seq channels"],
    dt: Float[Array, "batch seq channels"],
    A: Float[Array, "channels state"],
    B: Float[Array, "batch seq state"],
    C: Float[Array, "batch seq state"],
    *,
    chunk_size: int | None = None,
    D: Float[Array, " channels"] | None = None,
    z: Float[Array, "batch seq channels"] | None = None,
    dt_bias: Float[Array, " channels"] | None = None,
    dt_softplus: bool = False,
    initial_state: Float[Array, "batch channels state"] | None = None,
    segment_ids: Int[Array, "batch seq"] | None = None,
    implementation: Implementation = "auto",
    mesh: Mesh | None = None,
) -> tuple[Float[Array, "batch seq channels"], Float[Array, "batch channels state"]]:
    """The Mamba-1 scan (arXiv 2312.00752), in float32. For each channel:

        d = softplus(dt + dt_bias)
        S = exp(d * A) * S + d * x * B
        y = (S @ C + D * x) * silu(z)

    The options and results are those of `ssd`, but the step has no clamp, and there is no Pallas
    kernel. Except in the reference, the states of only one chunk exist at a time, and gradients
    keep one more for each chunk.
    """
    check_shapes(
        x=(x, "batch seq channels"),
        dt=(dt, "batch seq channels"),
        A=(A, "channels state"),
        B=(B, "batch seq state"),
        C=(C, "batch seq state"),
        D=(D, "channels"),
        z=(z, "batch seq channels"),
        dt_bias=(dt_bias, "channels"),
        initial_state=(initial_state, "batch channels state"),
        segment_ids=(segment_ids, "batch seq"),
    )
    check_floating("x", x)
    check_settings(implementation, get_args(Implementation), chunk_size)
    y, state = scan_steps(
        x,
        step_sizes(dt, dt_bias, dt_softplus),
        A,
        B,
        C,
        D=D,
        state=None if initial_state is None else initial_state.swapaxes(1, 2),
        segment_ids=segment_ids,
        implementation=implementation,
        chunk_size=chunk_size,
        mesh=mesh,
    )
    return gate(y, z).astype(x.dtype), state.swapaxes(1, 2)


def scan_steps(
    x: Array,
    step: Array,
    A: Array,
    B: Array,
    C: Array,
    *,
    D: Array | None,
    state: Float[Array, "batch state channels"] | None,
    segment_ids: Array | None,
    implementation: Implementation,
    chunk_size: int | None,
    mesh: Mesh | None,
) -> tuple[Array, Float[Array, "batch state channels"]]:
    """`selective_scan` before its gate, given the finished steps. A step of zero is padding."""
    batch, length, width = x.shape
    x, A, B, C = (part.astype(jnp.float32) for part in (x, A.T, B, C))
    state = jnp.zeros((batch, *A.shape), jnp.float32) if state is None else state
    on_cpu = target_platform(mesh) == "cpu"
    if implementation == "auto":
        implementation = "sequential" if on_cpu else "associative"
    rows, seq, cut = cuts(mesh, batch=batch, seq=length, channels=width)

    def scan(tokens: Tokens, A: Array, state: Array) -> tuple[Array, Array]:
        length = tokens.x.shape[1]
        if length == 1:
            state, y = channels.advance(A, state, jax.tree.map(lambda x: x[:, 0], tokens))
            return y[:, None], state
        if implementation == "reference":
            return channels.token_by_token(A, state, tokens)[::-1]
        within = channels.token_by_token if implementation == "sequential" else channels.all_at_once
        size = min(chunk_size or (32 if on_cpu else 64), length)
        return channels.chunked(within, A, state, tokens, size)[::-1]

    def on_shard(tokens: Tokens, A: Array, state: Array) -> tuple[Array, Array]:
        if seq is None:
            return scan(tokens, A, state)
        # There is no closed form as cheap as a matmul here, so a first pass finds the shard's span.
        decay = jnp.exp(tokens.step.sum(1)[:, None] * A)
        if tokens.opens is not None:
            decay = jnp.where(tokens.opens.any(1)[:, None, None], 0, decay)
        span = Span(decay, scan(tokens, A, jnp.zeros_like(state))[1])
        entering, final = states_around_shard(span, state, seq)
        return scan(tokens, A, entering)[0], final

    wide, narrow, held = P(rows, seq, cut), P(rows, seq), P(rows, None, cut)
    layout = Tokens._make([wide] * 2 + [narrow] * 3)
    y, state = on_shards(on_shard, mesh, (layout, P(None, cut), held), (wide, held))(
        Tokens(x, step, B, C, openings(segment_ids)), A, state.astype(jnp.float32)
    )
    return y if D is None else y + D.astype(jnp.float32) * x, state
