import math

import jax
import numpy as np
import pytest

from jaxmodel import make_mesh
from jaxmodel.formats import megatron
from jaxmodel.layers.named import arrays_of
from jaxmodel.train import abstract_state
from jaxmodel.train.schedule import learning_rate
from tests.train.support import HYBRID, run_config


def megatron_rate(samples, *, style, warmup, decay, lr=0.3, min_lr=0.002, init_lr=0.05):
    """Megatron's scheduler, which counts everything in samples."""
    if warmup > 0 and samples <= warmup:
        return init_lr + (lr - init_lr) * samples / warmup
    if style == "constant":
        return lr
    if samples > decay:
        return min_lr
    if style == "inverse-square-root":
        return max(min_lr, lr * math.sqrt(max(warmup, 1) / max(samples, 1)))
    done = (samples - warmup) / (decay - warmup)
    return min_lr + (lr - min_lr) * (
        1 - done if style == "linear" else math.cos(done * math.pi / 2) ** 2
    )


@pytest.mark.filterwarnings("ignore::jaxmodel.support.errors.Notice")
@pytest.mark.parametrize("style", ["cosine", "linear", "constant", "inverse-square-root"])
@pytest.mark.parametrize(
    ("flags", "warmup", "decay"),
    [
        ("--train-iters 20", 0, 20 * 256),
        ("--train-iters 30 --lr-decay-iters 17 --lr-warmup-iters 3", 3 * 256, 17 * 256),
        ("--train-iters 20 --lr-warmup-fraction 0.01", 0.2 * 256, 20 * 256),
        ("--train-iters 20 --lr-warmup-fraction 0.0001", 0.002 * 256, 20 * 256),
        ("--train-samples 5000", 0, 5000),
        ("--train-samples 5000 --lr-warmup-samples 100", 100, 5000),
        ("--train-samples 9000 --lr-decay-samples 4000 --lr-warmup-fraction 0.15", 600, 4000),
    ],
)
def test_the_schedule_is_megatrons(style, flags, warmup, decay):
    common = """--num-layers 1 --hidden-size 8 --num-attention-heads 1 --vocab-size 8 --lr 0.3
        --max-position-embeddings 8 --min-lr 0.002 --lr-warmup-init 0.05 --global-batch-size 256"""
    config = megatron.run_config(f"{common} {flags} --lr-decay-style {style}".split())
    samples = np.arange(0, 24 * 256, 64)  # Three in four lie between two steps.
    expected = [megatron_rate(n, style=style, warmup=warmup, decay=decay) for n in samples]
    np.testing.assert_allclose(learning_rate(config, samples / 256), expected, rtol=1e-5)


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
