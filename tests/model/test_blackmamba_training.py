from pathlib import Path

import numpy as np
import pytest

from jaxmodel import train
from jaxmodel.config import preset

TEXT = np.frombuffer((Path(__file__).parents[2] / "LICENSE").read_bytes(), np.uint8)


@pytest.mark.slow
def test_sinkhorn_routing_learns_and_starves_no_expert():
    run = preset("blackmamba-tiny")
    run = run.replace(train=run.train.replace(steps=60))
    state, step, history = train.init_state(run), train.make_train_step(run), []
    for starts in np.random.default_rng(0).integers(len(TEXT) - 64, size=(60, 4, 1)):
        state, metrics = step(state, {"tokens": TEXT[starts + np.arange(64)].astype(np.int32)})
        history.append(metrics)
    losses = [float(metrics["loss"]) for metrics in history]
    assert np.mean(losses[-10:]) < 0.6 * losses[0]
    for layer in (1, 3):
        load = sum(np.asarray(metrics[f"layers.{layer}.moe.load"]) for metrics in history[-10:])
        assert load.min() > 0.5 * load.mean()
