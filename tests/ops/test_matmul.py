"""The one matmul: its derivatives on each platform, its form for one row, and its leaves."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxmodel
from jaxmodel.layers.named import arrays_of, specs_of, with_arrays
from jaxmodel.ops.matmul import Dense, multiply
from tests.helpers import assert_close
from tests.model.support import HYBRID, build, some_tokens

on_each_platform = pytest.mark.parametrize("platform", ["cpu", "tpu"])


def arrays(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


@on_each_platform
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [("a", "i", "o"), ("ab", "i", "op"), ("ab", "ij", "o")]
)
def test_gradients_equal_float64_sums(platform, rows, inputs, outputs):
    sizes = {"a": 2, "b": 5, "i": 3, "j": 7, "o": 4, "p": 6}
    names = left, right, out = rows + inputs, inputs + outputs, rows + outputs
    x, w, dy = arrays(*([sizes[axis] for axis in name] for name in names))
    y, pull_back = jax.vjp(Dense(platform, len(inputs)), x, w)
    expected = (
        np.einsum(f"{left},{right}->{out}", x, w, dtype=float),
        np.einsum(f"{out},{right}->{left}", dy, w, dtype=float),
        np.einsum(f"{left},{out}->{right}", x, dy, dtype=float),
    )
    for ours, theirs in zip((y, *pull_back(dy)), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_a_shared_weight_gets_the_gradient_of_every_shard():
    x, w = arrays((8, 3), (3, 5))
    mesh = jax.sharding.Mesh(jax.devices()[:2], "rows")
    sharded = jax.shard_map(Dense("cpu"), mesh=mesh, in_specs=(P("rows"), P()), out_specs=P("rows"))
    gradient = jax.jit(jax.grad(lambda w: (sharded(x, w) ** 2).sum() / 2))(w)
    np.testing.assert_allclose(gradient, x.T @ x @ w, atol=1e-5)


@pytest.mark.parametrize(("shape", "axes"), [((203, 170), 1), ((67, 9, 61), 1), ((11, 29, 130), 2)])
def test_one_row_of_a_stacked_weight(shape, axes):
    x, stack = arrays((1, 1, *shape[:axes]), (3, *shape))
    each = jax.jit(lambda x, stack: jax.lax.map(lambda w: Dense("cpu", axes)(x, w), stack))
    assert "optimization_barrier" in each.lower(x, stack).as_text()  # The streamed form ran.
    expected = [np.tensordot(x.astype(float), w, axes) for w in stack]
    np.testing.assert_allclose(each(x, stack), expected, atol=1e-4)


@on_each_platform
def test_a_float32_result_keeps_its_gradients_matmuls_in_bfloat16(platform):
    x, w, dy = arrays((5, 3), (4, 3), (5, 4))
    x, w = x.astype(jnp.bfloat16), w.astype(jnp.bfloat16)
    y, pull_back = jax.vjp(Dense(platform, transposed=True, out=jnp.float32), x, w)
    assert_close(y, x.astype(float) @ w.astype(float).T, 1e-6)
    for got, want in zip(
        pull_back(dy), (dy @ w.astype(float), dy.T @ x.astype(float)), strict=True
    ):
        assert_close(got, want, 2**-6)
    dots = [
        line for line in jax.jit(pull_back).lower(dy).as_text().split("\n") if "dot_gen" in line
    ]
    assert [line.count("xbf16>") for line in dots] == [3, 3]


@pytest.mark.parametrize(
    "transform",
    [
        jax.jacfwd,
        lambda f: jax.hessian(f, 1),
        lambda f: jax.jacrev(jax.grad(f, 1)),
        lambda f: jax.jacrev(jax.jacfwd(f, 1)),
        lambda f: jax.vmap(jax.grad(f, 1), (0, None)),
        lambda f: jax.grad(lambda x, w: jax.vmap(f, (0, None))(x, w).sum(), 1),
        lambda f: jax.jacfwd(jax.jacfwd(jax.checkpoint(f), 1), (0, 1)),
    ],
)
def test_the_cpus_gradient_rule_composes_with_other_transforms(transform):
    def derivative(product):
        return jax.jit(transform(lambda x, w: jnp.sin(product(x, w)).sum()))(
            *arrays((2, 5, 3), (3, 4))
        )

    got, want = (jax.tree.leaves(derivative(f)) for f in (Dense("cpu"), jnp.matmul))
    for a, b in zip(got, want, strict=True):
        assert_close(a, b, 1e-5)


def test_forward_mode_through_a_model_of_mlps():
    model, batch = build(HYBRID.replace(pattern="--")), {"tokens": some_tokens(2, 5)}

    def loss(model):
        return jaxmodel.loss(model, batch)[0]

    slope = jax.jit(lambda model: jax.jvp(loss, (model,), (model,))[1])(model)
    at = jax.jit(lambda model, factor: loss(jax.tree.map(lambda w: w * factor, model)))
    assert_close(slope, (at(model, 1.01) - at(model, 0.99)) / 0.02, 1e-3)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Sum:
    """A weight that is no array, so that any use of it outside `multiply` fails."""

    first: jax.Array
    second: jax.Array


@multiply.register
def _(weight: Sum, x, product):
    return product(x, weight.first) + product(x, weight.second)


@pytest.mark.parametrize(("length", "mesh"), [(1, None), (16, {"ep": 2, "fsdp": 2})])
def test_a_new_type_of_weight_reaches_every_kind_and_the_head(length, mesh):
    """One token takes the gathered experts, and more take the sorted ones."""
    kinds = [{"kind": "mamba1"}, HYBRID.mamba2, HYBRID.attention, HYBRID.mlp, HYBRID.moe]
    config = jaxmodel.ModelConfig(
        hidden_size=24, vocab_size=44, layers=[{"branches": [k]} for k in kinds]
    )
    model, tokens = build(config, mesh=mesh and jaxmodel.make_mesh(**mesh)), some_tokens(4, length)
    specs = specs_of(model)
    split = {
        name: Sum(0.25 * w, 0.75 * w)
        for name, w in jax.device_get(arrays_of(model)).items()
        if specs[name].weight.role == "matrix" or name == "head"
    }
    assert {"head", "layers.4.moe.experts_up"} <= split.keys()
    assert_close(with_arrays(model, split)(tokens).logits, build(config)(tokens).logits, 1e-5)
