"""Runs with adapters or frozen weights: what they change, what they store, and their base."""

import shutil

import numpy as np
import pytest

import jaxmodel
from jaxmodel import formats, train
from jaxmodel.cli.main import main
from jaxmodel.config.weights import weight_specs
from jaxmodel.support.errors import InputError
from tests.helpers import assert_close, random_stored
from tests.train.support import (
    NOISY,
    losses,
    run_config,
    weights,
    with_train,
    write_documents,
)

WIDE = NOISY.replace(hidden_size=128, moe=NOISY.moe.replace(expert={"width": 256}))


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    formats.write_model(random_stored(WIDE), folder / "base")
    config = run_config(write_documents(folder / "data.jsonl"), WIDE, steps=4)
    config = config.replace(lora={"rank": 1})
    return folder, config, train.run(config, folder / "run", init=folder / "base")


def test_only_the_adapters_train_and_are_stored(finished):
    folder, _, state = finished
    base, live, merged = random_stored(WIDE), dict(state.model.weights()), weights(folder / "run")
    assert all("_lora_" in name for name in state.optimizer.mu)
    for name in weight_specs(WIDE):
        np.testing.assert_array_equal(live[name], base.read(name), name)  # The expert bias too.
        assert ("experts_" in name) != np.array_equal(merged[name], base.read(name)), name
    tokens = np.arange(12)[None]
    assert_close(jaxmodel.load(folder / "run")(tokens).logits, state.model(tokens).logits, 1e-5)
    assert size(folder / "run/checkpoints/4") < 0.05 * size(folder / "base")
    assert not (folder / "run/frozen").exists()


def test_a_resume_takes_the_base_from_its_new_place(finished, tmp_path):
    folder, config, _ = finished
    shutil.copytree(folder / "base", tmp_path / "base")
    train.run(config, tmp_path / "run", init=tmp_path / "base")
    shutil.rmtree(tmp_path / "run/checkpoints/4")
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(InputError, match=r"base model, and that does not open.*--base"):
        train.run(config, tmp_path / "run")
    assert main(["convert", f"{tmp_path}/run", f"{tmp_path}/a", "--base", f"{tmp_path}/moved"]) == 0
    assert main(["train", f"--out={tmp_path}/run", f"--base={tmp_path}/moved"]) == 0
    assert losses(tmp_path / "run") == losses(folder / "run")
    for name, weight in weights(tmp_path / "run").items():
        np.testing.assert_array_equal(weight, weights(folder / "run")[name])


def test_a_base_with_one_changed_value_is_refused(finished, tmp_path):
    folder, config, _ = finished
    base = random_stored(WIDE)

    def read(name):
        weight = base.read(name).copy()
        weight.flat[1] += 1e-3 * (name == "layers.1.moe.experts_up")
        return weight

    formats.write_model(formats.StoredModel(WIDE, read), tmp_path / "other")
    with pytest.raises(InputError, match=r"its layers\.1\.moe\.experts_up differs"):
        jaxmodel.load(folder / "run", base=tmp_path / "other")
    with pytest.raises(InputError, match="differs"):
        train.run(with_train(config, steps=5), folder / "run", init=tmp_path / "other")


def test_nothing_replaces_the_base_or_changes_what_trains(finished, capsys):
    folder, config, _ = finished
    assert main(["convert", f"{folder}/run", f"{folder}/base", "--overwrite"]) == 2
    assert "holds the frozen weights" in capsys.readouterr().err
    assert main(["describe", f"{folder}/run"]) == 0
    assert f"{folder}/base, with 6 adapters" in capsys.readouterr().out
    with pytest.raises(InputError, match=r"other weights: lora\.rank was 1 and is now 2"):
        train.run(config.replace(lora={"rank": 2}), folder / "run")


def test_a_run_as_the_base_may_be_deleted(finished, tmp_path):
    folder, config, _ = finished
    shutil.copytree(folder / "run", tmp_path / "first")
    train.run(with_train(config, steps=2), tmp_path / "run", init=tmp_path / "first")
    shutil.rmtree(tmp_path / "first")
    state = train.run(config, tmp_path / "run")
    router = "layers.1.moe.router"
    np.testing.assert_array_equal(
        weights(tmp_path / "run")[router], random_stored(WIDE).read(router)
    )
    jaxmodel.save(state.model, tmp_path / "saved")
    for name, weight in weights(tmp_path / "run").items():
        np.testing.assert_array_equal(weight, formats.open_model(tmp_path / "saved").read(name))


def test_freezing_one_layer_of_a_stack_on_a_mesh_in_bfloat16(tmp_path):
    formats.write_model(base := random_stored(NOISY), tmp_path / "base")
    data = write_documents(tmp_path / "data.jsonl")
    options = {"freeze": ["layers.0.*", "embedding"], "dtype": "bfloat16", "steps": 1}
    config = run_config(data, NOISY, {"fsdp": 2, "ep": 2}, **options)
    train.run(config, tmp_path / "run", init=tmp_path / "base")
    state = train.run(with_train(config, steps=2), tmp_path / "run")
    assert state.model.embedding.dtype == "bfloat16"
    assert not any(name.startswith(("layers.0.", "embedding")) for name in state.optimizer.nu)
    for name, weight in weights(tmp_path / "run").items():
        frozen = name.startswith(("layers.0.", "embedding"))
        assert np.array_equal(weight, base.read(name)) == frozen, name


def test_your_own_loop_gets_adapters_and_no_gradient_for_frozen_experts(tmp_path):
    def expert_gradients(config):
        state, batch = train.abstract_state(config), train.abstract_batch(config)
        text = train.make_train_step(config).lower(state, batch).compile().as_text()
        return text.count("f32[4,128,256]{2,1,0} dynamic-update-slice")

    config = run_config("data", WIDE.replace(pattern="E"))
    assert expert_gradients(config) > expert_gradients(config.replace(lora={"rank": 2})) == 0
    model = jaxmodel.Model.from_arrays(NOISY, random_stored(NOISY).read)
    config = run_config("data", NOISY).replace(lora={"targets": ["layers.1.*"]})
    before, after = (
        dict(model.weights()),
        dict(train.init_state(config, model=model).model.weights()),
    )
    assert {name.split(".")[1] for name in after.keys() - before.keys()} == {"1"}
    assert all(np.array_equal(after[name], weight) for name, weight in before.items())
