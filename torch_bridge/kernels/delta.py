"""The gated delta rule's step. A job is a band of one head's values, in one row of the batch."""

import triton
import triton.language as tl
from torch import Tensor

from torch_bridge.kernels.functions import load
from torch_bridge.kernels.launch import blocks, dense, launch, rows, side

_STATE_TILE = 4096  # Entries of the state that one job holds.
_NORM_EPS = 1e-6


def delta_step(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> Tensor:
    (batch, heads, size, width), key_heads = state.shape, k.shape[1]
    y, band = v.new_empty(v.shape), side(width, _STATE_TILE // side(size))
    q, k, v = rows(q, 2), rows(k, 2), rows(v, 2)
    launch(
        _delta_step,
        batch * heads * blocks(width, band),
        *(q, k, v, dense(log_decay), dense(beta), state, y, _NORM_EPS, size**-0.5),
        Q_ROW=q.stride(0),
        K_ROW=k.stride(0),
        V_ROW=v.stride(0),
        HEADS=heads,
        KEY_HEADS=key_heads,
        SIZE=size,
        WIDTH=width,
        BAND=band,
        SIZE_TILE=side(size),
    )
    return y


@triton.jit
def _unit(x, eps):
    return x * tl.rsqrt(tl.sum(x * x, 0) + eps + tl.zeros(x.shape, tl.float32))


@triton.jit(do_not_specialize=["jobs"])
def _delta_step(
    Q, K, V, LOG_DECAY, BETA, STATE, Y, eps, scale, jobs,
    Q_ROW: tl.constexpr, K_ROW: tl.constexpr, V_ROW: tl.constexpr,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
    BAND: tl.constexpr, SIZE_TILE: tl.constexpr,
):  # fmt: skip
    BANDS: tl.constexpr = (WIDTH + BAND - 1) // BAND
    entry = tl.arange(0, SIZE_TILE)
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        row, head = tl.cast(job // (BANDS * HEADS), tl.int64), job // BANDS % HEADS
        channel = job % BANDS * BAND + tl.arange(0, BAND)
        key, lane = head // (HEADS // KEY_HEADS) * SIZE + entry, row * HEADS + head
        tile = lane * (SIZE * WIDTH) + entry[:, None] * WIDTH + channel[None, :]
        in_tile = (entry[:, None] < SIZE) & (channel[None, :] < WIDTH)
        q = _unit(load(Q + row * Q_ROW + key, entry < SIZE), eps)[:, None]
        k = _unit(load(K + row * K_ROW + key, entry < SIZE), eps)[:, None]
        v = load(V + row * V_ROW + head * WIDTH + channel, channel < WIDTH)
        decay = tl.exp(tl.load(LOG_DECAY + lane) + tl.zeros((BAND,), tl.float32))
        state = load(STATE + tile, in_tile) * decay[None, :]
        state += k * ((v - tl.sum(state * k, 0)) * tl.load(BETA + lane))[None, :]
        tl.store(STATE + tile, state, mask=in_tile)
        tl.store(Y + lane * WIDTH + channel, tl.sum(state * q, 0) * scale, mask=channel < WIDTH)
