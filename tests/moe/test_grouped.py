"""The grouped matmul and its gradients, against a float64 loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxmodel.errors import InputError
from jaxmodel.moe import grouped_matmul
from jaxmodel.moe.megablox import megablox_matmul
from tests.moe.support import noise
from tests.support import assert_close

interpreted = functools.partial(megablox_matmul, interpret=True)


@functools.partial(jax.jit, static_argnums=0)
def with_gradients(product, x, weights, sizes, dy):
    y, pull_back = jax.vjp(lambda x, weights: product(x, weights, sizes), x, weights)
    return y, *pull_back(dy)


def check(product, rows, inputs, outputs, sizes, dtype=jnp.float32, tolerance=1e-5):
    shapes = (rows, inputs), (len(sizes), inputs, outputs), (rows, outputs)
    x, weights, dy = (noise(*shape, seed=i).astype(dtype) for i, shape in enumerate(shapes))
    x[sum(sizes) :] = dy[sum(sizes) :] = np.nan  # Rows of no group must reach no result.
    got = with_gradients(product, x, weights, np.array(sizes, np.int32), dy)
    x, weights, dy = (array.astype(np.float64) for array in (x, weights, dy))
    y, dx, dw = (np.zeros_like(array) for array in (dy, x, weights))
    for group, end in enumerate(np.cumsum(sizes)):
        run = slice(end - sizes[group], end)
        y[run], dx[run] = x[run] @ weights[group], dy[run] @ weights[group].T
        dw[group] = x[run].T @ dy[run]
    for name, value, want in zip(("y", "dx", "dw"), got, (y, dx, dw), strict=True):
        assert value.dtype == dtype
        assert_close(value, want, tolerance, name)


@settings(max_examples=60)
@given(st.sampled_from([1, 3, 13, 150, 1300]), st.lists(st.floats(0, 1.2), min_size=5, max_size=5))
def test_any_groups(rows, cuts):
    ends = np.sort(np.minimum(cuts, 1) * rows).round().astype(int)
    check(grouped_matmul, rows, 7, 5, np.diff(ends, prepend=0).tolist())


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "sizes"),
    [(300, 650, 530, [0, 131, 0, 5, 140, 0]), (5, 12, 10, [0, 0, 0]), (2, 24, 40, [1, 0, 1])],
)
def test_the_tpu_kernel_with_empty_groups_and_widths_that_no_tile_divides(
    rows, inputs, outputs, sizes
):
    check(interpreted, rows, inputs, outputs, sizes)


@pytest.mark.parametrize("product", [grouped_matmul, interpreted])
def test_bfloat16(product):
    check(product, 70, 24, 40, [50, 0, 3, 17], jnp.bfloat16, tolerance=2**-7)


def test_no_rows():
    assert grouped_matmul(noise(0, 3), noise(2, 3, 4), [0, 0]).shape == (0, 4)


@pytest.mark.parametrize(
    ("inputs", "sizes", "message"),
    [
        (4, [2, 3], r"\(5, 4\), \(2, 3, 4\)"),
        (3, [5], r"\(1,\)"),
        (3, [2.0, 3.0], "integer"),
        (3, [4, 2], "sum 6"),
        (3, [-1, 2], "least is -1"),
    ],
)
def test_bad_input(inputs, sizes, message):
    with pytest.raises(InputError, match=message):
        grouped_matmul(noise(5, inputs), noise(2, 3, 4), sizes)
