"""Attention over the whole score matrix, which every path is held against."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxmodel.attention.cache import KVCache
from tests.helpers import assert_close


def square_attention(q, k, v, ids, window=None):
    q, k, v = (jnp.repeat(x.astype(jnp.float32), q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    visible = np.tri(q.shape[2], dtype=bool)[None]
    if window:
        visible = visible & ~np.tri(q.shape[2], k=-window, dtype=bool)
    if ids is not None:
        visible = visible & (ids[:, :, None] == ids[:, None, :])
    return jax.nn.softmax(jnp.where(visible[:, None], q @ k.swapaxes(2, 3), -jnp.inf)) @ v


def check_against_square(
    attention,
    length,
    width,
    *,
    heads=(6, 2),
    packed=True,
    dtype="float32",
    tolerance=1e-5,
    value_width=None,
    **window,
):
    rng = np.random.default_rng(length)
    q, dy, k, v = (rng.normal(size=(2, h, length, width)) for h in np.repeat(heads, 2))
    q, dy, k, v = (jnp.asarray(x, dtype) for x in (q * width**-0.25, dy, k, v))
    dy, v = dy[..., :value_width], v[..., :value_width]
    ids = np.cumsum(rng.random((2, length)) < 3 / length, axis=1, dtype=np.int32)

    def with_gradients(function):
        y, pull = jax.vjp(lambda *qkv: function(*qkv, ids if packed else None, **window), q, k, v)
        return y, *pull(dy.astype(y.dtype))

    got, want = (
        jax.jit(with_gradients, static_argnums=0)(f) for f in (attention, square_attention)
    )
    for name, a, b in zip(("y", "dq", "dk", "dv"), got, want, strict=True):
        assert_close(a, b, tolerance, name)


def check_on_a_cache(attention, length, *, dtype="float32", tolerance=1e-5):
    """The second of two stacked caches of 600 slots, against each row's whole document.

    One row's cache is empty, one's begins and ends inside a block, and one's is full.
    """
    rng, spans = np.random.default_rng(length), [(40, 40), (270, 530), (0, 600), (3, 4)]
    shapes = [(4, 4, length, 8)] * 2 + [(4, 2, length, 8)] * 2 + [(2, 4, 2, 600, 8)] * 2
    q, dy, *rest = (rng.normal(size=shape).astype(jnp.dtype(dtype)) for shape in shapes)
    ids = (np.arange(length) >= np.array([2, 5, length, 1])[:, None]).astype(np.int32)

    def ours(q, k, v, keys, values):
        cache = KVCache(keys, values, *jnp.array(spans).T, layer=jnp.int32(1))
        return attention(q, k, v, ids, cache=cache)

    def joined(q, k, v, keys, values):
        """The cache's tokens come first, and those outside a row's span are another document."""
        start, end = np.array(spans).T[..., None]
        earlier = np.where((start <= np.arange(600)) & (np.arange(600) < end), 0, -1)
        pairs = ((jnp.zeros((4, 4, 600, 8), dtype), q), (keys[1], k), (values[1], v))
        whole = (jnp.concatenate(pair, 2) for pair in pairs)
        return square_attention(*whole, np.concatenate([earlier, ids], 1))[:, :, 600:]

    def with_gradients(function, *inputs):
        y, pull = jax.vjp(function, *inputs)
        return y, *pull(dy.astype(y.dtype))

    got, want = (jax.jit(with_gradients, static_argnums=0)(f, q, *rest) for f in (ours, joined))
    for name, a, b in zip(("y", "dq", "dk", "dv", "dkeys", "dvalues"), got, want, strict=True):
        assert_close(a, b, tolerance, name)
