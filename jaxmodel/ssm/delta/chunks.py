"""One chunk of the gated delta rule as matmuls, forward and backward.

With S the state before the chunk, `a` and `e` each token's decay from its start and to its end,
and M the decays between tokens:

    T = (I + beta * (k kᵀ * M, below the diagonal))⁻¹
    U = T @ (beta * (v - a * k @ S))                    what each token writes
    y = a * q @ S + (q kᵀ * M) @ U
    S = a[-1] * S + (e * k)ᵀ @ U

Letters: b batch, t and s tokens (t reads what s wrote), h heads, n key width, p value width.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmodel.ops.dots import dot, inner
from jaxmodel.ops.kernels import tuning
from jaxmodel.ops.sums import sum_over
from jaxmodel.ssm.carry import MatrixSpan
from jaxmodel.ssm.decays import Decays, log_decay_gradient
from jaxmodel.ssm.delta.inverse import unit_lower_inverse
from jaxmodel.ssm.delta.reference import Output, State, Tokens


class Chunk(NamedTuple):
    """All that follows from a chunk's tokens without a state, with the heads first."""

    q: Float[Array, "b h t n"]
    k: Float[Array, "b h t n"]
    v: Float[Array, "b h t p"]
    beta: Float[Array, "b h t 1"]
    from_start: Float[Array, "b h t 1"]
    to_end: Float[Array, "b h t 1"]
    pairs: Float[Array, "b h t s"]
    reads: Float[Array, "b h t s"]  # q kᵀ * M
    overlaps: Float[Array, "b h t s"]  # k kᵀ * M, below the diagonal
    inverse: Float[Array, "b h t s"]

    @classmethod
    def of(cls, platform: str, tokens: Tokens) -> "Chunk":
        size, heads = tokens.beta.shape[1:]
        decays = Decays.of(platform, tokens.log_decay, tokens.resets)
        pairs = decays.pairs(1, writer_first=False)[:, 0]
        q, k, v = (x.swapaxes(1, 2) for x in tokens[:3])
        q, k, qk, kk = (
            jnp.repeat(x, heads // x.shape[1], axis=1) for x in (q, k, inner(q, k), inner(k, k))
        )
        beta, from_start, to_end = (
            x.mT[..., None] for x in (tokens.beta, decays.from_start, decays.to_end)
        )
        overlaps = jnp.where(jnp.tri(size, k=-1, dtype=bool), kk * pairs, 0)
        inverse = unit_lower_inverse(beta * overlaps, tuning(platform).whole_inverse)
        return cls(q, k, v, beta, from_start, to_end, pairs, qk * pairs, overlaps, inverse)

    @property
    def decay(self) -> Float[Array, "b h 1 1"]:
        return self.from_start[:, :, -1:]

    def dot(self, a: Array, b: Array) -> Array:
        """`a @ b`, multiplied in the tokens' type."""
        return dot(a.astype(self.v.dtype), b)

    def inner(self, a: Array, b: Array) -> Array:
        return inner(a.astype(self.v.dtype), b)

    def solve(self, x: Array, transposed: bool = False) -> Array:
        """`T @ x` in float32. On nearly equal keys its terms cancel, which bfloat16 would spoil."""
        return dot(self.inverse.mT if transposed else self.inverse, x)

    def errors(self, state: State) -> Float[Array, "b h t p"]:
        """How far each value is from what the state gives for its key."""
        return self.v - self.from_start * self.dot(self.k, state)


def forward(chunk: Chunk, state: State) -> tuple[State, Output]:
    """The state after the chunk and its output, given the state before it."""
    writes = chunk.solve(chunk.beta * chunk.errors(state))
    y = chunk.from_start * chunk.dot(chunk.q, state) + chunk.dot(chunk.reads, writes)
    after = chunk.decay * state + chunk.dot((chunk.to_end * chunk.k).mT, writes)
    return after, y.swapaxes(1, 2).astype(chunk.v.dtype)


def _erasure(chunk: Chunk) -> tuple[Float[Array, "b h t n"], Float[Array, "b h n n"]]:
    """What the writes subtract for each row of the state, and so how the chunk mixes those rows."""
    erased = chunk.solve(chunk.beta * chunk.from_start * chunk.k)
    kept = chunk.decay * jnp.eye(chunk.k.shape[-1])
    return erased, kept - chunk.dot((chunk.to_end * chunk.k).mT, erased)


def span(chunk: Chunk) -> MatrixSpan:
    """What a chunk does to the state."""
    writes = chunk.solve(chunk.beta * chunk.v)
    return MatrixSpan(_erasure(chunk)[1], chunk.dot((chunk.to_end * chunk.k).mT, writes))


def backward_span(chunk: Chunk, dy: Output) -> MatrixSpan:
    """What a chunk does to the state's gradient, which travels from its end to its start."""
    erased, mix = _erasure(chunk)
    readers = chunk.from_start * chunk.q - chunk.dot(chunk.reads, erased)
    return MatrixSpan(mix.mT, chunk.dot(readers.mT, dy.swapaxes(1, 2)))


def backward(
    platform: str, chunk: Chunk, groups: int, state: State, dy: Output, dstate: State
) -> tuple[State, Tokens]:
    """The gradients of `state` and of the tokens, given `dstate` of the state after the chunk."""
    total, dot, inner = functools.partial(sum_over, platform=platform), chunk.dot, chunk.inner
    q, k, beta, from_start, to_end = chunk.q, chunk.k, chunk.beta, chunk.from_start, chunk.to_end
    errors, dy = chunk.errors(state), dy.swapaxes(1, 2)
    writes = chunk.solve(beta * errors)
    dwrites = dot(chunk.reads.mT, dy) + to_end * dot(k, dstate)
    dscaled = chunk.solve(dwrites, transposed=True)
    dv = beta * dscaled
    dread, dlooked_up = from_start * dy, from_start * dv
    before = chunk.decay * dstate + dot(q.mT, dread) - dot(k.mT, dlooked_up)

    # The inverse's gradient, -Tᵀ dT Tᵀ, is this product of two arrays that are already here.
    dlower, dreads = -inner(dscaled, writes), inner(dy, writes)
    dqk = dreads * chunk.pairs
    dkk = jnp.where(jnp.tri(q.shape[2], k=-1, dtype=bool), beta * dlower * chunk.pairs, 0)
    dq_state, dk_state = inner(dread, state), -inner(dlooked_up, state)
    dk_end = to_end * inner(writes, dstate)
    dq = dq_state + dot(dqk, k)
    dk = dk_state + dk_end + dot(dqk.mT, q) + dot(dkk + dkk.mT, k)
    dbeta = total(dscaled * errors, -1) + total(dlower * chunk.overlaps, -1)

    through = total((state * dstate).reshape(*state.shape[:2], -1), -1) * chunk.decay[..., 0, 0]
    dlog_decay = log_decay_gradient(
        platform,
        (dreads * chunk.reads + beta * dlower * chunk.overlaps).mT,
        total(dq_state * q + dk_state * k, -1).mT,
        total(dk_end * k, -1).mT,
        through[:, None],
    )

    def by_key_head(x: Array) -> Array:
        return functools.reduce(
            jnp.add, jnp.unstack(x.reshape(len(x), groups, -1, *x.shape[2:]), axis=2)
        )

    dq, dk, dv = (x.swapaxes(1, 2).astype(q.dtype) for x in (by_key_head(dq), by_key_head(dk), dv))
    return before, Tokens(dq, dk, dv, dlog_decay, dbeta.mT, None)
