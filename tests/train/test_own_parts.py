"""`train.run` and the step with a user's loss and optimiser."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxmodel
from jaxmodel import train
from tests.helpers import assert_close
from tests.model.support import build, some_tokens
from tests.train.support import (
    NOISY,
    PLAIN,
    losses,
    metrics,
    run_config,
    snapshot,
    weights,
    with_train,
)


def wrapped(model, batch, key=None, **options):
    value, found = jaxmodel.loss(model, batch, key, **options)
    return value, found | {"doubled": 2 * value}


def test_our_own_parts_given_as_a_users_make_the_same_run(documents, tmp_path):
    config = run_config(documents, NOISY, optimizer={"warmup_steps": 2}, steps=4, accumulation=2)
    train.run(config, tmp_path / "ours")
    train.run(config, tmp_path / "own", optimizer=train.make_optimizer(config), loss=wrapped)
    for got, want in zip(metrics(tmp_path / "own"), metrics(tmp_path / "ours"), strict=True):
        assert got.pop("doubled") == pytest.approx(2 * want["loss"])
        assert want.keys() - got.keys() == {"learning_rate"}
        assert got.pop("expert_load") == want["expert_load"]
        for name in got.keys() - {"tokens_per_second", "mfu"}:
            assert got[name] == pytest.approx(want[name], rel=1e-5), name
    want = weights(tmp_path / "ours")
    for name, got in weights(tmp_path / "own").items():
        assert_close(got, want[name], 1e-5, name)


def squares(model, batch, key=None, **_):
    return jnp.square(model(batch["tokens"]).logits - 1).mean(), {}


@pytest.mark.parametrize(
    "make",
    [
        lambda: optax.sgd(0.1),
        lambda: optax.chain(
            optax.add_noise(1e-4, 0.5, 0), optax.adafactor(0.1, min_dim_size_to_factor=4)
        ),
    ],
    ids=["no state", "keys and factors"],
)
def test_a_run_with_its_own_parts_resumes_exactly(documents, tmp_path, make):
    config, own = run_config(documents, steps=4), {"optimizer": make(), "loss": squares}
    train.run(config, tmp_path / "whole", **own)
    out = tmp_path / "parts"
    shutil.copytree(tmp_path / "whole", out)
    shutil.rmtree(out / "checkpoints" / "4")
    before = snapshot(out)
    for changes, message in [
        ({"optimizer": None}, "optimizer= of its own"),
        ({"optimizer": optax.adam(0.1)}, "another optimizer="),
        ({"loss": None}, "loss=squares"),
    ]:
        with pytest.raises(jaxmodel.InputError, match=message):
            train.run(config, out, **own | changes)
    assert snapshot(out) == before
    train.run(config, out, **own)
    assert losses(out) == losses(tmp_path / "whole")
    with pytest.warns(jaxmodel.Notice, match="loss was squares and is now jaxmodel.loss"):
        train.run(with_train(config, steps=5), out, loss=jaxmodel.loss, load_optimizer=False)
    with pytest.raises(jaxmodel.InputError, match="the config's optimiser"):
        train.run(with_train(config, steps=6), out, optimizer=make())


def test_a_line_search_gets_the_loss():
    config = run_config("unused", PLAIN.replace(dropout=0.0), accumulation=2)
    search = optax.chain(optax.sgd(100.0), optax.scale_by_backtracking_linesearch(30))
    state = train.init_state(config, model=build(config.model), optimizer=search)
    step, batch, found = (
        train.make_train_step(config, optimizer=search),
        {"tokens": some_tokens(8, 6)},
        [],
    )
    for _ in range(3):
        state, reported = step(state, batch)
        found.append(float(reported["loss"]))
    assert found[2] < found[1] < found[0]


def test_a_batch_of_ones_own_is_cut_into_microbatches():
    def regression(model, batch, key, **_):
        return jnp.square(model(inputs_embeds=batch[0]).hidden.mean((1, 2)) - batch[1]).mean(), {}

    config, rng = run_config("unused", accumulation=4), np.random.default_rng(0)
    batch = rng.normal(size=(8, 5, 8)).astype(np.float32), rng.normal(size=8)
    want, gradients = jax.value_and_grad(lambda m: regression(m, batch, None)[0])(build(PLAIN))
    step = train.make_train_step(config, loss=regression)
    found = step(train.init_state(config, model=build(PLAIN)), batch)[1]
    assert_close(found["loss"], want, 1e-6)
    assert_close(found["grad_norm"], optax.tree.norm(gradients), 1e-5)


@pytest.mark.parametrize(
    ("model", "loss", "message"),
    [
        (PLAIN, lambda model, batch: 0, "must have the form"),
        (PLAIN, "cross_entropy", "must have the form"),
        (PLAIN, lambda *x, **_: squares(*x)[0], "a scalar and a dict"),
        (PLAIN, lambda *x, **_: (squares(*x)[0], {"more": {}}), "metric 'more'"),
        (NOISY, squares, "routers' loads"),
    ],
)
def test_a_loss_that_cannot_serve_is_refused(model, loss, message):
    config = run_config("unused", model)
    with pytest.raises(jaxmodel.InputError, match=message):
        train.make_train_step(config, loss=loss).trace(
            train.abstract_state(config), train.abstract_batch(config)
        )


def test_accumulation_changes_nothing_with_multi_token_prediction():
    model = PLAIN.replace(pattern="-", dropout=0.0, mtp={"depth": 2, "loss_weight": 1.0})
    batch = {"tokens": some_tokens(4, 8), "mask": np.arange(8) < np.array([[8], [8], [3], [2]])}
    config = run_config("unused", model, accumulation=2)
    step = train.make_train_step(config, loss=wrapped)
    found = step(train.init_state(config, model=build(model)), batch)[1]
    assert_close(found["loss"], jaxmodel.loss(build(model), batch)[0], 1e-6)
