"""Muon against optax's own, on each matrix alone; and the schedules that came with it."""

import dataclasses

import jax
import numpy as np
import optax
import pytest

import jaxmodel
from jaxmodel import train
from jaxmodel.config import OptimizerConfig
from jaxmodel.config.weights import weight_specs
from jaxmodel.layers.named import specs_of, with_arrays
from jaxmodel.model.weights import from_stored
from jaxmodel.support.errors import InputError
from jaxmodel.train.optimizer import configured
from jaxmodel.train.optimizer_state import trained_arrays
from jaxmodel.train.schedule import learning_rate
from tests.helpers import assert_close, random_stored
from tests.train.support import HYBRID, NOISY, losses, run_config, with_train, write_documents

RATE, DECAY = 0.05, 0.2


def alone(spec, weight, grads, config):
    """The weight after optax's steps. A matrix is shown to it as (inputs, outputs)."""
    if spec.per_expert:
        one = dataclasses.replace(spec, top_k=None, axes=spec.axes[1:], shape=spec.shape[1:])
        return np.stack([alone(one, w, g, config) for w, *g in zip(weight, *grads, strict=True)])
    shape = (spec.fan_in, spec.fan_out) if spec.role == "matrix" else spec.shape
    return np.asarray(
        _steps(spec.role, config, weight.reshape(shape), [g.reshape(shape) for g in grads])
    ).reshape(spec.shape)


@jax.jit(static_argnums=(0, 1))
def _steps(role, config, weight, grads):
    optimizer = optax.adamw(RATE, 0.9, 0.95, weight_decay=DECAY * (role != "vector"))
    if role == "matrix":
        optimizer = optax.contrib.muon(
            RATE,
            ns_coeffs="dion" if config.muon_polynomials == "quintic" else "standard",
            beta=config.muon_momentum,
            nesterov=config.muon_nesterov,
            weight_decay=DECAY,
            consistent_rms=config.muon_rms,
        )
    state = optimizer.init(weight)
    for grad in grads:
        update, state = optimizer.update(grad, state, weight)
        weight += update
    return weight


@pytest.mark.parametrize(
    ("model", "mesh", "options"),
    [
        (HYBRID, {"fsdp": 2, "tp": 2, "ep": 2}, {}),
        (NOISY, None, {"muon_rms": None, "muon_nesterov": False, "muon_polynomials": "quintic"}),
    ],
)
def test_each_layer_and_expert_gets_optaxs_update(model, mesh, options):
    config = OptimizerConfig(name="muon", clip_norm=0, weight_decay=DECAY, **options)
    mesh = mesh and jaxmodel.make_mesh(**mesh)
    stored = [random_stored(model, seed) for seed in range(3)]
    start, *grads = (from_stored(one, mesh=mesh) for one in stored)
    optimizer, weights = configured(config, specs_of(start)), trained_arrays(start)

    @jax.jit
    def step(weights, state, grads):
        updates, state = optimizer.update(grads, state, weights, learning_rate=RATE)
        return optax.apply_updates(weights, updates), state

    state = optimizer.init(weights)
    for grad in grads:
        weights, state = step(weights, state, trained_arrays(grad))
    found = dict(with_arrays(start, weights).weights())
    for name, spec in weight_specs(model).items():
        if spec.trainable:
            first, *later = (one.read(name) for one in stored)
            assert_close(found[name] - first, alone(spec, first, later, config) - first, 1e-4, name)


def test_a_run_of_matrices_alone_resumes_exactly(tmp_path):
    config = run_config(write_documents(tmp_path / "data.jsonl"), optimizer={"name": "muon"})
    config = config.replace(lora={"rank": 2})
    assert train.run(config, tmp_path / "whole").optimizer.nu == {}
    train.run(config, tmp_path / "parts", load=tmp_path / "whole", load_step=2)
    assert losses(tmp_path / "parts").items() <= losses(tmp_path / "whole").items()
    adam = with_train(config, steps=8).replace(optimizer=config.optimizer.replace(name="adamw"))
    with pytest.raises(InputError, match=r"optimizer\.name was 'muon'"):
        train.run(adam, tmp_path / "parts")


@pytest.mark.parametrize(
    ("shape", "at_a_quarter"),
    [("linear", 0.75), ("cosine", 0.853553), ("exponential", 0.681793), ("minus_sqrt", 0.5)],
)
def test_warm_up_stable_decay(shape, at_a_quarter):
    keys = {"lr": 3, "min_lr": 1, "warmup_steps": 10, "decay_steps": 100, "decay": "wsd"}
    config = run_config("data", optimizer=keys | {"final_decay": shape, "final_decay_steps": 20})
    rates = learning_rate(config, np.array([5, 10, 50, 80, 85, 100, 120]))
    np.testing.assert_allclose(rates, [1.5, 3, 3, 3, 1 + 2 * at_a_quarter, 1, 1], rtol=1e-6)
