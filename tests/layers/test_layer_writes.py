"""A write to a weight of `model.layers[i]` reaches the model, or raises."""

import copy

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmodel
from tests.model.support import HYBRID, build

CONFIG = HYBRID.replace(pattern="EE-").with_branches(
    jaxmodel.config.MoEConfig, router={"score": "sigmoid", "expert_bias": True}
)


def add_one(layer):
    layer.norm_scale[...] += 1


def by_optimizer(layer):
    optimizer = nnx.Optimizer(layer, optax.sgd(1.0), wrt=nnx.PathContains("norm_scale"))
    weights = nnx.state(layer, nnx.PathContains("norm_scale"))
    optimizer.update(layer, jax.tree.map(lambda x: -np.ones_like(x), weights))


ROUTES = {
    "index": add_one,
    "set_value": lambda layer: layer.norm_scale.set_value(layer.norm_scale[...] + 1),
    "update": lambda layer: nnx.update(layer, {"norm_scale": layer.norm_scale[...] + 1}),
    "nnx.jit": nnx.jit(add_one),
    "optimizer": by_optimizer,
}


def changes(model):
    """What has been added to each weight that differs from a fresh model's."""
    new, old = dict(model.weights()), dict(build(CONFIG).weights())
    return {name: new[name] - old[name] for name in old if (new[name] != old[name]).any()}


@pytest.mark.parametrize("index", [1, 2], ids=["stacked", "single"])
@pytest.mark.parametrize("route", ROUTES)
def test_a_write_changes_that_weight_alone(route, index):
    model = build(CONFIG)
    ROUTES[route](model.layers[index])
    ((name, change),) = changes(model).items()
    assert name == f"layers.{index}.norm_scale"
    np.testing.assert_allclose(change, 1, atol=1e-6)


def test_two_views_keep_each_others_writes_and_the_sharding():
    model = build(CONFIG, mesh=jaxmodel.make_mesh(tp=2, ep=2))
    before = [leaf.sharding for leaf in jax.tree.leaves(model)]
    first, second = model.layers[1], model.layers[1]
    first.moe.expert_bias[...] = 1
    second.moe.expert_bias[0] = 2
    first.moe.experts_up[1] = 0
    weights = dict(model.weights())
    assert weights["layers.1.moe.expert_bias"].tolist() == [2] + [1] * 7
    assert not weights["layers.1.moe.experts_up"][1].any()
    for leaf, sharding in zip(jax.tree.leaves(model), before, strict=True):
        assert leaf.sharding.is_equivalent_to(sharding, leaf.ndim)


def test_a_replacement_is_refused_with_a_fix_that_works():
    model = build(CONFIG)
    with pytest.raises(jaxmodel.InputError, match=r"\.expert_bias\[\.\.\.\] = value"):
        model.layers[1].moe.expert_bias = np.ones(8)
    with pytest.raises(jaxmodel.InputError, match=r"nnx\.update\(layer\.moe, state\)"):
        model.layers[1].moe = model.layers[0].moe
    with pytest.raises(jaxmodel.InputError, match=r"nnx\.update\(model\.layers\[1\], nnx\.state"):
        model.layers[1] = model.layers[0]
    assert not changes(model)
    nnx.update(model.layers[1], nnx.state(model.layers[0]))
    weights = dict(model.weights())
    np.testing.assert_array_equal(weights["layers.1.moe.router"], weights["layers.0.moe.router"])


@pytest.mark.parametrize("copied", [copy.deepcopy, nnx.clone, jax.jit(lambda layer: layer)])
def test_a_copy_of_a_layer_is_its_own(copied):
    model = build(CONFIG)
    layer = copied(model.layers[1])
    add_one(layer)
    layer.moe = copied(model.layers[0]).moe
    assert not changes(model)
    np.testing.assert_allclose(layer.norm_scale[...], model.layers[1].norm_scale[...] + 1)
