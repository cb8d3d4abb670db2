"""Run folders and config files that a release wrote still open and resume. Never regenerate one.

`run-v1` is `run_config("documents.jsonl", NOISY, steps=4)`, and `run-v2` a run of that model whose
batch size changed after step 1. Their checkpoints after step 2 were removed, so their logs say
what the later steps must give. `run-v1-chats` is its own `config.toml`, trained to the end.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxmodel
from jaxmodel import InputError, Notice
from jaxmodel.checkpoint.runs import RunFolder
from jaxmodel.checkpoint.sources import open_run
from jaxmodel.cli.main import main
from jaxmodel.config import MoEConfig, RunConfig
from jaxmodel.data import load_data
from jaxmodel.train import run
from tests.train.support import metrics, weights, with_train

STORED = Path(__file__).parents[1] / "fixtures" / "stored"

pytestmark = pytest.mark.filterwarnings("ignore:since")


@pytest.fixture
def enter(tmp_path, monkeypatch):
    def enter(name):
        monkeypatch.chdir(shutil.copytree(STORED / name, tmp_path / "run"))
        return RunFolder(".").read_record().config

    return enter


@pytest.mark.parametrize(("name", "last"), [("run-v1", 4), ("run-v2", 6), ("run-v2-lora", 4)])
def test_each_version_opens_and_resumes(enter, name, last, with_plots):
    config, folder = enter(name), Path()
    assert jaxmodel.load(folder).config.pattern == "EE"
    run(config, folder)
    assert RunFolder(folder).steps()[-1] == last
    for got, want in zip(metrics(folder), metrics(STORED / name), strict=True):
        for key in ("step", "loss", "grad_norm", "weight_norm", "max_expert_load"):
            assert got[key] == pytest.approx(want[key], rel=1e-5), key
    assert (folder / "expert_load.png").read_bytes().startswith(b"\x89PNG")


def test_version_1_keeps_its_order_when_it_grows(enter, trained_on):
    config = enter("run-v1")
    plan = load_data(config.data, seq_len=16, vocab_size=260, train_samples=4 * 8).train
    run(with_train(config, steps=3), ".")
    run(with_train(config, steps=40), ".")
    assert trained_on[3] + trained_on[4] == [plan[i]["tokens"].tolist() for i in range(16, 32)]


def test_version_1_with_data_that_its_user_changed_is_refused(enter):
    config = enter("run-v1")
    with open("documents.jsonl", "a") as file:
        file.write('{"text": "one more"}\n')
    with pytest.raises(InputError, match="the data or its tokenizer has changed"):
        run(config, ".")


def test_version_1_goes_on_with_corrected_chats(enter, capsys):
    enter("run-v1-chats")
    before, words = weights("."), ["train", "--config", "config.toml", "--out", "."]
    assert main([*words, "--steps", "3", "--lr", "0"]) == 0
    said = capsys.readouterr().err
    assert "keeps its weights, moments and step, and goes on with corrected data: chats" in said
    np.testing.assert_equal(weights("."), before)
    state = run(with_train(RunConfig.from_toml("config.toml"), steps=4), ".")
    assert (state.step, state.optimizer.count, state.model.config.rope_length) == (4, 4, 64)


def test_version_1_keeps_a_setting_that_its_config_now_gives_another_value(enter):
    config = enter("run-v1-chats")
    config = config.replace(model=config.model.replace(rope_length=None))
    for steps in (3, 4):
        with pytest.warns(Notice, match="keeps the model that it was trained as|corrected data"):
            assert run(with_train(config, steps=steps), ".").model.config.rope_length == 64


def test_version_1_goes_on_where_its_own_data_is_refused_now(enter):
    config = enter("run-v1")
    stored = json.loads(Path("run.json").read_text())
    stored["config"]["data"]["paths"], stored["data"] = ["table.csv"], "its fingerprint as prose"
    Path("run.json").write_text(json.dumps(stored))
    Path("table.csv").write_text("prompt,completion\na,b\n")
    with pytest.warns(
        Notice, match=r"corrected data: its earlier data is refused now \(.*table\.csv"
    ):
        assert run(config, ".").step == 4


def test_version_1_says_that_its_rate_is_corrected(enter):
    config = enter("run-v1")
    with pytest.warns(Notice, match="Megatron's inverse square root rate, which is lower"):
        run(config.replace(optimizer=config.optimizer.replace(decay="inverse_sqrt")), ".")


@pytest.mark.parametrize(
    ("decay", "min_lr", "weight"), [(0, 1e-3, 0.05), (0.1, 1e-3, 0.1), (0, 0, 0.1)]
)
def test_version_1_corrects_only_a_balance_weight_that_was_imported(enter, decay, min_lr, weight):
    enter("run-v1")
    stored = json.loads(Path("run.json").read_text())
    stored["config"]["optimizer"] |= {"weight_decay": decay, "lr": 1e-2, "min_lr": min_lr}
    stored["config"]["model"]["moe"]["router"]["top_k"] = 1
    Path("run.json").write_text(json.dumps(stored))
    Path("tokenizer/origin.json").write_text('{"version": 1, "model_type": "mixtral"}')
    assert open_run(".").config.branch(MoEConfig).router.balance_weight == weight


def test_each_version_of_a_config_file_keeps_its_rotary_length():
    first = RunConfig.from_toml(STORED / "run-v1-chats" / "config.toml")
    second = RunConfig.from_toml(STORED / "config-v2.toml")
    assert second.model.rope_length is None
    assert first == second.replace(model=second.model.replace(rope_length=64))
