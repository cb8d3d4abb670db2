import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmodel
from jaxmodel.attention.paths import causal_attention
from jaxmodel.attention.splash import splash_attention
from tests.support import assert_close


def square_attention(q, k, v, ids):
    """The whole score matrix at once."""
    k, v = (jnp.repeat(x, q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    visible = np.tri(q.shape[2], dtype=bool) & (ids[:, :, None] == ids[:, None, :])
    return jax.nn.softmax(jnp.where(visible[:, None], q @ k.swapaxes(2, 3), -jnp.inf)) @ v


def check_against_square(attention, length, width):
    rng = np.random.default_rng(length)
    q, k, v, dy = (rng.normal(size=(2, h, length, width)).astype("f") for h in (6, 2, 2, 6))
    ids = np.cumsum(rng.random((2, length)) < 3 / length, axis=1, dtype=np.int32)

    def with_gradients(function):
        y, pull = jax.vjp(lambda *qkv: function(*qkv, ids), q * width**-0.25, k, v)
        return y, *pull(dy)

    got, want = (
        jax.jit(with_gradients, static_argnums=0)(f) for f in (attention, square_attention)
    )
    for name, a, b in zip(("y", "dq", "dk", "dv"), got, want, strict=True):
        assert_close(a, b, 1e-5, name)


@pytest.mark.parametrize(
    ("length", "mesh"), [(7, None), (650, None), (300, {"cp": 2, "tp": 2, "dp": 2}), (9, {"cp": 2})]
)
def test_blocks_equal_the_square(length, mesh):
    mesh = mesh and jaxmodel.make_mesh(**mesh)
    check_against_square(functools.partial(causal_attention, mesh=mesh), length, 5)


@pytest.mark.parametrize("mesh", [None, {"cp": 2, "tp": 2}])
def test_interpreted_splash_equals_the_square(mesh):
    mesh = mesh and jaxmodel.make_mesh(**mesh)
    check_against_square(functools.partial(splash_attention, mesh=mesh, interpret=True), 200, 64)


def test_memory_is_linear_in_the_length():
    def temporary_bytes(length):
        x = jax.ShapeDtypeStruct((1, 2, length, 16), jnp.float32)
        gradient = jax.grad(lambda *qkv: causal_attention(*qkv, None, None).sum(), (0, 1, 2))
        return jax.jit(gradient).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(20480) < 11 * temporary_bytes(2048)
