"""Control over a long run: a ramp, skipped steps, epochs, phases, a baseline and W&B."""

import json
import re
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxmodel
from jaxmodel import train
from jaxmodel.checkpoint.record import Order
from jaxmodel.checkpoint.runs import RunFolder
from jaxmodel.cli.main import main
from jaxmodel.config import ModelConfig, OptimizerConfig
from jaxmodel.config.base import fields_of
from jaxmodel.data import batches, load_data
from tests.helpers import assert_close
from tests.train.support import (
    losses,
    metrics,
    run_config,
    snapshot,
    weights,
    with_train,
    write_config,
    write_documents,
)

ROTARY = ModelConfig(
    pattern="*-", hidden_size=8, vocab_size=260, attention={"heads": 2}, max_length=16
)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_documents(tmp_path_factory.mktemp("data") / "data.jsonl", 200)


def command(*words):
    return main(["train", *map(str, words)])


def by_hand(config, state, plan, planned):
    """The state after a step on each (first sample, size, place in the schedule)."""
    options = {"seq_len": config.train.seq_len, "vocab_size": 260, "planned_samples": planned}
    rows = load_data(config.data, train_samples=200, **options).train
    for step, (first, size, position) in plan.items():
        batch = next(batches(rows, batch_size=size, start_sample=first))
        one = with_train(config, batch_size=size, batch_ramp=(), accumulation=1)
        state = state._replace(step=state.step * 0 + step - 1)
        state = train.make_train_step(one)(state, batch, np.float32(position))[0]
    return state


def assert_same_weights(found, state):
    for name, weight in state.model.weights().items():
        assert_close(found[name], weight, 1e-5, name)


def test_a_ramp_and_skipped_steps_take_their_samples(data, tmp_path):
    config = run_config(data, batch_ramp=[(4, 10)], skip_steps=[2, 4], keep=None)
    train.run(config, tmp_path / "run", samples=40)
    plan = {1: (0, 4, 0), 3: (8, 4, 1), 5: (20, 8, 2.5), 6: (28, 8, 3.5)}
    assert list(losses(tmp_path / "run")) == list(plan)
    assert_same_weights(
        weights(tmp_path / "run"), by_hand(config, train.init_state(config), plan, 40)
    )
    assert command("--from", tmp_path / "run", "--from-step", 2, "--out", tmp_path / "again") == 0
    assert losses(tmp_path / "again").items() <= losses(tmp_path / "run").items()


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.dictionaries(st.integers(1, 60), st.integers(1, 8), max_size=4), st.integers(0, 30))
def test_a_resume_anywhere_keeps_the_ramp(stages, resumed_at):
    config = run_config("data", batch_ramp=[(stages[n], n) for n in sorted(stages)], steps=40)
    order, consumed = Order.fresh(config).resumed(resumed_at, config.train), 0
    for step in range(40):
        size = next((stages[n] for n in sorted(stages) if consumed < n), 8)
        assert (order.consumed(step), order.batch_size(step)) == (consumed, size)
        assert order.steps_within(consumed + size - 1) == step
        consumed += size


@pytest.fixture(scope="module")
def first(data, tmp_path_factory):
    folder, seen = tmp_path_factory.mktemp("first") / "run", []
    config = run_config(data, ROTARY, steps=4, eval_steps=1)
    train.run(config, folder, on_step=seen.append)
    assert [record["step"] for record in seen] == [1, 2, 3, 4]
    return folder, config


def test_the_baseline_is_the_untrained_models_loss(first):
    folder, config = first
    options = {"seq_len": 16, "vocab_size": 260, "train_samples": 1, "valid_samples": 8}
    batch = next(batches(load_data(config.data, **options).valid, batch_size=8))
    expected = jaxmodel.loss(train.init_state(config).model, batch, train=False)[0]
    assert metrics(folder)[0]["step"] == 0
    assert metrics(folder)[0]["validation_loss"] == pytest.approx(float(expected), 1e-5)


def test_a_phase_keeps_the_moments_and_reads_new_data_from_its_start(first, tmp_path):
    (folder, config), other = first, write_documents(tmp_path / "other.jsonl", 90, seed=1)
    before, out = snapshot(folder), tmp_path / "phase"
    words = ["--from", folder, "--from-step", 2, "--out", out, "--data", other, "--seq-len", 32]
    words += ["--rope-base", 5e5, "--batch-size", 4, "--eval-steps", 0]
    assert command(*words, "--steps", 3) == command(*words, "--steps", 4) == 0
    assert command("--out", out, "--steps", 5) == 0
    assert snapshot(folder) == before

    phase = RunFolder(out).read_record().config
    old = train.run(with_train(config, steps=2), None, load=folder, load_step=2)
    model = jaxmodel.Model.from_arrays(phase.model, dict(old.model.weights()))
    state = train.init_state(phase, model=model, optimizer=old.optimizer)
    plan = {3: (0, 4, 2), 4: (4, 4, 3), 5: (8, 4, 4)}
    assert_same_weights(weights(out), by_hand(phase, state, plan, 4))
    assert main(["convert", str(out), str(tmp_path / "hf"), "--to", "hf"]) == 0
    keys = json.loads((tmp_path / "hf/config.json").read_text())
    assert (keys["max_position_embeddings"], keys["rope_theta"]) == (32, 5e5)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--out RUN --rope-base 7", "go on with it in another folder, with --from"),
        ("--from RUN --from-step 3 --out NEW", r"choose from \[2, 4\]"),
        ("--from RUN --from-step 2 --out RUN", "would replace the later checkpoints"),
        ("--from NEW --out NEW", "holds no run's checkpoint"),
        ("--from RUN --out NEW", "at step 4 already"),
        ("--from RUN --out NEW --steps 6 --skip-steps 3", "cannot be skipped.*--from-step"),
        ("--out RUN --seq-len 8", "with --from"),
        ("--out RUN --base NEW", "leave out the base"),
        ("--from RUN --out NEW --lora-rank 2", "other weights.*--init"),
        ("--out RUN --steps 9 --epochs 2", "either --steps or --epochs"),
        ("--out RUN --muon-rms 1", "without --optimizer muon"),
        ("--out RUN --batch-ramp 16:5", "above batch_size"),
        ("--out RUN --lora-alpha -1", "--lora-alpha must be above 0"),
    ],
)
def test_what_a_phase_cannot_be(first, tmp_path, capsys, words, message):
    places = {"RUN": first[0], "NEW": tmp_path / "new"}
    assert command(*(places.get(word, word) for word in words.split())) == 2
    assert re.search(message, capsys.readouterr().err)


def test_a_phases_config_changes_only_its_own_keys(first, tmp_path, capsys):
    path, (folder, config) = tmp_path / "phase.toml", first
    path.write_text(
        "[model.attention.rope]\nscaling = {kind = 'linear', factor = 2}\n"
        "[train]\nsteps = 5\n[optimizer]\ndecay = 'wsd'\ndecay_steps = 4.25"
    )
    for _ in range(2):  # The second start finds the first one's baseline, and no checkpoint.
        shutil.rmtree(tmp_path / "run/checkpoints", ignore_errors=True)
        assert command("--from", folder, "--config", path, "--out", tmp_path / "run") == 0
    phase = RunFolder(tmp_path / "run").read_record().config
    assert (phase.data, phase.train) == (config.data, config.train.replace(steps=5))
    assert phase.model.attention.rope.scaling.factor == 2
    baseline, step = metrics(tmp_path / "run")
    assert (baseline["step"], step["learning_rate"]) == (4, pytest.approx(config.optimizer.lr))


def test_epochs_set_the_length_and_a_dry_run_shows_it(data, tmp_path, capsys):
    config = run_config(data).replace(data={"paths": [str(data)], "split": (1, 0, 0)})
    words = ["--config", write_config(tmp_path / "run.toml", config), "--out", tmp_path / "run"]
    tokens = sum(len(json.loads(line)["text"]) + 1 for line in data.read_text().splitlines())
    steps = -(-(tokens - 1) // (2 * 16 * 8))
    assert command(*words, "--epochs", 0.5, "--dry-run") == 0
    shown = capsys.readouterr().out
    assert re.search(rf"lr = 0.01\n.*steps: {steps}\nepochs: 0.5.*«", shown, re.DOTALL)
    assert not (tmp_path / "run").exists()
    assert command(*words, "--epochs", 0.5) == 0
    assert max(losses(tmp_path / "run")) == steps


def test_every_optimizer_key_has_a_flag(first, capsys):
    keys = {"name": "muon", "decay": "wsd", "final_decay": "cosine", "muon_polynomials": "quintic"}
    keys |= {"muon_steps": 3, "muon_nesterov": False}
    keys |= {name: 0.25 for name in fields_of(OptimizerConfig) if name not in keys}
    flags = {f"--{name.replace('_', '-')}={x}" for name, x in keys.items() if x} - {"--name=muon"}
    words = ["--init", first[0], "--data", *first[1].data.paths, "--dry-run"]
    assert command(*words, *flags, "--optimizer=muon", "--no-muon-nesterov") == 0
    lines = capsys.readouterr().out.splitlines()
    assert {f"{name} = {json.dumps(x)}" for name, x in keys.items()} <= set(lines)


def test_weights_and_biases_offline(first, tmp_path, monkeypatch):
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    out = tmp_path / "run"
    for steps in (5, 6):
        assert command("--from", first[0], "--out", out, "--steps", steps, "--wandb-project=p") == 0
    wandb.teardown()
    files, logged = sorted(out.glob("wandb/offline-*/*.wandb")), []
    assert len({path.name for path in files}) == 1  # The resume has the same id.
    for path in files:
        # Entries follow a header of 7 bytes, and have one of that size with their length.
        content, at = path.read_bytes(), 7
        while at < len(content):
            end = at + 7 + int.from_bytes(content[at + 4 : at + 6], "little")
            items, at = Record.FromString(content[at + 7 : end]).history.item, end
            row = {x.key or x.nested_key[0]: json.loads(x.value_json) for x in items}
            logged += [{k: x for k, x in row.items() if not k.startswith("_")}] * bool(row)
    assert logged == metrics(out)
