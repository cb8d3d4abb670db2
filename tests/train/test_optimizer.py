import math

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxmodel import make_mesh
from jaxmodel.train import abstract_state
from jaxmodel.train.optimizer import learning_rate
from jaxmodel.train.state import arrays_of
from tests.train.support import HYBRID, run_config


def megatron_rate(step, *, lr, min_lr, warmup_steps, warmup_init_lr, decay, decay_steps):
    if warmup_steps and step <= warmup_steps:
        return warmup_init_lr + (lr - warmup_init_lr) * step / warmup_steps
    if decay == "constant":
        return lr
    if step > decay_steps:
        return min_lr
    if decay == "inverse_sqrt":
        return max(min_lr, lr * math.sqrt(max(warmup_steps, 1) / max(step, 1)))
    done = (step - warmup_steps) / (decay_steps - warmup_steps)
    return min_lr + (lr - min_lr) * (
        1 - done if decay == "linear" else math.cos(done * math.pi / 2) ** 2
    )


@settings(max_examples=30)
@given(
    decay=st.sampled_from(["cosine", "linear", "constant", "inverse_sqrt"]),
    warmup=st.sampled_from([0, 1, 2.5, 7]),
    length=st.integers(1, 20),
)
def test_the_schedule_is_megatrons(decay, warmup, length):
    fields = {"lr": 0.3, "min_lr": 0.1, "warmup_init_lr": 0.05, "decay": decay}
    fields |= {"warmup_steps": warmup, "decay_steps": warmup + length}
    got = learning_rate(run_config("unused", optimizer=fields), np.arange(30))
    np.testing.assert_allclose(got, [megatron_rate(s, **fields) for s in range(30)], rtol=1e-5)


def test_the_decay_ends_at_the_last_step_by_default():
    config = run_config("unused", optimizer={"decay": "linear", "decay_steps": None}, steps=4)
    np.testing.assert_allclose(learning_rate(config, [0, 1, 4]), [0.01, 0.0075, 0], atol=1e-9)


@pytest.mark.parametrize(
    "sizes", [{"dp": 8}, {"fsdp": 8}, {"dp": 2, "cp": 2, "ep": 2}, {"dp": 2, "fsdp": 2, "tp": 2}]
)
def test_each_device_holds_about_its_share_of_the_moments(sizes):
    state = abstract_state(run_config("unused", HYBRID), mesh=make_mesh(**sizes))
    moments = jax.tree.leaves((state.optimizer.mu, state.optimizer.nu))
    held = sum(math.prod(x.sharding.shard_shape(x.shape)) for x in moments)
    assert held < 1.15 * sum(x.size for x in moments) / 8
    assert set(arrays_of(state.model)) - set(state.optimizer.mu) == {"layers.2.moe.expert_bias"}
