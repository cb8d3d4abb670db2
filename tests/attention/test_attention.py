import functools

import jax
import jax.numpy as jnp
import pytest

import jaxmodel
from jaxmodel.attention.paths import causal_attention
from tests.attention.square import check_against_square


@pytest.mark.parametrize(
    ("length", "mesh"), [(7, None), (650, None), (300, {"cp": 2, "tp": 2, "dp": 2}), (9, {"cp": 2})]
)
def test_blocks_equal_the_square(length, mesh):
    mesh = mesh and jaxmodel.make_mesh(**mesh)
    check_against_square(functools.partial(causal_attention, mesh=mesh), length, 5)


def test_memory_is_linear_in_the_length():
    def temporary_bytes(length):
        x = jax.ShapeDtypeStruct((1, 2, length, 16), jnp.float32)
        gradient = jax.grad(lambda *qkv: causal_attention(*qkv, None, None).sum(), (0, 1, 2))
        return jax.jit(gradient).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(20480) < 11 * temporary_bytes(2048)
