"""Every TPU kernel, forward and backward, in the TPU interpreter against a plain reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic.interpret import interpret_pallas_call
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxmodel.attention import splash
from jaxmodel.attention.api import causal_attention
from jaxmodel.moe.grouped import megablox
from jaxmodel.ops import kernels
from jaxmodel.sharding import make_mesh
from tests.attention.square import check_against_square, check_on_a_cache
from tests.moe.loop import check_against_loop
from tests.ops.tpu import interpreter
from tests.ssm.cases import assert_all_close, definition, differentiated, random_inputs, segments

BFLOAT16 = 4 * 2**-7  # A few roundings to eight bits.


def test_the_interpreter_shows_unwritten_memory_and_a_race():
    def kernel(x_ref, y_ref):
        y_ref[:1] = x_ref[:1]

    def copy_a_row(cores):
        x = jnp.ones((8, 128))
        parallel = pltpu.CompilerParams(dimension_semantics=("parallel",))
        with interpreter(cores):
            return np.asarray(pl.pallas_call(kernel, x, grid=cores, compiler_params=parallel)(x))

    assert np.isnan(copy_a_row(1)).all(1).tolist() == [False] + [True] * 7
    with pytest.raises(AssertionError, match="RACE"):
        copy_a_row(2)


@pytest.mark.parametrize(
    ("repeats", "packed", "dtype", "tolerance", "cores"),
    [
        # So wide that a program takes one head, and a group's gradients are summed over programs.
        (40, True, "float32", 1e-4, 2),
        (1, False, "bfloat16", BFLOAT16, 1),
    ],
)
def test_the_scan(monkeypatch, repeats, packed, dtype, tolerance, cores):
    monkeypatch.setattr("jaxmodel.ssm.mamba2.api.target_platform", lambda mesh: "tpu")
    inputs = random_inputs("mamba2", length=300, heads=4)
    inputs["A"] /= 20  # A state lasts for several chunks of 128.
    inputs |= {name: np.tile(inputs[name], repeats) for name in ("x", "z", "D")}
    inputs["initial_state"] = np.tile(inputs["initial_state"], (repeats, 1))
    inputs |= {name: inputs[name].astype(dtype) for name in ("x", "dt", "B", "C", "z")}
    ids = segments(300, [128, 255, 256, 299], [200]) if packed else None
    with interpreter(cores):
        # A TPU rounds the chunk up to 128, and the last one is then partly filled.
        scan = differentiated.__wrapped__("mamba2", implementation="pallas", chunk_size=100)
        got = jax.device_get(scan(inputs, ids))
    exact = {name: np.asarray(x, np.float32) for name, x in inputs.items()}
    assert_all_close((got["y"], got["state"]), definition(exact, ids), tolerance)
    assert_all_close(
        got, differentiated("mamba2", implementation="reference")(exact, ids), tolerance
    )


@pytest.fixture
def parallel_rows(monkeypatch):
    declared = interpret_pallas_call._get_parallel_dim_semantics

    def with_rows(params, rank):
        """The interpreter overlooks the grid axis that `vmap` adds. Mosaic makes it parallel."""
        own = declared(params, rank)
        return (True,) * (rank - len(own)) + own

    monkeypatch.setattr(interpret_pallas_call, declared.__name__, with_rows)


@pytest.mark.parametrize(
    ("length", "mesh", "options"),
    [
        (200, {"cp": 2, "tp": 2}, {"heads": (4, 2)}),
        (400, {"cp": 2}, {"heads": (1, 1), "window": 70, "value_width": 40}),
        (300, None, {"heads": (1, 1), "packed": False, "dtype": "bfloat16", "tolerance": BFLOAT16}),
    ],
)
@pytest.mark.usefixtures("parallel_rows")
def test_splash_attention(length, mesh, options):
    attention = functools.partial(splash.attention, mesh=mesh and make_mesh(**mesh))
    with interpreter():
        check_against_square(attention, length, 64, **options)


@pytest.mark.usefixtures("parallel_rows")
@pytest.mark.parametrize("mesh", [None, pytest.param({"cp": 2, "tp": 2}, marks=pytest.mark.slow)])
def test_splash_attention_on_a_cache(monkeypatch, mesh):
    monkeypatch.setattr("jaxmodel.attention.api.target_platform", lambda mesh: "tpu")
    monkeypatch.setitem(kernels.TUNING, "tpu", kernels.Tuning(kv_block=256))
    mesh = mesh and make_mesh(**mesh)
    attention = functools.partial(causal_attention, implementation="splash", mesh=mesh)
    with interpreter():
        check_on_a_cache(attention, 20, dtype="bfloat16", tolerance=BFLOAT16)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "sizes", "options"),
    [
        # Widths that no tile divides, a group across two tiles, and a tile after the last group.
        (400, 650, 530, [0, 131, 0, 5, 140, 0], {}),
        (400, 650, 530, [0, 0, 0, 0, 0, 0], {}),
        (70, 24, 40, [50, 0, 3, 15], {"dtype": jnp.bfloat16, "tolerance": 2**-7}),
    ],
)
def test_megablox(rows, inputs, outputs, sizes, options):
    with interpreter():
        check_against_loop(megablox.matmul, rows, inputs, outputs, sizes, **options)
