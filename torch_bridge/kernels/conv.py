"""The causal depthwise conv, and its update for one token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_bridge.kernels.functions import load, silu
from torch_bridge.kernels.launch import blocks, dense, launch, rows

_TOKENS, _BAND = 16, 128
# At least an element for each thread of a GPU. Two threads that shared one would race in place.
_ROW_BAND = 512


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    state: Tensor | None = None,
    lengths: Tensor | None = None,
    segment_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    (batch, length, channels), past = x.shape, len(weight) - 1
    y, final = x.new_empty(x.shape), x.new_empty(batch, past, channels)
    x, ids = rows(x), dense(segment_ids, torch.int32)
    operands = x, dense(weight), dense(bias), ids, y
    constants: dict = {"X_ROW": x.stride(0), "CHANNELS": channels, "PAST": past}
    launch(
        _conv_edges,
        batch * blocks(channels, _ROW_BAND),
        *(*operands, dense(state), dense(lengths), final, length),
        BAND=_ROW_BAND,
        **constants,
    )
    if length > past:
        jobs = batch * blocks(length - past, _TOKENS) * blocks(channels, _BAND)
        launch(_conv_interior, jobs, *operands, length, BAND=_BAND, TOKENS=_TOKENS, **constants)
    return y, final


def conv_step(
    x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, dtype: torch.dtype
) -> Tensor:
    (batch, _, channels), y, x = x.shape, x.new_empty(x.shape, dtype=dtype), rows(x)
    launch(
        _conv_step,
        batch * blocks(channels, _ROW_BAND),
        *(x, dense(weight), dense(bias), state, y),
        X_ROW=x.stride(0),
        CHANNELS=channels,
        PAST=len(weight) - 1,
        BAND=_ROW_BAND,
    )
    return y


@triton.jit
def _bias(BIAS, channel, in_band):
    bias = tl.zeros(channel.shape, tl.float32)
    if BIAS is not None:
        bias = load(BIAS + channel, in_band)
    return bias


@triton.jit(do_not_specialize=["length", "jobs"])
def _conv_interior(
    X, WEIGHT, BIAS, IDS, Y, length, jobs,
    X_ROW: tl.constexpr, CHANNELS: tl.constexpr, PAST: tl.constexpr,
    BAND: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """The outputs whose windows lie within `x`: all but the first `PAST` of each row."""
    BANDS: tl.constexpr = (CHANNELS + BAND - 1) // BAND
    token, spans = tl.arange(0, TOKENS), (length - PAST + TOKENS - 1) // TOKENS
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        row, start = tl.cast(job // BANDS // spans, tl.int64), job // BANDS % spans * TOKENS
        first, count = row * length + start, length - PAST - start
        channel = job % BANDS * BAND + tl.arange(0, BAND)
        in_tile = (token[:, None] < count) & (channel[None, :] < CHANNELS)
        y = tl.zeros((TOKENS, BAND), tl.float32) + _bias(BIAS, channel, channel < CHANNELS)[None, :]
        if IDS is not None:
            own = tl.load(IDS + first + PAST + token, mask=token < count, other=0)
        for tap in tl.static_range(PAST + 1):
            x = load(X + (first + tap) * X_ROW + token[:, None] * X_ROW + channel[None, :], in_tile)
            if IDS is not None:
                ids = tl.load(IDS + first + tap + token, mask=token < count, other=0)
                x *= tl.where((own - ids).to(tl.float32) == 0, 1.0, 0.0)[:, None]
            y += x * load(WEIGHT + tap * CHANNELS + channel, channel < CHANNELS)[None, :]
        outputs = Y + (first + PAST) * CHANNELS + token[:, None] * CHANNELS + channel[None, :]
        tl.store(outputs, silu(y), mask=in_tile)


@triton.jit
def _input(
    X, STATE, IDS, row, index, reader, length, channel,
    X_ROW: tl.constexpr, CHANNELS: tl.constexpr, PAST: tl.constexpr,
):  # fmt: skip
    """The input at `index` of a row, or zeros if the token `reader` is in another document.

    A negative index counts back into the state, which belongs to the row's first document.
    """
    token = row * length + tl.maximum(index, 0)
    x = load(X + token * X_ROW + channel, channel < CHANNELS)
    earlier = tl.zeros(channel.shape, tl.float32)
    if STATE is not None:
        slot = row * PAST + PAST + tl.minimum(index, -1)
        earlier = load(STATE + slot * CHANNELS + channel, channel < CHANNELS)
    x = tl.where(index < 0, earlier, x)
    if IDS is not None:
        x *= tl.where(tl.load(IDS + token) == tl.load(IDS + row * length + reader), 1.0, 0.0)
    return x


@triton.jit(do_not_specialize=["length", "jobs"])
def _conv_edges(
    X, WEIGHT, BIAS, IDS, Y, STATE, LENGTHS, FINAL, length, jobs,
    X_ROW: tl.constexpr, CHANNELS: tl.constexpr, PAST: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    """The first `PAST` outputs of each row, which read the old state, and the new state."""
    BANDS: tl.constexpr = (CHANNELS + BAND - 1) // BAND
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        row, channel = tl.cast(job // BANDS, tl.int64), job % BANDS * BAND + tl.arange(0, BAND)
        in_band = channel < CHANNELS
        for reader in range(tl.minimum(length, PAST)):
            y = _bias(BIAS, channel, in_band)
            for tap in range(PAST + 1):
                index = reader + tap - PAST
                x = _input(
                    X, STATE, IDS, row, index, reader, length, channel, X_ROW, CHANNELS, PAST
                )
                y += x * load(WEIGHT + tap * CHANNELS + channel, in_band)
            tl.store(Y + (row * length + reader) * CHANNELS + channel, silu(y), mask=in_band)
        real, last = length, length - 1
        if LENGTHS is not None:
            real = tl.load(LENGTHS + row).to(tl.int32)
        for slot in range(PAST):
            index = real + slot - PAST
            x = _input(X, STATE, IDS, row, index, last, length, channel, X_ROW, CHANNELS, PAST)
            tl.store(FINAL + (row * PAST + slot) * CHANNELS + channel, x, mask=in_band)


@triton.jit(do_not_specialize=["jobs"])
def _conv_step(
    X, WEIGHT, BIAS, STATE, Y, jobs,
    X_ROW: tl.constexpr, CHANNELS: tl.constexpr, PAST: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    BANDS: tl.constexpr = (CHANNELS + BAND - 1) // BAND
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        row, channel = tl.cast(job // BANDS, tl.int64), job % BANDS * BAND + tl.arange(0, BAND)
        in_band, slots = channel < CHANNELS, STATE + row * (PAST * CHANNELS) + channel
        y = _bias(BIAS, channel, in_band)
        for tap in tl.static_range(PAST + 1):
            if tap < PAST:
                x = load(slots + tap * CHANNELS, in_band)
            else:
                x = load(X + row * X_ROW + channel, in_band)
            y += x * load(WEIGHT + tap * CHANNELS + channel, in_band)
            if tap > 0:
                tl.store(slots + (tap - 1) * CHANNELS, x, mask=in_band)
        tl.store(Y + row * CHANNELS + channel, silu(y), mask=in_band)
