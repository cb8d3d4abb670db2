"""Mamba2's scan and step. A job is a band of one head's channels, in one row of the batch."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_bridge.kernels.functions import load, softplus
from torch_bridge.kernels.launch import blocks, dense, for_ascend, launch, rows, side


class _Tuning(NamedTuple):
    """The precisions are the matmuls'. That for 16-bit inputs keeps 10 bits of a mantissa."""

    chunk: int
    state_entries: int
    float32_precision: str
    half_precision: str
    options: dict[str, int]


# An NPU has few cores with a large buffer each. A GPU has many, which hold a state in registers:
# a longer chunk or "ieee" would spill those, and more stages fill its shared memory.
_ASCEND = _Tuning(64, 8192, "ieee", "hf32", {})
_GPU = _Tuning(16, 4096, "tf32x3", "tf32", {"num_stages": 1})
_FLOAT32_MAX = torch.finfo(torch.float32).max


def mamba2_scan(
    x: Tensor,
    dt: Tensor,
    A_log: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    initial_state: Tensor | None = None,
    mask: Tensor | None = None,
    segment_ids: Tensor | None = None,
    chunk_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The chunks are as long as on-chip memory allows, whatever `chunk_size` is."""
    batch, length, heads, width = x.shape
    y = x.new_empty(x.shape)
    final = x.new_empty(batch, heads, width, B.shape[3], dtype=torch.float32)
    operands, constants = _operands(x, dt, A_log, B, C, D, dt_bias, dt_softplus, dt_limit)
    tuning = _tuning(x)
    launch(
        _mamba2_scan,
        batch * heads * blocks(width, constants["BAND"]),
        *operands,
        *(dense(initial_state), None if mask is None else mask.contiguous().view(torch.int8)),
        *(dense(segment_ids, torch.int32), y, final, length),
        matmuls=True,
        CHUNK=min(tuning.chunk, tuning.state_entries // constants["SIZE_TILE"]),  # For B and C.
        PRECISION=tuning.float32_precision if x.dtype == torch.float32 else tuning.half_precision,
        **tuning.options,
        **constants,
    )
    return y, final


def mamba2_step(
    x: Tensor,
    dt: Tensor,
    A_log: Tensor,
    B: Tensor,
    C: Tensor,
    state: Tensor,
    *,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
) -> Tensor:
    batch, heads, width = x.shape
    y = x.new_empty(x.shape)
    operands, constants = _operands(x, dt, A_log, B, C, D, dt_bias, dt_softplus, dt_limit)
    jobs = batch * heads * blocks(width, constants["BAND"])
    launch(_mamba2_step, jobs, *operands, state, y, **constants)
    return y


def _tuning(x: Tensor) -> _Tuning:
    return _ASCEND if for_ascend(x.device) else _GPU


def _operands(
    x: Tensor,
    dt: Tensor,
    A_log: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    dt_limit: tuple[float, float],
) -> tuple[tuple[Tensor | None, ...], dict[str, Any]]:
    """The leading arguments of both kernels, and their constants."""
    (heads, width), (groups, size) = x.shape[-2:], B.shape[-2:]
    x, dt, B, C = rows(x, 2), rows(dt), rows(B, 2), rows(C, 2)
    constants = {
        "X_ROW": x.stride(0),
        "DT_ROW": dt.stride(0),
        "B_ROW": B.stride(0),
        "C_ROW": C.stride(0),
        "HEADS": heads,
        "WIDTH": width,
        "GROUPS": groups,
        "SIZE": size,
        "BAND": side(width, min(_tuning(x).state_entries // side(size), 64)),
        "SIZE_TILE": side(size),
        "D_PER_CHANNEL": D is not None and D.numel() > heads,
        "SOFTPLUS": dt_softplus,
        "LOW": float(dt_limit[0]),
        "HIGH": float(min(dt_limit[1], _FLOAT32_MAX)),
    }
    return (x, dt, dense(A_log), B, C, dense(D), dense(dt_bias)), constants


@triton.jit
def _step_size(dt, DT_BIAS, head, SOFTPLUS: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr):
    if DT_BIAS is not None:
        dt += tl.load(DT_BIAS + head).to(tl.float32)
    if SOFTPLUS:
        dt = softplus(dt)
    return tl.minimum(tl.maximum(dt, LOW), HIGH)


@triton.jit
def _skip_weights(D, head, channel, WIDTH: tl.constexpr, D_PER_CHANNEL: tl.constexpr):
    weights = tl.zeros(channel.shape, tl.float32)
    if D is not None:
        if D_PER_CHANNEL:
            weights = load(D + head * WIDTH + channel, channel < WIDTH)
        else:
            weights += tl.load(D + head).to(tl.float32)
    return weights


@triton.jit(do_not_specialize=["length", "jobs"])
def _mamba2_scan(
    X, DT, A_LOG, B, C, D, DT_BIAS, INITIAL, MASK, IDS, Y, FINAL, length, jobs,
    X_ROW: tl.constexpr, DT_ROW: tl.constexpr, B_ROW: tl.constexpr, C_ROW: tl.constexpr,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr,
    BAND: tl.constexpr, SIZE_TILE: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr,
    D_PER_CHANNEL: tl.constexpr, SOFTPLUS: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr,
):  # fmt: skip
    """The state stays on the chip from the first chunk to the last."""
    BANDS: tl.constexpr = (WIDTH + BAND - 1) // BAND
    entry, token = tl.arange(0, SIZE_TILE), tl.arange(0, CHUNK)
    order = token.to(tl.float32)
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        row, head = tl.cast(job // (BANDS * HEADS), tl.int64), job // BANDS % HEADS
        channel = job % BANDS * BAND + tl.arange(0, BAND)
        columns = head * WIDTH + channel[None, :]
        group = head // (HEADS // GROUPS) * SIZE + entry[None, :]
        tile = (row * HEADS + head) * (WIDTH * SIZE) + channel[:, None] * SIZE + entry[None, :]
        in_tile = (channel[:, None] < WIDTH) & (entry[None, :] < SIZE)
        state = tl.zeros((BAND, SIZE_TILE), tl.float32)
        if INITIAL is not None:
            state = load(INITIAL + tile, in_tile)
        A_log = tl.load(A_LOG + head).to(tl.float32)
        rate = -tl.exp(A_log + tl.zeros((CHUNK,), tl.float32))
        skip = _skip_weights(D, head, channel, WIDTH, D_PER_CHANNEL)

        for start in range(0, length, CHUNK):
            first, count = row * length + start, length - start
            in_x = (token[:, None] < count) & (channel[None, :] < WIDTH)
            in_group = (token[:, None] < count) & (entry[None, :] < SIZE)
            step = load(DT + first * DT_ROW + head + token * DT_ROW, token < count)
            step = _step_size(step, DT_BIAS, head, SOFTPLUS, LOW, HIGH)
            if MASK is not None:
                step *= load(MASK + first + token, token < count)
            else:
                step = tl.where(order < count, step, 0.0)
            total = tl.cumsum(step * rate, 0)
            whole = tl.min(total, 0)  # The last, since every term is negative.
            from_start, to_end = tl.exp(total), tl.exp(tl.minimum(whole - total, 0.0)) * step
            # Above the diagonal the exponent is positive and would overflow, so it is clamped.
            pairs = tl.exp(tl.minimum(total[:, None] - total[None, :], 0.0)) * step[None, :]
            pairs = tl.where(order[:, None] >= order[None, :], pairs, 0.0)
            kept = tl.exp(whole + tl.zeros((SIZE_TILE,), tl.float32))
            if IDS is not None:
                # Documents are counted from that of the token before the chunk.
                before = tl.load(IDS + first - tl.minimum(start, 1))
                last = (tl.load(IDS + first + tl.minimum(count, CHUNK) - 1) - before).to(tl.float32)
                ids = tl.load(IDS + first + token, mask=token < count, other=0)
                document = (ids - before).to(tl.float32)
                pairs = tl.where(document[:, None] == document[None, :], pairs, 0.0)
                from_start = tl.where(document == 0, from_start, 0.0)
                to_end = tl.where(document == last, to_end, 0.0)
                kept *= tl.where(last == 0, 1.0, 0.0)

            x = load(X + first * X_ROW + token[:, None] * X_ROW + columns, in_x)
            b = load(B + first * B_ROW + token[:, None] * B_ROW + group, in_group)
            c = load(C + first * C_ROW + token[:, None] * C_ROW + group, in_group)
            scores = tl.dot(c, tl.trans(b), input_precision=PRECISION) * pairs
            y = tl.dot(c, tl.trans(state), input_precision=PRECISION) * from_start[:, None]
            y += x * skip[None, :]
            y += tl.dot(scores, x, input_precision=PRECISION)
            outputs = Y + first * (HEADS * WIDTH) + token[:, None] * (HEADS * WIDTH) + columns
            tl.store(outputs, y, mask=in_x)
            added = tl.dot(tl.trans(x * to_end[:, None]), b, input_precision=PRECISION)
            state = state * kept[None, :] + added
        tl.store(FINAL + tile, state, mask=in_tile)


@triton.jit(do_not_specialize=["jobs"])
def _mamba2_step(
    X, DT, A_LOG, B, C, D, DT_BIAS, STATE, Y, jobs,
    X_ROW: tl.constexpr, DT_ROW: tl.constexpr, B_ROW: tl.constexpr, C_ROW: tl.constexpr,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr,
    BAND: tl.constexpr, SIZE_TILE: tl.constexpr,
    D_PER_CHANNEL: tl.constexpr, SOFTPLUS: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr,
):  # fmt: skip
    BANDS: tl.constexpr = (WIDTH + BAND - 1) // BAND
    entry = tl.arange(0, SIZE_TILE)
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        row, head = tl.cast(job // (BANDS * HEADS), tl.int64), job // BANDS % HEADS
        channel = job % BANDS * BAND + tl.arange(0, BAND)
        group = head // (HEADS // GROUPS) * SIZE + entry
        tile = (row * HEADS + head) * (WIDTH * SIZE) + channel[:, None] * SIZE + entry[None, :]
        in_tile = (channel[:, None] < WIDTH) & (entry[None, :] < SIZE)
        zeros = tl.zeros((BAND,), tl.float32)
        step = tl.load(DT + row * DT_ROW + head).to(tl.float32) + zeros
        step = _step_size(step, DT_BIAS, head, SOFTPLUS, LOW, HIGH)
        decay = tl.exp(-step * tl.exp(tl.load(A_LOG + head).to(tl.float32) + zeros))
        x = load(X + row * X_ROW + head * WIDTH + channel, channel < WIDTH)
        b = load(B + row * B_ROW + group, entry < SIZE)
        c = load(C + row * C_ROW + group, entry < SIZE)
        state = load(STATE + tile, in_tile) * decay[:, None] + (x * step)[:, None] * b[None, :]
        tl.store(STATE + tile, state, mask=in_tile)
        y = tl.sum(state * c[None, :], 1)
        y += x * _skip_weights(D, head, channel, WIDTH, D_PER_CHANNEL)
        tl.store(Y + (row * HEADS + head) * WIDTH + channel, y, mask=channel < WIDTH)
