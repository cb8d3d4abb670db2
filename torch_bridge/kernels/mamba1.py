"""Mamba-1's scan and step. A job walks along one row with the state of a band of channels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_bridge.kernels.functions import load, silu, softplus
from torch_bridge.kernels.launch import blocks, dense, launch, rows, side

_STATE_TILE = 2048  # Entries of the state that one job holds.


def mamba1_scan(
    x: Tensor,
    dt: Tensor,
    A_log: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    initial_state: Tensor | None = None,
    mask: Tensor | None = None,
    segment_ids: Tensor | None = None,
    chunk_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """It goes token by token, so it has no use for `chunk_size`."""
    final = x.new_empty(len(x), *A_log.shape, dtype=torch.float32)
    flags = None if mask is None else mask.contiguous().view(torch.int8)
    layout = dense(initial_state), flags, dense(segment_ids, torch.int32)
    return _run(x, dt, A_log, B, C, D, z, dt_bias, dt_softplus, layout, final), final


def mamba1_step(
    x: Tensor,
    dt: Tensor,
    A_log: Tensor,
    B: Tensor,
    C: Tensor,
    state: Tensor,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
) -> Tensor:
    """A scan of one token, which writes its final state over its initial one."""
    return _run(x, dt, A_log, B, C, D, z, dt_bias, dt_softplus, (state, None, None), state)


def _run(
    x: Tensor,
    dt: Tensor,
    A_log: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    layout: tuple[Tensor | None, Tensor | None, Tensor | None],
    final: Tensor,
) -> Tensor:
    batch, channels, size = final.shape
    y, band = x.new_empty(x.shape), side(channels, _STATE_TILE // side(size))
    x, dt, B, C, z = rows(x), rows(dt), rows(B), rows(C), None if z is None else rows(z)
    launch(
        _mamba1_scan,
        batch * blocks(channels, band),
        *(x, dt, dense(A_log), B, C, dense(D), z, dense(dt_bias), *layout, y, final),
        len(x) // batch,
        X_ROW=x.stride(0),
        DT_ROW=dt.stride(0),
        B_ROW=B.stride(0),
        C_ROW=C.stride(0),
        Z_ROW=0 if z is None else z.stride(0),
        CHANNELS=channels,
        SIZE=size,
        BAND=band,
        SIZE_TILE=side(size),
        SOFTPLUS=dt_softplus,
    )
    return y


@triton.jit(do_not_specialize=["length", "jobs"])
def _mamba1_scan(
    X, DT, A_LOG, B, C, D, Z, DT_BIAS, INITIAL, MASK, IDS, Y, FINAL, length, jobs,
    X_ROW: tl.constexpr, DT_ROW: tl.constexpr, B_ROW: tl.constexpr, C_ROW: tl.constexpr,
    Z_ROW: tl.constexpr, CHANNELS: tl.constexpr, SIZE: tl.constexpr,
    BAND: tl.constexpr, SIZE_TILE: tl.constexpr, SOFTPLUS: tl.constexpr,
):  # fmt: skip
    BANDS: tl.constexpr = (CHANNELS + BAND - 1) // BAND
    entry = tl.arange(0, SIZE_TILE)
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        row, channel = tl.cast(job // BANDS, tl.int64), job % BANDS * BAND + tl.arange(0, BAND)
        in_band, tile = channel < CHANNELS, channel[:, None] * SIZE + entry[None, :]
        in_tile = (channel[:, None] < CHANNELS) & (entry[None, :] < SIZE)
        rates = -tl.exp(load(A_LOG + tile, in_tile))
        state = tl.zeros((BAND, SIZE_TILE), tl.float32)
        if INITIAL is not None:
            state = load(INITIAL + row * (CHANNELS * SIZE) + tile, in_tile)
        if D is not None:
            skip = load(D + channel, in_band)
        if DT_BIAS is not None:
            bias = load(DT_BIAS + channel, in_band)

        for index in range(length):
            token = row * length + index
            x = load(X + token * X_ROW + channel, in_band)
            step = load(DT + token * DT_ROW + channel, in_band)
            b = load(B + token * B_ROW + entry, entry < SIZE)
            c = load(C + token * C_ROW + entry, entry < SIZE)
            if DT_BIAS is not None:
                step += bias
            if SOFTPLUS:
                step = softplus(step)
            if MASK is not None:
                step *= tl.load(MASK + token).to(tl.float32)
            decay = tl.exp(step[:, None] * rates)
            if IDS is not None:
                continues = tl.load(IDS + token) == tl.load(IDS + token - tl.minimum(index, 1))
                decay *= tl.where(continues, 1.0, 0.0)
            state = state * decay + (x * step)[:, None] * b[None, :]
            y = tl.sum(state * c[None, :], 1)
            if D is not None:
                y += x * skip
            if Z is not None:
                y *= silu(load(Z + token * Z_ROW + channel, in_band))
            tl.store(Y + token * CHANNELS + channel, y, mask=in_band)
        tl.store(FINAL + row * (CHANNELS * SIZE) + tile, state, mask=in_tile)
