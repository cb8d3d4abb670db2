"""Masks and layouts pick weights by what they are, in every tree that a loop may hand optax."""

import jax
import numpy as np
import optax
import pytest
from flax import linen, nnx

import jaxmodel
from jaxmodel import train
from jaxmodel.config import LoraConfig, RunConfig, Tuning
from jaxmodel.config.weights import weight_specs
from jaxmodel.layers.named import arrays_of, with_arrays
from jaxmodel.model.weights import from_stored
from tests.helpers import assert_close, random_stored
from tests.model.support import build
from tests.train.support import HYBRID

CONFIG = HYBRID.replace(pattern="MEME")


def updates(transformation, model, grads, form):
    """One update, as a model."""
    if form == "nnx":
        after = nnx.clone(model)
        optimizer = nnx.Optimizer(after, transformation, wrt=nnx.Param)
        nnx.jit(lambda o, m: o.update(m, nnx.state(grads, nnx.Param)))(optimizer, after)
        return jax.tree.map(np.subtract, after, model)
    params, given = (model, grads) if form == "model" else (arrays_of(model), arrays_of(grads))
    found = jax.jit(transformation.update)(given, transformation.init(params), params)[0]
    return found if form == "model" else with_arrays(model, found)


@pytest.mark.parametrize("form", ["model", "nnx", "dict"])
def test_decay_spares_vectors_of_any_rank(form):
    model = build(CONFIG)
    decay = optax.add_decayed_weights(1.0, train.decay_mask(model))
    found = updates(decay, model, optax.tree.zeros_like(model), form).weights()
    spared = {name.rpartition(".")[2] for name, x in found.items() if not x.any()}
    assert spared == {
        *("A_log", "D", "dt_bias", "norm_scale", "final_norm_scale", "expert_bias"),
        *("x_conv_bias", "B_conv_bias", "C_conv_bias"),
    }


@pytest.mark.parametrize("form", ["model", "nnx", "dict"])
def test_optaxs_muon_takes_each_layer_and_expert_alone(form):
    model, grads = build(CONFIG), from_stored(random_stored(CONFIG, seed=1))
    muon = optax.contrib.muon(1.0, muon_weight_dimension_numbers=train.matrix_layouts(model))
    found, given, alone = (
        updates(muon, model, grads, form).weights(),
        grads.weights(),
        optax.contrib.muon(1.0),
    )
    for name, pick in {
        "layers.2.mamba2.x_proj": lambda x: x.reshape(16, -1),
        "layers.0.mamba2.out_proj": lambda x: x.reshape(-1, 16),
        "layers.3.moe.experts_up": lambda x: x[5],
        "layers.2.mamba2.A_log": np.ravel,
        "embedding": np.ravel,
    }.items():
        one = pick(given[name])
        assert_close(pick(found[name]), alone.update(one, alone.init(one), one)[0], what=name)


def test_labels_and_names():
    model = build(CONFIG)
    state = nnx.as_pure(nnx.state(model))
    roles = train.weight_roles(model)(state)
    assert roles["head"] == "embedding"
    assert roles["stack"]["blocks"][0][0]["mamba2"]["x_conv"] == "conv"
    mask = train.name_mask(model, "moe.experts_*", "head")(arrays_of(model))
    assert {name.rpartition(".")[2] for name in mask if mask[name]} == {
        "experts_gate",
        "experts_up",
        "experts_down",
        "head",
    }
    for glob, message in [("layers.0.*", "shares an array with layers.2"), ("hed", "head")]:
        with pytest.raises(jaxmodel.InputError, match=message):
            train.name_mask(model, glob)
    tuned = model.with_tuning(Tuning(lora=LoraConfig(rank=2)), rngs=nnx.Rngs(0))
    with pytest.raises(jaxmodel.InputError, match=r"no array .*_lora_a"):
        train.decay_mask(model)(tuned)
    with pytest.raises(jaxmodel.InputError, match="with_tuning"):
        train.make_optimizer(RunConfig(model=CONFIG, lora={"rank": 2}), model)


class Network(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.second = (jaxmodel.ssm.Mamba2(CONFIG, rngs=rngs) for _ in range(2))
        self.out, self.ids = nnx.Linear(16, 3, rngs=rngs), nnx.Embed(5, 16, rngs=rngs)


def test_our_layers_inside_a_users_module():
    network = jax.tree.map(lambda x: x + 1, Network())
    config = RunConfig(model=CONFIG, optimizer={"lr": 0.5, "weight_decay": 0.2, "name": "muon"})
    found = updates(
        train.make_optimizer(config, network), network, optax.tree.zeros_like(network), "nnx"
    )
    for pick in (lambda n: n.out.kernel, lambda n: n.ids.embedding, lambda n: n.second.x_proj):
        assert_close(pick(found).get_value(), -0.1 * pick(network)[...])
    assert not found.out.bias.get_value().any()
    assert not found.first.x_conv_bias.get_value().any()
    assert (
        train.weight_roles(network)(nnx.as_pure(nnx.state(network)))["ids"]["embedding"]
        == "embedding"
    )


def test_make_optimizer_leaves_what_does_not_train():
    config = RunConfig(model=CONFIG, train={"freeze": ["mamba2.*"]})
    model = build(CONFIG).with_tuning(config.tuning)
    found = updates(train.make_optimizer(config), model, model, "model").weights()
    for name, spec in weight_specs(CONFIG).items():
        assert found[name].any() == (spec.trainable and ".mamba2." not in name), name


def test_a_glob_names_a_part_of_a_users_module():
    network = Network()
    mask = train.name_mask(network, "second.*")(nnx.as_pure(nnx.state(network)))
    assert [name for name in mask if any(jax.tree.leaves(mask[name]))] == ["second"]


def test_layers_that_vmap_has_stacked_are_matrices_of_their_own():
    stacked = nnx.vmap(lambda rngs: jaxmodel.attention.Attention(CONFIG, rngs=rngs))(
        nnx.Rngs(0).fork(split=3)
    )
    one, config = (
        jax.tree.map(lambda x: x[1], stacked),
        RunConfig(model=CONFIG, optimizer={"name": "muon"}),
    )
    together, alone = (
        updates(train.make_optimizer(config, m), m, m, "model") for m in (stacked, one)
    )
    assert_close(together.q_proj.get_value()[1], alone.q_proj.get_value())


def test_linens_parameters():
    class Linen(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dense(3)(nnx.bridge.to_linen(jaxmodel.ssm.Mamba2, CONFIG, name="mixer")(x))

    params = jax.eval_shape(Linen().init, jax.random.key(0), np.ones((1, 4, 16), np.float32))[
        "params"
    ]
    mixer = Network().first
    mask = linen.unbox(train.decay_mask([mixer])(params))
    assert mask["Dense_0"] == {"kernel": True, "bias": False}
    assert (mask["mixer"]["x_proj"], mask["mixer"]["x_conv_bias"]) == (True, False)
    with pytest.raises(jaxmodel.InputError, match=r"no array 'mixer\."):
        train.decay_mask(jaxmodel.moe.MoE(CONFIG, rngs=nnx.Rngs(0)))(params)


def test_what_a_user_froze_stays_frozen_and_exact():
    base = build(CONFIG.replace(pattern="--"), dtype="bfloat16", weight_dtype="float32")
    model = base.with_tuning(Tuning(freeze=("layers.0.*", "embedding")))
    before, batch = jax.device_get(dict(base.weights())), {"tokens": np.arange(8).reshape(2, 4)}
    frozen = {name for name in before if name.startswith(("layers.0.", "embedding"))}
    for name, weight in model.weights().items():
        np.testing.assert_array_equal(weight, before[name])
    gradients = jax.grad(jaxmodel.loss, has_aux=True)(model, batch)[0].weights()
    assert {name for name, x in gradients.items() if not x.any()} == frozen
    mask = train.trained_mask(model)(arrays_of(model))
    assert {name for name in mask if not mask[name]} == frozen

    config = RunConfig(model=model.config)
    with pytest.raises(jaxmodel.InputError, match="not this model's"):
        train.init_state(config.replace(lora={"rank": 2}), model=model)
    with pytest.warns(jaxmodel.Notice, match="float32, not bfloat16"):
        state = train.init_state(config, model=model)
    after = train.make_train_step(config)(state, batch)[0].model.weights()
    assert {name for name in before if (after[name] == before[name]).all()} == frozen
    with pytest.raises(jaxmodel.InputError, match="matches no weight"):
        jaxmodel.Stack(CONFIG, rngs=nnx.Rngs(0), tuning=Tuning(freeze=("meo.*",)))
