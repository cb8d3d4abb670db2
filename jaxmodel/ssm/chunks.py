"""One chunk of the Mamba2 recurrence as matmuls, forward and backward.

Letters: b batch, t and s tokens (t reads what s wrote), h heads, g groups, r heads of a group,
p head width, n state width.

The layouts keep `p` last throughout, so that no large array has its last axis transposed. Sums
are written as matmuls, which XLA's CPU backend runs several times faster than reductions.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxmodel.layers.linear import einsum, inner, matmul
from jaxmodel.ssm.carry import Span

State = Float[Array, "b g n r p"]
Output = Float[Array, "b t h p"]
Skip = Float[Array, "h p"]


class Tokens(NamedTuple):
    """The scan's inputs. Zeros are valid padding, since a step of zero changes nothing.

    `step` and `log_decay` are float32. `x`, `B` and `C` have the type that matmuls run in.
    """

    x: Float[Array, "b t h p"]
    step: Float[Array, "b t h"]
    log_decay: Float[Array, "b t h"]
    B: Float[Array, "b t g n"]
    C: Float[Array, "b t g n"]
    opens: Bool[Array, "b t"] | None


class Decays(NamedTuple):
    """The decays inside a chunk. None reaches from one document into another."""

    total: Float[Array, "b h t"]  # The running sum of the log decay.
    documents: Array | None  # How many have opened, up to each token.
    head: Float[Array, "b t h"]  # From the entering state to each token.
    tail: Float[Array, "b t h"]  # From each token to the leaving state.

    @classmethod
    def of(cls, chunk: Tokens) -> "Decays":
        earlier = jnp.tri(chunk.x.shape[1])
        total = einsum("bhs,ts->bht", chunk.log_decay.mT, earlier)
        head, tail = jnp.exp(total).mT, jnp.exp(total[..., -1:] - total).mT
        if chunk.opens is None:
            return cls(total, None, head, tail)
        documents = einsum("bs,ts->bt", chunk.opens.astype(jnp.float32), earlier)
        first, last = documents == 0, documents == documents[:, -1:]
        return cls(total, documents, head * first[..., None], tail * last[..., None])

    def pairs(self, groups: int, *, writer_first: bool) -> Float[Array, "b g r _ _"]:
        """The decay from each writer to each reader, as (t, s) or (s, t)."""

        def gaps(x: Array) -> Array:
            rows, columns = x[..., :, None], x[..., None, :]
            return columns - rows if writer_first else rows - columns

        sees = gaps(jnp.arange(self.total.shape[-1])) >= 0
        if self.documents is not None:
            sees = sees & (gaps(self.documents) == 0)[:, None, None]
        total = self.total.reshape(len(self.total), groups, -1, self.total.shape[-1])
        # Masked before `exp`, which would overflow where the writer comes after the reader.
        return jnp.exp(jnp.where(sees, gaps(total), -jnp.inf))


def span(chunk: Tokens) -> Span:
    """What a chunk does to the state."""
    decays = Decays.of(chunk)
    return _span(decays, chunk.B, _weighted(chunk.x, decays.tail * chunk.step))


def outputs(chunk: Tokens, D: Skip, state: State) -> Output:
    """A chunk's output, given the state that enters it."""
    decays, x = Decays.of(chunk), chunk.x
    B, C = _by_group(chunk.B, chunk), _by_group(chunk.C, chunk)
    mix = inner(C, B)[:, :, None] * decays.pairs(B.shape[1], writer_first=False)
    within = _from_heads(matmul(mix.astype(x.dtype), _by_head(_weighted(x, chunk.step), chunk)))
    return (within + _read(C, state) * decays.head[..., None] + D * x).astype(x.dtype)


def backward_span(chunk: Tokens, dy: Output) -> Span:
    """What a chunk does to the state's gradient, which travels from its end to its start."""
    decays = Decays.of(chunk)
    return _span(decays, chunk.C, _weighted(dy, decays.head))


def gradients(
    chunk: Tokens, D: Skip, state: State, dy: Output, dstate: State
) -> tuple[Tokens, Float[Array, "b 1 h p"]]:
    """The gradients of a chunk and of D, given its entering state and its leaving state's."""
    decays, x, step = Decays.of(chunk), chunk.x, chunk.step
    B, C = _by_group(chunk.B, chunk), _by_group(chunk.C, chunk)
    pairs, scores = decays.pairs(B.shape[1], writer_first=True), inner(B, C)[:, :, None]

    # A token's write, `step * x`, reaches later tokens of the chunk and the leaving state.
    within = _from_heads(matmul((scores * pairs).astype(x.dtype), _by_head(dy, chunk)))
    onward = _read(B, dstate)
    dwrite = within + onward * decays.tail[..., None]
    dx = dwrite * step[..., None] + D * dy

    dmix = inner(_by_head(_weighted(x, step), chunk), _by_head(dy, chunk)) * pairs
    dscores = _sum(dmix.reshape(*dmix.shape[:3], -1), -2).reshape(scores[:, :, 0].shape)
    dscores = dscores.astype(x.dtype)
    written, read = _weighted(x, decays.tail * step), _weighted(dy, decays.head)
    dB = matmul(dscores, C) + inner(_by_group(written, chunk), _flat(dstate))
    dC = matmul(dscores.mT, B) + inner(_by_group(read, chunk), _flat(state))

    # A token's decay scales every path that passes it. Paths start in the entering state or at
    # a token, and end at a token or in the leaving state. Both sums over `paths` use the same
    # float32 numbers, so those that start and end after a token cancel, even in bfloat16.
    paths = (dmix * scores).reshape(len(x), -1, *dmix.shape[-2:])
    ending = (_sum(paths, -2) - _sum(paths, -1)).mT + _sum(_read(C, state) * dy, -1) * decays.head
    leaving = _sum(onward * x, -1) * decays.tail * step
    through = _sum(_flat(state * dstate), -2).reshape(len(x), 1, *x.shape[2:]).sum(-1)
    before = jnp.tri(x.shape[1], k=-1)
    dlog_decay = (
        einsum("bsh,ts->bth", ending, 1 - before)
        + einsum("bsh,ts->bth", leaving, before)
        + through * decays.head[:, -1:]
    )
    dD = _sum((dy.astype(jnp.float32) * x).reshape(*x.shape[:2], -1), -2)
    dx, dB, dC = (d.astype(x.dtype) for d in (dx, dB.swapaxes(1, 2), dC.swapaxes(1, 2)))
    return Tokens(dx, _sum(dwrite * x, -1), dlog_decay, dB, dC, None), dD.reshape(-1, 1, *D.shape)


def _span(decays: Decays, keys: Float[Array, "b t g n"], values: Output) -> Span:
    batch, size, groups, width = keys.shape
    values = values.reshape(batch, size, groups, -1, values.shape[-1])
    added = matmul(jnp.moveaxis(keys, 1, -1), _flat(values).swapaxes(1, 2))
    decay = decays.head[:, -1].reshape(batch, groups, 1, -1, 1)
    return Span(decay, added.reshape(batch, groups, width, *values.shape[3:]))


def _read(keys: Float[Array, "b g t n"], state: State) -> Output:
    y = matmul(keys, _flat(state)).swapaxes(1, 2)
    return y.reshape(*y.shape[:2], -1, state.shape[-1])


def _weighted(x: Output, weights: Float[Array, "b t h"]) -> Output:
    return (x * weights[..., None]).astype(x.dtype)


def _flat(x: Float[Array, "b _ _ r p"]) -> Float[Array, "b _ _ r*p"]:
    return x.reshape(*x.shape[:3], -1)


def _by_group(x: Float[Array, "b t _ _"], chunk: Tokens) -> Float[Array, "b g t _"]:
    return x.reshape(*chunk.B.shape[:3], -1).swapaxes(1, 2)


def _by_head(x: Output, chunk: Tokens) -> Float[Array, "b g r t p"]:
    return jnp.moveaxis(x.reshape(*chunk.B.shape[:3], -1, x.shape[-1]), 1, 3)


def _from_heads(x: Float[Array, "b g r t p"]) -> Output:
    return x.reshape(len(x), -1, *x.shape[3:]).swapaxes(1, 2)


def _sum(x: Array, axis: int) -> Array:
    if axis == -1:
        return einsum("...i,i->...", x, jnp.ones(x.shape[-1]))
    return matmul(jnp.ones((*x.shape[:-2], 1, x.shape[-2])), x)[..., 0, :]
