"""For each operation in `ops.kernels`: inputs of a given shape, its call, and its reference."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxmodel.attention.api import causal_attention
from jaxmodel.attention.cache import KVCache
from jaxmodel.config import MLPConfig, MoEConfig
from jaxmodel.moe import grouped_matmul
from jaxmodel.moe.placement import apply_experts
from jaxmodel.ops import sums
from jaxmodel.ops.matmul import Dense
from jaxmodel.sharding import make_mesh
from jaxmodel.ssm import gated_delta_rule, selective_scan, ssd

_EXPERTS = 8
_HEADS_AT_ONCE = 8  # The reference's gradient keeps a state for each token of each of them.


class Case(NamedTuple):
    """`run(*inputs)` asks for "auto", and `reference` is given the inputs in float32."""

    inputs: tuple[Array, ...]
    run: Callable[..., Any]
    reference: Callable[..., Any]


class Samples:
    """Seeded inputs of one type, for `tokens` tokens."""

    def __init__(self, dtype: str, tokens: int) -> None:
        self.dtype, self.tokens = dtype, tokens
        self._rng = np.random.default_rng(0)

    def normal(self, *shape: int, scale: float = 1.0) -> Array:
        return jnp.asarray(scale * self._rng.standard_normal(shape, np.float32), self.dtype)

    def log_uniform(self, low: float, high: float, *shape: int) -> Array:
        return jnp.asarray(np.exp(self._rng.uniform(np.log(low), np.log(high), shape)), jnp.float32)

    def documents(self) -> Array:
        """Three in one row, whose borders fall inside chunks."""
        borders = jnp.array([self.tokens // 5, self.tokens - 11])
        return jnp.digitize(jnp.arange(self.tokens), borders)[None]


def _mamba2(
    draw: Samples, heads: int, head_dim: int, groups: int, state: int, chunk: int | None = None
) -> Case:
    def run(
        x: Array, dt: Array, A: Array, B: Array, C: Array, D: Array, S: Array, **kw: Any
    ) -> Any:
        return ssd(x, dt, A, B, C, D=D, initial_state=S, segment_ids=draw.documents(), **kw)

    def reference(x: Array, dt: Array, A: Array, B: Array, C: Array, D: Array, S: Array) -> Any:
        B, C = (jnp.repeat(part, heads // groups, 2) for part in (B, C))
        return _head_by_head(run, (x, dt, A, B, C, D, S), (2, 2, 0, 2, 2, 0, 1))

    inputs = (
        draw.normal(1, draw.tokens, heads, head_dim),
        draw.log_uniform(1e-3, 0.3, 1, draw.tokens, heads),
        -draw.log_uniform(0.1, 16, heads),
        *(draw.normal(1, draw.tokens, groups, state) for _ in "BC"),
        draw.log_uniform(0.5, 2, heads),
        draw.normal(1, heads, head_dim, state).astype(jnp.float32),
    )
    return Case(inputs, functools.partial(run, chunk_size=chunk), reference)


def _mamba1(draw: Samples, channels: int, state: int, chunk: int | None = None) -> Case:
    inputs = (
        draw.normal(1, draw.tokens, channels),
        draw.log_uniform(1e-3, 0.3, 1, draw.tokens, channels),
        -draw.log_uniform(0.1, 16, channels, state),
        *(draw.normal(1, draw.tokens, state) for _ in "BC"),
    )
    run = functools.partial(selective_scan, segment_ids=draw.documents(), chunk_size=chunk)
    return _by_name(inputs, run)


def _delta(
    draw: Samples, heads: int, head_dim: int, key_heads: int, key_dim: int, chunk: int | None = None
) -> Case:
    def run(*parts: Array, **options: Any) -> Any:
        return gated_delta_rule(
            *parts[:-1], initial_state=parts[-1], segment_ids=draw.documents(), **options
        )

    def reference(q: Array, k: Array, *others: Array) -> Any:
        q, k = (jnp.repeat(part, heads // key_heads, 2) for part in (q, k))
        return _head_by_head(run, (q, k, *others), (2, 2, 2, 2, 2, 1))

    # The keys lean one way, as trained ones do, which is what strains the chunks' inverse.
    keys = draw.normal(1, draw.tokens, key_heads, key_dim) + draw.normal(key_dim, scale=2)
    inputs = (
        draw.normal(*keys.shape),
        keys,
        draw.normal(1, draw.tokens, heads, head_dim),
        -draw.log_uniform(1e-3, 1, 1, draw.tokens, heads),
        draw.log_uniform(0.1, 1, 1, draw.tokens, heads),
        draw.normal(1, heads, key_dim, head_dim).astype(jnp.float32),
    )
    return Case(inputs, functools.partial(run, chunk_size=chunk), reference)


def _head_by_head(run: Callable[..., Any], parts: tuple, head_axes: tuple[int, ...]) -> Any:
    """A scan's reference, a few heads at a time."""
    pairs = zip(parts, head_axes, strict=True)
    by_head = tuple(jnp.moveaxis(jnp.expand_dims(x, at + 1), at, 0) for x, at in pairs)
    one_head = jax.checkpoint(lambda parts: run(*parts, implementation="reference"))
    y, final = jax.lax.map(one_head, by_head, batch_size=_HEADS_AT_ONCE)
    return jnp.moveaxis(y[:, :, :, 0], 0, 2), jnp.moveaxis(final[:, :, 0], 0, 1)


def _attention(
    draw: Samples,
    heads: int,
    kv_heads: int,
    head_dim: int,
    packed: int,
    cached: int,
    value_dim: int | None = None,
    window: int | None = None,
) -> Case:
    def run(q: Array, k: Array, v: Array, **options: Any) -> Array:
        ids = draw.documents() if packed else None
        cache = KVCache(-k, -v, jnp.array([3]), jnp.array([draw.tokens - 7])) if cached else None
        return causal_attention(q, k, v, ids, cache=cache, window=window, **options)

    q = draw.normal(1, heads, draw.tokens, head_dim, scale=2 * head_dim**-0.5)
    k, v = (draw.normal(1, kv_heads, draw.tokens, n) for n in (head_dim, value_dim or head_dim))
    # A window longer than the sample would test nothing.
    window = window and min(window, draw.tokens // 2)
    return _by_name((q, k, v), run)


def _grouped_matmul(draw: Samples, inputs: int, outputs: int) -> Case:
    rows = 2 * draw.tokens
    # Uneven groups, one of them empty, and a few rows after the last.
    sizes = jnp.asarray(np.array([9, 1, 0, 4, 7, 3, 2, 6]) * (rows - 5) // 32)
    arrays = draw.normal(rows, inputs), draw.normal(len(sizes), inputs, outputs)
    return _by_name(arrays, functools.partial(grouped_matmul, group_sizes=sizes))


def _exchange(draw: Samples) -> Case | None:
    """Four devices, or two, and a load so uneven that four need a second round."""
    if jax.device_count() < 2 or jax.process_count() > 1:
        return None
    mesh, width = make_mesh(ep=4 if jax.device_count() >= 4 else 2), 128
    expert = MLPConfig(width=width, gated=False)
    config = MoEConfig(experts=_EXPERTS, expert=expert, implementation="xla")
    chosen = jnp.asarray(draw.log_uniform(1, _EXPERTS + 1, 4, draw.tokens // 4, 2) - 1, jnp.int32)

    def run(mesh: Any, x: Array, gates: Array, up: Array, down: Array) -> Array:
        weights, platform = {"up": up, "down": down}, jax.default_backend()
        return apply_experts(weights, x, chosen // 2, gates, config, mesh, platform)[0]

    inputs = (
        draw.normal(*chosen.shape[:2], width),
        draw.log_uniform(0.1, 1, *chosen.shape),
        *(draw.normal(_EXPERTS, width, width, scale=width**-0.5) for _ in range(2)),
    )
    return Case(inputs, functools.partial(run, mesh), functools.partial(run, None))


def _matmul(draw: Samples) -> Case:
    def run(x: Array, w: Array) -> Any:
        product = Dense(jax.default_backend())
        return product(x, w), product(x[:1], w)

    def reference(x: Array, w: Array) -> Any:
        y = jnp.matmul(x, w, precision="highest")
        return y, y[:1]

    return Case((draw.normal(draw.tokens, 256), draw.normal(256, 384)), run, reference)


def _sums(draw: Samples) -> Case:
    def run(x: Array) -> Any:
        x, on = x.astype(jnp.float32), jax.default_backend()
        return sums.sum_over(x, -2, on), sums.cumsum(x, -1, on), sums.group_sums(x, 4, on)

    def reference(x: Array) -> Any:
        return x.sum(-2), x.cumsum(-1), x.reshape(len(x), -1, 4).sum(-1).repeat(4, -1)

    return Case((draw.normal(draw.tokens, 64),), run, reference)


def _by_name(inputs: tuple[Array, ...], run: Callable[..., Any]) -> Case:
    return Case(inputs, run, functools.partial(run, implementation="reference"))


CASES: dict[str, Callable[..., Case | None]] = {
    "attention": _attention,
    "grouped matmul": _grouped_matmul,
    "expert exchange": _exchange,
    "mamba2 scan": _mamba2,
    "mamba1 scan": _mamba1,
    "delta rule": _delta,
    "matmul": _matmul,
    "sum": _sums,
}
"""Each takes `Samples` and a request's shape. None means that this machine cannot run it."""
