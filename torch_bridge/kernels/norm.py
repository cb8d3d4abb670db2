"""The gated RMSNorm. A job is one group of channels, for as many tokens as fill a tile."""

import triton
import triton.language as tl
from torch import Tensor

from torch_bridge.kernels.functions import load, silu
from torch_bridge.kernels.launch import blocks, dense, launch, rows, side

_TILE = 2048


def gated_rms_norm(
    x: Tensor, gate: Tensor, scale: Tensor, eps: float, group_size: int, norm_before_gate: bool
) -> Tensor:
    y, band = gate.new_empty(x.shape), side(group_size, _TILE)
    x, gate = rows(x), rows(gate)
    (length, width), tokens = x.shape, min(_TILE // band, 16)
    launch(
        _gated_rms_norm,
        blocks(length, tokens) * (width // group_size),
        *(x, gate, dense(scale), y, eps, length),
        X_ROW=x.stride(0),
        GATE_ROW=gate.stride(0),
        WIDTH=width,
        SIZE=group_size,
        SCALE_STEP=group_size if len(scale) == width else 0,
        BAND=band,
        TOKENS=tokens,
        NORM_FIRST=norm_before_gate,
    )
    return y


@triton.jit(do_not_specialize=["length", "jobs"])
def _gated_rms_norm(
    X, GATE, SCALE, Y, eps, length, jobs,
    X_ROW: tl.constexpr, GATE_ROW: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr,
    SCALE_STEP: tl.constexpr, BAND: tl.constexpr, TOKENS: tl.constexpr, NORM_FIRST: tl.constexpr,
):  # fmt: skip
    """A group that is wider than a tile is read twice: for its mean square, and for the result."""
    GROUPS: tl.constexpr = WIDTH // SIZE
    token = tl.arange(0, TOKENS)[:, None]
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        start, group = job // GROUPS * TOKENS, job % GROUPS
        first, count = tl.cast(start, tl.int64), length - start
        inputs, gates = X + first * X_ROW + group * SIZE, GATE + first * GATE_ROW + group * SIZE
        squares = tl.zeros((TOKENS,), tl.float32)
        if SIZE > BAND:
            for offset in range(0, SIZE, BAND):
                column = offset + tl.arange(0, BAND)[None, :]
                in_tile = (token < count) & (column < SIZE)
                x = load(inputs + token * X_ROW + column, in_tile)
                if not NORM_FIRST:
                    x *= silu(load(gates + token * GATE_ROW + column, in_tile))
                squares += tl.sum(x * x, 1)
        for offset in range(0, SIZE, BAND):
            channel = offset + tl.arange(0, BAND)
            in_tile = (token < count) & (channel[None, :] < SIZE)
            x = load(inputs + token * X_ROW + channel[None, :], in_tile)
            y = x * silu(load(gates + token * GATE_ROW + channel[None, :], in_tile))
            total = squares
            if SIZE <= BAND:
                total = tl.sum(x * x if NORM_FIRST else y * y, 1)
            y *= tl.rsqrt(total / SIZE + eps)[:, None]
            y *= load(SCALE + group * SCALE_STEP + channel, channel < SIZE)[None, :]
            outputs = Y + first * WIDTH + group * SIZE + token * WIDTH + channel[None, :]
            tl.store(outputs, y, mask=in_tile)
