"""Any optax transformation in place of the config's AdamW."""

import math

import jax
import numpy as np
import optax
import pytest

import jaxmodel
from jaxmodel import InputError, make_mesh, train
from jaxmodel.model.weights import from_stored
from tests.helpers import assert_close, random_stored
from tests.train.support import run_config
from tests.train.test_step import STEADY, host_weights, random_batch

CONFIG = run_config("unused", STEADY)


def state_for(optimizer, mesh=None):
    model = from_stored(random_stored(STEADY), mesh=mesh)
    return train.init_state(CONFIG, model=model, optimizer=optimizer)


def test_sgd_subtracts_the_gradient_with_none_of_the_configs_clipping_or_decay():
    config = run_config("unused", STEADY, optimizer={"clip_norm": 1e-3, "weight_decay": 0.5})
    state, batch = state_for(optax.sgd(0.3)), random_batch()
    before = host_weights(state.model)
    grads = host_weights(jax.jit(jax.grad(lambda m: jaxmodel.loss(m, batch)[0]))(state.model))
    state, metrics = train.make_train_step(config, optimizer=optax.sgd(0.3))(state, batch)
    for name, after in host_weights(state.model).items():
        assert_close(after - before[name], -0.3 * grads[name], what=name)
    assert "learning_rate" not in metrics


def test_a_momentum_is_sharded_like_adams_moments_and_stays_so():
    mesh = make_mesh(dp=2, fsdp=2, tp=2)
    optimizer = optax.sgd(optax.linear_schedule(0.1, 0, 10), momentum=0.9)
    adam = train.abstract_state(CONFIG, mesh=mesh).optimizer.mu
    shapes = train.abstract_state(CONFIG, mesh=mesh, optimizer=optimizer)

    def check(state):
        momentum, schedule = state.optimizer
        assert schedule.count.sharding.is_fully_replicated
        for name, array in momentum.trace.items():
            assert array.sharding.is_equivalent_to(adam[name].sharding, array.ndim), name
        arrays = momentum.trace.values()
        on_a_device = sum(math.prod(x.sharding.shard_shape(x.shape)) for x in arrays)
        assert on_a_device < 1.15 * sum(x.size for x in arrays) / 8

    state = state_for(optimizer, mesh)
    check(shapes)
    check(state)
    step = train.make_train_step(CONFIG, optimizer=optimizer)
    state, metrics = step(state, train.shard_batch(random_batch(), mesh))
    check(state)
    momentum = jax.tree.leaves(jax.device_get(state.optimizer[0]))  # It is the first gradient.
    assert_close(np.sqrt(sum((x**2).sum() for x in momentum)), metrics["grad_norm"], 1e-5)


def test_a_wrapper_whose_state_starts_as_the_weights_trains():
    """`MultiSteps` is no `GradientTransformation`, and the step cannot donate a buffer twice."""
    optimizer = optax.MultiSteps(optax.contrib.schedule_free_sgd(0.1), 2)
    state, step = state_for(optimizer), train.make_train_step(CONFIG, optimizer=optimizer)
    first = host_weights(state.model)["head"]
    for moved in (False, True):
        state, _ = step(state, random_batch())
        assert (host_weights(state.model)["head"] != first).any() == moved


def test_a_state_is_taken_as_it_is():
    moments = state_for(optax.sgd(0.1, momentum=0.9)).optimizer
    assert state_for(moments).optimizer is moments


@pytest.mark.parametrize(
    ("of_state", "of_step"),
    [
        (optax.sgd(0.1), None),
        (None, optax.sgd(0.1, momentum=0.9)),
        (optax.adafactor(0.1), optax.adafactor(0.1, min_dim_size_to_factor=2)),
    ],
    ids=["default step", "default state", "only the shapes differ"],
)
def test_the_state_of_another_optimizer_is_refused(of_state, of_step):
    state = train.abstract_state(CONFIG, optimizer=of_state)
    with pytest.raises(InputError, match="give init_state and make_train_step the same optimizer="):
        train.make_train_step(CONFIG, optimizer=of_step).trace(state, random_batch())


@pytest.mark.parametrize("optimizer", ["sgd", optax.sgd])
def test_what_is_no_transformation_is_refused(optimizer):
    for function in (train.init_state, train.abstract_state, train.make_train_step):
        with pytest.raises(InputError, match="optimizer= takes an optax transformation"):
            function(CONFIG, optimizer=optimizer)


def test_a_place_in_the_schedule_is_not_ignored():
    sgd = optax.sgd(0.1)
    state, batch = train.abstract_state(CONFIG, optimizer=sgd), train.abstract_batch(CONFIG)
    with pytest.raises(InputError, match="no effect with optimizer="):
        train.make_train_step(CONFIG, optimizer=sgd).lower(state, batch, 2.0)
