"""The gated delta rule beside transformers, and how a window's cost grows with the length."""

import statistics
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from benchmarks.harness import Row, compare, grid, interleaved
from benchmarks.scan import Arrays, Shape, in_jax, in_torch
from jaxmodel import Model, ModelConfig, ssm
from jaxmodel.attention.api import causal_attention
from jaxmodel.layers.parameters import abstract

GRID = [
    Shape(1, 2048, 32, 128, 16, 128),
    Shape(1, 2048, 16, 128, 16, 128),
    Shape(4, 512, 12, 128, 4, 128),
    Shape(2, 1024, 8, 256, 8, 128),
    Shape(8, 256, 16, 64, 8, 64),
]
WINDOWS = [(256, 2048), (1024, 4096)]
"""Each window, with the shorter of the two lengths."""


def ours(inputs: Arrays) -> jax.Array:
    return ssm.gated_delta_rule(**inputs)[0]


def transformers(inputs: Arrays, chunk_size: int) -> Any:
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    operands = (inputs[name] for name in ("q", "k", "v", "log_decay", "beta"))
    return torch_chunk_gated_delta_rule(*operands, chunk_size, use_qk_l2norm_in_kernel=True)[0]


def delta_row(shape: Shape, passes: str) -> Row:
    rng, sizes = np.random.default_rng(0), shape.arrays()
    q, k, v, dy = (rng.standard_normal(sizes[name], np.float32) for name in "BBxx")
    decay, beta = rng.random((2, *sizes["dt"]), np.float32)
    inputs = {"q": q, "k": k, "v": v, "log_decay": -decay / 8, "beta": beta}
    cotangent = dy if "backward" in passes else None
    peer = {n: in_torch(transformers, inputs, cotangent, chunk_size=n) for n in (32, 64, 128)}
    flops = 6 * v.size * shape.state * (1 if cotangent is None else 3)
    title = f"Delta rule, {passes}, {shape}".replace("groups", "key heads")
    return compare(title, in_jax(ours, inputs, cotangent), {"transformers": peer}, flops=flops)


def window_rows(window: int, length: int) -> Iterator[Row]:
    def attend(inputs: Arrays) -> jax.Array:
        return causal_attention(**inputs, window=window)

    def work(length: int) -> Any:
        q, dy, k, v = (
            np.random.default_rng(0).standard_normal((1, h, length, 64), np.float32)
            for h in (4, 4, 2, 2)
        )
        return in_jax(attend, {"q": q / 8, "k": k, "v": v}, dy)

    def cache_size(length: int) -> int:
        config = ModelConfig(pattern="*", hidden_size=256, attention={"window": window})
        cache = jax.eval_shape(lambda: Model(config, initializer=abstract).init_cache(1, length))
        return sum(leaf.size for leaf in jax.tree.leaves(cache.states))

    works = work(length), work(10 * length)
    interleaved(*works)  # The heap grows in the first rounds.
    ratios = [long / short for short, long in zip(*interleaved(*works), strict=True)]
    title = f"Window of {window}, {10 * length} tokens over {length}"
    spread = min(ratios), max(ratios)
    yield Row(f"{title}: time with backward", statistics.median(ratios), "x", spread, detail=True)
    yield Row(f"{title}: cache", cache_size(10 * length) / cache_size(length), "x", detail=True)


def rows() -> Iterator[Row]:
    if jax.default_backend() == "cpu":
        for passes, shapes in (("forward and backward", GRID), ("forward", GRID[::2])):
            yield from grid(f"Delta rule, {passes}", (delta_row(shape, passes) for shape in shapes))
    for window, length in WINDOWS:
        yield from window_rows(window, length)
