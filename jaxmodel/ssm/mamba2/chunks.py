"""One chunk of the Mamba2 recurrence as matmuls, forward and backward.

Letters: b batch, t and s tokens (t reads what s wrote), h heads, g groups, r heads of a group,
p head width, n state width.

The layouts keep `p` last throughout, so that no large array has its last axis transposed.
"""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmodel.ops.dots import dot, inner
from jaxmodel.ops.sums import sum_over
from jaxmodel.ssm.carry import Span
from jaxmodel.ssm.decays import Decays, log_decay_gradient
from jaxmodel.ssm.mamba2.reference import Output, Tokens

State = Float[Array, "b g n r p"]
Skip = Float[Array, "b 1 h p"]


def span(platform: str, chunk: Tokens) -> Span:
    """What a chunk does to the state."""
    decays = Decays.of(platform, chunk.log_decay, chunk.resets)
    return _span(decays, chunk.B, _weighted(chunk.x, decays.to_end * chunk.step))


def outputs(platform: str, chunk: Tokens, D: Skip, state: State) -> Output:
    """A chunk's output, given the state before it."""
    decays, x = Decays.of(platform, chunk.log_decay, chunk.resets), chunk.x
    B, C = _by_group(chunk.B, chunk), _by_group(chunk.C, chunk)
    mix = inner(C, B)[:, :, None] * decays.pairs(B.shape[1], writer_first=False)
    within = _from_heads(dot(mix.astype(x.dtype), _by_head(_weighted(x, chunk.step), chunk)))
    return (within + _read(C, state) * decays.from_start[..., None] + D * x).astype(x.dtype)


def backward_span(platform: str, chunk: Tokens, dy: Output) -> Span:
    """What a chunk does to the state's gradient, which travels from its end to its start."""
    decays = Decays.of(platform, chunk.log_decay, chunk.resets)
    return _span(decays, chunk.C, _weighted(dy, decays.from_start))


def gradients(
    platform: str, chunk: Tokens, D: Skip, state: State, dy: Output, dstate: State
) -> tuple[Tokens, Skip]:
    """The gradients of a chunk and of D, given the state before it and `dstate` after it."""
    total = functools.partial(sum_over, platform=platform)
    decays, x, step = Decays.of(platform, chunk.log_decay, chunk.resets), chunk.x, chunk.step
    B, C = _by_group(chunk.B, chunk), _by_group(chunk.C, chunk)
    pairs, scores = decays.pairs(B.shape[1], writer_first=True), inner(B, C)[:, :, None]

    # A token's write, `step * x`, reaches later tokens of the chunk and the final state.
    within = _from_heads(dot((scores * pairs).astype(x.dtype), _by_head(dy, chunk)))
    via_state = _read(B, dstate)
    dwrite = within + via_state * decays.to_end[..., None]
    dx = dwrite * step[..., None] + D * dy

    dmix = inner(_by_head(_weighted(x, step), chunk), _by_head(dy, chunk)) * pairs
    dscores = total(dmix.reshape(*dmix.shape[:3], -1), -2).reshape(scores[:, :, 0].shape)
    dscores = dscores.astype(x.dtype)
    written, read = _weighted(x, decays.to_end * step), _weighted(dy, decays.from_start)
    dB = dot(dscores, C) + inner(_by_group(written, chunk), _flat(dstate))
    dC = dot(dscores.mT, B) + inner(_by_group(read, chunk), _flat(state))

    dstep = total(dwrite * x, -1)
    through = total(_flat(state * dstate), -2).reshape(len(x), 1, *x.shape[2:]).sum(-1)
    to_state = total(via_state * x, -1) * decays.to_end * step
    # Taking these paths from the output would spare a matmul, but `D * x` drowns it there.
    paths = (dmix * scores).reshape(len(x), -1, *dmix.shape[-2:])
    from_state = total(_read(C, state) * dy, -1) * decays.from_start
    through = through * decays.from_start[:, -1:]
    dlog_decay = log_decay_gradient(platform, paths, from_state, to_state, through)
    dD = total((dy.astype(jnp.float32) * x).reshape(*x.shape[:2], -1), -2)
    dx, dB, dC = (d.astype(x.dtype) for d in (dx, dB.swapaxes(1, 2), dC.swapaxes(1, 2)))
    return Tokens(dx, dstep, dlog_decay, dB, dC, None), dD.reshape(D.shape)


def _span(decays: Decays, keys: Float[Array, "b t g n"], values: Output) -> Span:
    batch, size, groups, width = keys.shape
    values = values.reshape(batch, size, groups, -1, values.shape[-1])
    added = dot(jnp.moveaxis(keys, 1, -1), _flat(values).swapaxes(1, 2))
    decay = decays.from_start[:, -1].reshape(batch, groups, 1, -1, 1)
    return Span(decay, added.reshape(batch, groups, width, *values.shape[3:]))


def _read(keys: Float[Array, "b g t n"], state: State) -> Output:
    y = dot(keys, _flat(state)).swapaxes(1, 2)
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
