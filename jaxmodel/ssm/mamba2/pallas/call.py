"""Laying the scan's inputs out for the kernels, and joining the two as one differentiable call."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

from jaxmodel.ops.padding import pad_to_multiple
from jaxmodel.ssm.decays import Decays
from jaxmodel.ssm.mamba2.pallas import kernels
from jaxmodel.ssm.mamba2.reference import HeadState, Output, Skip, Tokens

_LANES = 128
_MAX_CHUNK = 512  # Beyond this, the backward kernel's (s, t) matrices overflow the VMEM of a v5e.
_MAX_CHANNELS = 512  # Of the heads in one program, for the same reason.


def scan(
    platform: str, tokens: Tokens, D: Skip, state: HeadState, size: int
) -> tuple[Output, HeadState]:
    """The output and the last state. On a TPU, a chunk is 128, 256, 384 or 512 tokens."""
    x, interpret = tokens.x, platform != "tpu"
    batch, length, heads, width = x.shape
    if not interpret:
        size = min(pl.cdiv(size, _LANES) * _LANES, _MAX_CHUNK)
    tokens = jax.tree.map(lambda x: pad_to_multiple(x, 1, size), tokens)
    _, padded, groups, state_width = tokens.B.shape
    factors, documents = _factors(platform, tokens, size)
    group_heads = heads // groups
    program_heads = max(
        count
        for count in range(1, group_heads + 1)
        if group_heads % count == 0 and (count == 1 or count * width <= _MAX_CHANNELS)
    )
    grid = _Grid(
        batch, heads, padded, width, state_width, group_heads, program_heads, size, interpret
    )
    B, C = tokens.B.swapaxes(1, 2), tokens.C.swapaxes(1, 2)
    y, state = _scan(grid, jnp.moveaxis(tokens.x, 1, -1), factors, B, C, documents, state)
    return (jnp.moveaxis(y, -1, 1)[:, :length] + D * x).astype(x.dtype), state


def _factors(platform: str, tokens: Tokens, size: int) -> tuple[Array, Array]:
    """`kernels.FACTORS` as (b, h, 4, seq), and the documents as (b, 1, seq).

    They are small, so XLA computes and differentiates them.
    """
    batch, length, heads = tokens.step.shape
    chunks = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[2:]), tokens)
    decays = Decays.of(platform, chunks.log_decay, chunks.resets)
    rows = (chunks.step, decays.total.mT, decays.from_start, decays.to_end)
    factors = jnp.stack([row.reshape(batch, length, heads).mT for row in rows], axis=2)
    documents = jnp.zeros(batch * length) if decays.documents is None else decays.documents
    return factors, documents.reshape(batch, 1, length)


@dataclasses.dataclass(frozen=True)
class _Grid:
    """One program for each row, run of `program_heads` heads, and chunk of `size` tokens."""

    batch: int
    heads: int
    length: int
    width: int
    state_width: int
    group_heads: int
    program_heads: int
    size: int
    interpret: bool

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.batch, self.heads // self.program_heads, self.length // self.size

    def blocks(self, reverse: bool) -> dict[str, pl.BlockSpec]:
        """The block of each kind of array."""

        def block(shape: tuple, place: Callable) -> pl.BlockSpec:
            last = self.shape[2] - 1
            return pl.BlockSpec(
                (None, *shape), lambda b, h, c: (b, *place(h, last - c if reverse else c))
            )

        heads, size, per_group = (
            self.program_heads,
            self.size,
            self.group_heads // self.program_heads,
        )
        state, keys = (heads, self.width, self.state_width), (None, size, self.state_width)
        return {
            "x": block((heads, self.width, size), lambda h, c: (h, 0, c)),
            "factors": block((heads, len(kernels.FACTORS), size), lambda h, c: (h, 0, c)),
            "keys": block(keys, lambda h, c: (jax.lax.div(h, per_group), c, 0)),
            "dkeys": block(keys, lambda h, c: (h, c, 0)),
            "documents": block((1, size), lambda h, c: (0, c)),
            "state": block(state, lambda h, c: (h, 0, 0)),
            "chunk_states": block((None, *state), lambda h, c: (c, h, 0, 0)),
        }

    def run(
        self,
        kernel: Callable,
        inputs: Sequence[tuple[str, Array]],
        outputs: Sequence[tuple[str, Any]],
    ) -> Sequence[Array]:
        """Call a kernel. Each input and output comes with its kind of block."""
        backward = kernel is kernels.backward
        blocks = self.blocks(reverse=backward)
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for _, x in outputs]
        arrays = [x for _, x in inputs]
        # The matmuls of one token: each head's with the chunk and the state, then the scores.
        within, state, scores = (2, 5, 3) if backward else (1, 2, 1)
        each = self.heads * self.width * (within * self.size + state * self.state_width)
        each += scores * self.shape[1] * self.size * self.state_width
        return pl.pallas_call(
            kernel,
            out_shape=shapes,
            grid=self.shape,
            in_specs=[blocks[kind] for kind, _ in inputs],
            out_specs=[blocks[kind] for kind, _ in outputs],
            scratch_shapes=[pltpu.VMEM((self.size, self.size), jnp.float32)] if backward else [],
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=("parallel", "parallel", "arbitrary")
            ),
            cost_estimate=pl.CostEstimate(
                flops=2 * self.batch * self.length * each,
                transcendentals=self.batch * self.length * self.heads * self.size,
                bytes_accessed=sum(
                    x.size * x.dtype.itemsize for x in jax.tree.leaves((arrays, shapes))
                ),
            ),
            interpret=self.interpret,
            name=f"ssd_{kernel.__name__}",
        )(*arrays)


_INPUTS = ("x", "factors", "keys", "keys", "documents", "state")


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scan(grid: _Grid, *arrays: Array) -> tuple[Array, Array]:
    outputs = [("x", arrays[0]), ("state", arrays[-1])]
    y, state = grid.run(kernels.forward, [*zip(_INPUTS, arrays, strict=True)], outputs)
    return y, state


def _forward(grid: _Grid, *arrays: Array) -> tuple:
    x, *_, state = arrays
    states = jax.ShapeDtypeStruct((grid.batch, grid.shape[2], *state.shape[1:]), jnp.float32)
    outputs = [("x", x), ("state", state), ("chunk_states", states)]
    y, state, chunk_states = grid.run(
        kernels.forward, [*zip(_INPUTS, arrays, strict=True)], outputs
    )
    return (y, state), (*arrays[:-1], chunk_states)


def _backward(grid: _Grid, residuals: tuple, cotangents: tuple) -> tuple:
    (x, factors, B, *_), (_, dfinal) = residuals, cotangents
    kinds = (*_INPUTS[:-1], "chunk_states", "x", "state")
    # Each program returns its own heads' share of the gradients of B and C.
    share = ("dkeys", jax.ShapeDtypeStruct((*grid.shape[:2], *B.shape[2:]), jnp.float32))
    dx, dfactors, *shares, dstate = grid.run(
        kernels.backward,
        [*zip(kinds, (*residuals, *cotangents), strict=True)],
        [("x", x), ("factors", factors), share, share, ("state", dfinal)],
    )
    dB, dC = (d.reshape(*B.shape[:2], -1, *B.shape[2:]).sum(2).astype(B.dtype) for d in shares)
    return dx, dfactors, dB, dC, None, dstate


_scan.defvjp(_forward, _backward)
