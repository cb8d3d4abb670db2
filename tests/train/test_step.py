import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmodel
from jaxmodel import InputError, make_mesh, train
from jaxmodel.config import ModelConfig
from jaxmodel.config.weights import weight_specs
from jaxmodel.data import batches, load_data
from jaxmodel.model.weights import from_stored
from tests.helpers import assert_close, random_stored
from tests.train.support import HYBRID, PLAIN, run_config

STEADY = PLAIN.replace(dropout=0.0)
EXPERTS = ModelConfig(pattern="EE", hidden_size=8, vocab_size=260, moe=HYBRID.moe)


def random_batch(seed=0):
    """Later rows have far fewer targets, so that the parts of a batch are unequal."""
    rng = np.random.default_rng(seed)
    tokens, targets = rng.integers(260, size=(2, 8, 16), dtype=np.int32)
    weights = rng.random((8, 16)) < np.linspace(1, 0, 8)[:, None] ** 3
    return {"tokens": tokens, "targets": targets, "weights": weights.astype(np.float32)}


def large_state(config, mesh=None):
    return train.init_state(config, model=from_stored(random_stored(config.model), mesh=mesh))


def host_weights(model):
    return {name: np.array(weight) for name, weight in model.weights().items()}


def test_steps_equal_adamw_in_float64():
    settings = {
        "decay": "constant",
        "weight_decay": 0.5,
        "clip_norm": 0.2,
        "beta1": 0.8,
        "eps": 1e-3,
    }
    config = run_config("unused", STEADY, optimizer=settings)
    state, step = large_state(config), train.make_train_step(config)
    gradient = jax.jit(jax.grad(lambda model, batch: jaxmodel.loss(model, batch)[0]))
    specs = weight_specs(STEADY)
    want = {name: w.astype(float) for name, w in host_weights(state.model).items()}
    first = dict(want)
    mu, nu = dict.fromkeys(want, 0), dict.fromkeys(want, 0)
    for count in (1, 2, 3):
        batch = random_batch(count)
        grads = host_weights(gradient(state.model, batch))
        norm = np.sqrt(sum((g.astype(float) ** 2).sum() for g in grads.values()))
        assert norm > 0.2
        for name, grad in grads.items():
            clipped = grad * 0.2 / norm
            mu[name] = 0.8 * mu[name] + 0.2 * clipped
            nu[name] = 0.95 * nu[name] + 0.05 * clipped**2
            move = mu[name] / (1 - 0.8**count) / (np.sqrt(nu[name] / (1 - 0.95**count)) + 1e-3)
            want[name] = want[name] - 1e-2 * (move + 0.5 * specs[name].decay * want[name])
        state, metrics = step(state, batch)
        assert_close(metrics["grad_norm"], norm, 1e-5)
    assert int(state.step) == 3
    for name, got in host_weights(state.model).items():
        assert_close(got - first[name], want[name] - first[name], what=name)


def test_accumulation_and_remat_change_nothing_and_the_expert_bias_moves_once():
    results = []
    for options in ({}, {"accumulation": 4, "remat": "full"}):
        config = run_config("unused", EXPERTS, **options)
        state = large_state(config)
        before = host_weights(state.model)
        state, metrics = train.make_train_step(config)(state, random_batch())
        results.append(jax.device_get((metrics, state.optimizer.mu)))
        for layer in (0, 1):
            load, name = metrics[f"layers.{layer}.moe.load"], f"layers.{layer}.moe.expert_bias"
            assert load.sum() == 8 * 16 * 2
            moved = host_weights(state.model)[name] - before[name]
            np.testing.assert_allclose(moved, 0.01 * np.sign(32 - load), atol=1e-6)
    for whole, parts in zip(*results, strict=True):
        for name in whole:
            assert_close(parts[name], whole[name], 1e-5, name)


def test_bfloat16_computes_in_16_bits_over_float32_weights():
    found = {}
    for dtype in ("float32", "bfloat16"):
        config = run_config("unused", STEADY, optimizer={"lr": 1e-5}, dtype=dtype)
        state = large_state(config)
        before = host_weights(state.model)
        state, metrics = train.make_train_step(config)(state, random_batch())
        found[dtype] = float(metrics["loss"])
        arrays = jax.tree.leaves((state.model, state.optimizer.mu, state.optimizer.nu))
        assert {array.dtype for array in arrays} == {jnp.dtype("float32")}
        # Steps this small would vanish in a 16-bit weight.
        assert all((w != before[name]).any() for name, w in host_weights(state.model).items())
    assert 0 < abs(found["bfloat16"] / found["float32"] - 1) < 0.02


def test_dropout_differs_between_steps_and_seeds():
    config = run_config("unused", optimizer={"lr": 0})
    step, found = train.make_train_step(config), []
    for seed in (0, 0, 1):
        state = large_state(config.replace(train=config.train.replace(seed=seed)))
        for _ in range(2):
            state, metrics = step(state, random_batch())
            found.append(float(metrics["loss"]))
    assert found[:2] == found[2:4]
    assert len(set(found)) == 4


def test_a_batch_without_targets_stays_finite():
    config = run_config("unused", optimizer={"lr": 0})
    batch = random_batch() | {"weights": np.zeros((8, 16), np.float32)}
    _, metrics = train.make_train_step(config)(large_state(config), batch)
    assert (metrics["loss"], metrics["grad_norm"]) == (0, 0)


def test_the_step_compiles_from_shapes_and_keeps_and_donates_its_shards(documents):
    config, mesh = run_config(documents), make_mesh(dp=2, fsdp=2, tp=2)
    shapes = train.abstract_state(config, mesh=mesh)
    step = train.make_train_step(config).lower(shapes, train.abstract_batch(config, mesh=mesh))
    data = load_data(config.data, seq_len=16, vocab_size=260, train_samples=8)
    batch = train.shard_batch(next(batches(data.train, batch_size=8)), mesh)
    old = large_state(config, mesh)
    new, _ = step.compile()(old, batch)
    assert all(array.is_deleted() for array in jax.tree.leaves(old))
    for got, want in zip(jax.tree.leaves(new), jax.tree.leaves(shapes), strict=True):
        assert got.sharding.is_equivalent_to(want.sharding, got.ndim)


def test_a_model_that_is_not_the_configs_is_refused():
    with pytest.raises(InputError, match=r"config\.model is not this model's"):
        train.init_state(run_config("unused"), model=from_stored(random_stored(STEADY)))
