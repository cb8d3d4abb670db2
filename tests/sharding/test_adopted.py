"""A caller's mesh gives one device's numbers, under its own names and types."""

import contextlib
import copy
import warnings

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import AxisType

import jaxmodel
from jaxmodel import train
from jaxmodel.config import RunConfig
from tests.helpers import assert_close
from tests.model.support import HYBRID, build, some_tokens

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
DENSE = HYBRID.replace(pattern="--")
TOKENS = some_tokens(4, 8)
TYPES = pytest.mark.parametrize(
    "types", [(AUTO, AUTO), (EXPLICIT, EXPLICIT)], ids=["auto", "explicit"]
)


def own_mesh(types=(EXPLICIT, EXPLICIT), **roles):
    mesh = jax.make_mesh((2, 2), ("data", "model"), types)
    return mesh, jaxmodel.adopt_mesh(mesh, **(roles or {"dp": "data", "tp": "model"}))


def own_loss(model, tokens):
    out = model(tokens, train=True, logits="none", remat="full")
    return out.aux["loss"] - model.log_probs(out.hidden[:, :-1], tokens[:, 1:]).mean()


@pytest.mark.parametrize(
    ("types", "roles"),
    [
        ((AUTO, AUTO), {"fsdp": "data", "tp": "model"}),
        ((EXPLICIT, EXPLICIT), {"tp": "data", "ep": "model"}),
        ((EXPLICIT, AUTO), {"dp": "data", "cp": "model"}),
    ],
    ids=["auto", "explicit", "mixed"],
)
def test_a_loss_of_ones_own_has_one_devices_gradients(types, roles):
    config, (mesh, adopted) = HYBRID.replace(pattern="M*E"), own_mesh(types, **roles)
    want, wanted = jax.jit(jax.value_and_grad(own_loss))(build(config), TOKENS)
    with jax.set_mesh(mesh):
        model = build(config, mesh=adopted)
        got, found = jax.jit(jax.value_and_grad(own_loss))(
            model, jax.device_put(TOKENS, jax.P("data"))
        )
        found = jax.device_get(found).weights()
    assert {w.sharding.mesh for w in jax.tree.leaves(model)} == {mesh}
    assert_close(got, want, 1e-6)
    for name, gradient in jax.device_get(wanted).weights().items():
        assert_close(found[name], gradient, what=name)


@TYPES
@pytest.mark.parametrize("inside", [True, False])
def test_calls_writes_and_generation_inside_and_outside_set_mesh(types, inside):
    config, (mesh, adopted) = HYBRID.replace(pattern="**"), own_mesh(types)
    results = []
    for where in (None, adopted):
        with jax.set_mesh(mesh) if where and inside else contextlib.nullcontext():
            model = build(config, mesh=where)
            before = [w.sharding for w in jax.tree.leaves(model)]
            weights = model.weights()
            weights["layers.1.attention.q_proj"] = 2 * weights["layers.0.attention.q_proj"]
            weights["head"] = np.asarray(weights["embedding"])
            model.layers[0].attention.out_proj[...] *= 0.5
            for sharding, w in zip(before, jax.tree.leaves(model), strict=True):
                assert w.sharding.is_equivalent_to(sharding, w.ndim)
            hidden = model(inputs_embeds=model.embed(TOKENS), cache=model.init_cache(4, 8)).hidden
            results.append((model.project(hidden), model.generate(TOKENS, max_new_tokens=3)))
    assert_close(results[1][0], results[0][0])
    np.testing.assert_array_equal(results[1][1], results[0][1])


def test_explicit_results_lie_where_their_rows_do():
    mesh, adopted = own_mesh()
    with jax.set_mesh(mesh):
        model = build(DENSE, mesh=adopted)
        out = model(jax.device_put(TOKENS, jax.P("data")))
        for x in (out.logits, out.hidden, model.stack(out.hidden)):
            assert jax.typeof(x).sharding.spec == jax.P("data", None, None)


@TYPES
def test_our_step_and_optimiser_run_on_it(types):
    config = RunConfig(
        model=DENSE,
        optimizer={"name": "muon", "lr": 0.05},
        train={"accumulation": 2, "batch_size": 4},
    )
    mesh, adopted = own_mesh(types)
    step = train.make_train_step(config)
    want = step(train.init_state(config, model=build(DENSE)), {"tokens": TOKENS})[0].model.weights()
    with jax.set_mesh(mesh):
        state = train.init_state(config, model=build(DENSE, mesh=adopted))
        state, _ = step(state, train.shard_batch({"tokens": TOKENS}, adopted))
        assert any("data" in str(x.sharding.spec) for x in state.optimizer.mu.values())
        assert np.isfinite(train.make_eval_step(config)(state.model, {"tokens": TOKENS})).all()

        model = build(DENSE, mesh=adopted)
        optimizer = nnx.Optimizer(model, train.make_optimizer(config, model), wrt=nnx.Param)
        optimizer.update(model, nnx.grad(lambda m: jaxmodel.loss(m, {"tokens": TOKENS})[0])(model))
        for name, weight in want.items():
            assert_close(state.model.weights()[name], weight, what=name)
            assert_close(model.weights()[name], weight, what=name)


@TYPES
def test_flaxs_tools_see_the_shardings(types, tmp_path):
    mesh, adopted = own_mesh(types, fsdp="data", tp="model")

    def make():
        return jaxmodel.Model(DENSE, rngs=nnx.Rngs(0), mesh=adopted)

    with jax.set_mesh(mesh):
        model = make()
        specs = nnx.get_partition_spec(nnx.state(model))
        assert specs["embedding"].get_value() == jax.P("model", "data")
        assert specs["stack"]["blocks"][0][0]["mlp"]["up"].get_value() == jax.P(
            None, "data", "model"
        )
        one = nnx.get_partition_spec(nnx.state(model.layers[1]))
        assert one["mlp"]["up"].get_value() == jax.P("data", "model")
        _, matrices, _ = nnx.split(model, "matrix", ...)
        assert len(jax.tree.leaves(matrices)) == 3

        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "state", nnx.state(model))
            checkpointer.wait_until_finished()
            targets = [nnx.get_abstract_model(make, mesh)]
            if AUTO in types:  # On Explicit axes, `eval_shape` names no devices.
                targets.append(nnx.split(nnx.eval_shape(make)))
            for graph, shapes in targets:
                restored = nnx.merge(graph, checkpointer.restore(tmp_path / "state", shapes))
                for x, y in zip(jax.tree.leaves(restored), jax.tree.leaves(model), strict=True):
                    assert x.sharding.is_equivalent_to(y.sharding, x.ndim)
                np.testing.assert_array_equal(restored(TOKENS).logits, model(TOKENS).logits)
        moments = nnx.Optimizer(model, optax.adam(1.0), wrt=nnx.Param).opt_state[0].mu
        assert moments["embedding"].get_value().sharding.spec == jax.P("model", "data")


@TYPES
def test_without_a_mesh_that_of_set_mesh_is_used_or_named(types):
    mesh, adopted = own_mesh(types)
    with (
        jax.set_mesh(mesh),
        pytest.warns(jaxmodel.Notice, match=r"adopt_mesh\(mesh, dp='data', tp='model'\)"),
    ):
        assert build(DENSE).mesh is None
    for current in (adopted, jax.make_mesh((2, 2), ("dp", "tp"), types)):
        with jax.set_mesh(current), warnings.catch_warnings(action="error"):
            drawn = jax.jit(lambda: jaxmodel.Model(DENSE, rngs=nnx.Rngs(0)))()
            for model in (build(DENSE), drawn):
                assert model.mesh == current
                assert model.embedding.get_value().addressable_shards[0].data.shape == (22, 24)
            assert np.isfinite(drawn(TOKENS).logits).all()


def test_roles():
    mesh = jax.make_mesh((2, 2, 2), ("replica", "data", "tp"))
    adopted = jaxmodel.adopt_mesh(mesh, dp=("replica", "data"))
    assert str(jaxmodel.sharding.mesh_sizes(adopted)) == "dp=4,tp=2"
    assert adopted == copy.deepcopy(adopted) != jaxmodel.adopt_mesh(mesh, dp="replica", ep="data")
    with pytest.warns(jaxmodel.Notice, match="'replica' has no role"):
        jaxmodel.adopt_mesh(mesh, dp="data")
    for roles, message in [
        ({"dp": "date"}, "dp='date' is not an axis.*data"),
        ({"dp": "data", "ep": "data"}, "both dp and ep"),
        ({"tp": ("replica", "data")}, "one axis"),
        ({"tp": 2}, "name of an axis"),
    ]:
        with pytest.raises(jaxmodel.InputError, match=message):
            jaxmodel.adopt_mesh(mesh, **roles)
    with pytest.raises(jaxmodel.InputError, match="adopt_mesh"):
        build(DENSE, mesh=mesh)


def test_a_loss_in_our_step_may_call_another_explicit_model():
    (mesh, adopted), config = own_mesh(), RunConfig(model=DENSE)
    teacher = jaxmodel.Model(DENSE, rngs=nnx.Rngs(0), mesh=adopted)

    def distance(model, tokens, key=None, **_):
        return ((model(tokens).logits - teacher(tokens).logits) ** 2).mean(), {}

    with jax.set_mesh(adopted):
        shapes, state = train.abstract_state(config), train.init_state(config, model=build(DENSE))
        assert shapes.model.mesh == state.model.mesh == adopted
        want = distance(state.model, TOKENS)[0]
        assert_close(train.make_train_step(config, loss=distance)(state, TOKENS)[1]["loss"], want)
    rows = jax.device_put(TOKENS, jax.NamedSharding(mesh, jax.P("data")))
    assert_close(build(DENSE)(rows).logits, build(DENSE)(TOKENS).logits)
    with (
        jax.set_mesh(jax.make_mesh((4,), ("x",))),
        pytest.raises(jaxmodel.InputError, match="own mesh"),
    ):
        teacher(TOKENS)
