"""Whole runs in this process: what they write, and how they resume."""

import io
import json
import math
import os
import shutil
import signal
import sys
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jaxmodel
from jaxmodel import InputError, Notice
from jaxmodel.checkpoint.runs import COMMIT_FILE, RunFolder
from jaxmodel.checkpoint.sources import open_run
from jaxmodel.config import flops_per_token
from jaxmodel.data import batches, load_data
from jaxmodel.formats.tokenizer import byte_assets
from jaxmodel.train import TrainingError, logs, loop, metric_files, mfu, run
from tests.helpers import random_stored
from tests.train.support import (
    PLAIN,
    leave_half_written,
    losses,
    metrics,
    run_config,
    snapshot,
    weights,
    with_train,
    write_documents,
)


@pytest.fixture(scope="module")
def config(documents):
    return run_config(documents)


@pytest.fixture(scope="module")
def whole(config, tmp_path_factory):
    """A run that nothing interrupted, with checkpoints of steps 2, 4 and 6."""
    folder = tmp_path_factory.mktemp("whole")
    state = run(config, folder)
    np.testing.assert_equal(weights(folder), jaxmodel_weights(state.model))
    return folder


@pytest.fixture
def partial(whole, tmp_path):
    """The same run, had it crashed after step 6 was logged and before it was saved."""
    folder = shutil.copytree(whole, tmp_path / "partial")
    shutil.rmtree(folder / "checkpoints" / "6")
    return folder


def jaxmodel_weights(model):
    return {name: np.asarray(weight) for name, weight in model.weights().items()}


def assert_same_run(folder, whole):
    assert [record["step"] for record in metrics(folder)] == [1, 2, 3, 4, 5, 6]
    assert losses(folder) == losses(whole)
    np.testing.assert_equal(weights(folder), weights(whole))


def read_events(path):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    return LegacyEventFileLoader(str(path)).Load()


def test_a_run_learns_validates_and_leaves_what_it_promises(config, tmp_path, with_plots):
    config = with_train(config, steps=9, eval_steps=2, eval_every=4, keep=2)
    state = run(config, tmp_path, profile=(2, 3))
    baseline, *records = metrics(tmp_path)
    assert records[-1]["validation_loss"] < baseline["validation_loss"] - 0.1
    assert [r["step"] for r in records if "validation_loss" in r] == [4, 8, 9]
    flops = records[3]["tokens_per_second"] * flops_per_token(PLAIN, 16)
    assert records[3]["mfu"] == pytest.approx(flops / mfu.peak_flops(None))

    data = load_data(config.data, seq_len=16, vocab_size=260, train_samples=72, valid_samples=16)
    batch = next(batches(data.valid, batch_size=16))
    logits = np.asarray(state.model(batch["tokens"]).logits, float)
    chosen = np.take_along_axis(logits, batch["targets"][..., None], -1)[..., 0]
    nats = (np.log(np.exp(logits).sum(-1)) - chosen).mean()
    assert records[-1]["validation_loss"] == pytest.approx(nats, rel=1e-5)
    assert records[-1]["validation_bits_per_byte"] == pytest.approx(nats / math.log(2), rel=1e-5)

    assert RunFolder(tmp_path).steps() == [8, 9]
    assert jaxmodel.load(tmp_path).assets == byte_assets()
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert list((tmp_path / "tensorboard").glob("plugins/profile/*/*.xplane.pb"))
    (events,) = (tmp_path / "tensorboard").glob("events.*")
    logged = {
        event.step: value.simple_value
        for event in read_events(events)
        for value in event.summary.value
        if value.tag == "loss"
    }
    assert logged == losses(tmp_path)


def test_a_half_written_checkpoint_and_a_torn_line_are_passed_over(config, whole, partial):
    leave_half_written(partial / "checkpoints" / "4")
    with open(partial / "metrics.jsonl", "a") as file:
        file.write('{"step": 7, "lo')
    with pytest.warns(Notice, match="half-written checkpoint of step 4"):
        run(config, partial)
    assert_same_run(partial, whole)


def test_a_finished_run_is_left_alone_until_its_steps_are_raised(config, partial):
    before = snapshot(partial)
    with pytest.warns(Notice, match=r"train\.steps was 6 and is now 4"):
        assert run(with_train(config, steps=4), partial).step == 4
    assert snapshot(partial) == before
    with pytest.warns(Notice, match=r"train\.steps was 6 and is now 7"):
        run(with_train(config, steps=7), partial)
    assert list(losses(partial)) == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize(
    ("number", "times", "ending"),
    [
        (signal.SIGTERM, 2, SystemExit),
        (signal.SIGHUP, 2, SystemExit),
        (signal.SIGINT, 1, KeyboardInterrupt),
    ],
)
def test_a_signal_saves_first(config, whole, tmp_path, number, times, ending, default_signals):
    config, handler = with_train(config, save_every=100), signal.getsignal(number)

    def interrupt(record):
        assert signal.getsignal(number) != handler
        for _ in range(times if record["step"] == 1 else 0):
            signal.raise_signal(number)

    with pytest.raises(ending):
        run(config, tmp_path, on_step=interrupt)
    (saved,) = RunFolder(tmp_path).steps()
    assert saved == max(losses(tmp_path)) < 6
    assert signal.getsignal(number) == handler
    run(config, tmp_path)
    assert_same_run(tmp_path, whole)


def test_a_second_ctrl_c_acts_at_once(config, tmp_path, default_signals):
    def interrupt(_):
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        run(config, tmp_path, on_step=interrupt)
    assert RunFolder(tmp_path).steps() == []


def test_a_resumed_run_asks_for_the_step_that_is_already_compiled(config, tmp_path, monkeypatch):
    programs, compile_step = [], loop.Loop._compile

    def compile_watched(self, state, batch):
        step = loop.make_train_step(self.config)
        programs.append(step.lower(state, batch).as_text())
        return compile_step(self, state, batch)

    monkeypatch.setattr(loop.Loop, "_compile", compile_watched)
    run(config, tmp_path)
    shutil.rmtree(tmp_path / "checkpoints" / "6")
    run(config, tmp_path)
    assert len(programs) == 2
    assert len(set(programs)) == 1


def test_a_run_goes_on_with_another_mesh(config, whole, partial):
    with pytest.warns(Notice, match=r"mesh\.tp was 1 and is now 2"):
        run(config.replace(mesh={"dp": 2, "fsdp": 2, "tp": 2}), partial)
    assert losses(partial) == pytest.approx(losses(whole), abs=1e-5)


def test_load_goes_on_in_a_new_folder_and_only_reads_the_old(config, whole, partial, tmp_path):
    before = snapshot(partial)
    run(config, tmp_path / "new", load=partial)
    assert losses(tmp_path / "new") == {step: losses(whole)[step] for step in (5, 6)}
    assert snapshot(partial) == before


def test_without_the_optimizer_only_the_moments_are_new(config, whole, partial, tmp_path):
    state = run(config, tmp_path / "new", load=partial, load_optimizer=False, save_optimizer=False)
    assert (state.step, state.optimizer.count) == (6, 2)
    assert losses(tmp_path / "new")[5] == losses(whole)[5]
    assert losses(tmp_path / "new")[6] != losses(whole)[6]
    with pytest.warns(Notice, match="saved without its optimiser"):
        assert run(config, None, load=tmp_path / "new").optimizer.count == 0


@pytest.mark.filterwarnings("ignore:since")
def test_the_random_state_is_the_saved_one_unless_told_otherwise(config, partial):
    saved = run(with_train(config, steps=4), None, load=partial).key
    reseeded = with_train(config, steps=4, seed=5)
    assert (run(reseeded, None, load=partial).key == saved).all()
    assert (run(reseeded, None, load=partial, load_rng=False).key != saved).any()


def test_init_takes_only_the_weights_and_no_folder_is_needed(config, whole, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    records = []
    with pytest.warns(Notice, match="holds no checkpoint"):
        state = run(config, None, init=whole, load="empty", on_step=records.append)
    assert (state.step, state.optimizer.count) == (6, 6)
    assert records[0]["loss"] < losses(whole)[1] - 0.1
    assert not list(tmp_path.iterdir())


def test_a_non_finite_step_stops_the_run_and_is_never_saved(config, whole, partial):
    wild = config.replace(optimizer=config.optimizer.replace(lr=1e30))
    message = "is inf at step 5.*good checkpoint of step 4"
    with pytest.warns(Notice), pytest.raises(TrainingError, match=message):
        run(with_train(wild, save_every=1), partial)
    assert RunFolder(partial).steps() == [2, 4]
    with pytest.warns(Notice):
        run(config, partial)
    assert_same_run(partial, whole)


def test_unchecked_non_finite_numbers_are_logged_as_null(config, tmp_path):
    wild = config.replace(optimizer=config.optimizer.replace(lr=1e30))
    run(wild, tmp_path, check_finite=False)
    assert losses(tmp_path)[6] is None


def test_a_log_that_cannot_be_written_catches_up_later(config, whole, partial, monkeypatch):
    class FullDisk:
        """Takes a part of one write, refuses the next two, and then has room again."""

        def __init__(self, file):
            self.file, self.writes = file, 0

        def write(self, data):
            self.writes += 1
            if self.writes in (2, 3):
                raise OSError(28, "No space left on device")
            return self.file.write(data[:9] if self.writes == 1 else data)

        def __getattr__(self, name):
            return getattr(self.file, name)

    def open_log(*args, **options):
        log = logs.open_log(*args, **options)
        log._file = FullDisk(log._file)
        return log

    monkeypatch.setattr(metric_files, "open_log", open_log)
    with pytest.warns(Notice, match="is behind the run, which goes on: No space left"):
        run(config, partial)
    assert_same_run(partial, whole)


def test_checkpoints_that_lost_their_commit_files_are_still_whole(config, whole, partial):
    for file in partial.rglob(COMMIT_FILE):
        file.unlink()
    before, steps = snapshot(partial / "checkpoints"), []
    run(config, partial, on_step=lambda record: steps.append(record["step"]))
    assert steps == [5, 6]
    assert before.items() <= snapshot(partial).items()
    assert_same_run(partial, whole)


@pytest.mark.parametrize("damage", [os.unlink, lambda file: os.truncate(file, 0)])
def test_a_checkpoint_that_may_be_whole_is_never_deleted(config, whole, partial, damage):
    for checkpoint in (partial / "checkpoints").iterdir():
        (checkpoint / COMMIT_FILE).unlink()
        damage(checkpoint / "_CHECKPOINT_METADATA")
    before = snapshot(partial)
    with pytest.raises(InputError, match=r"has lost its commit_success\.txt.*create that file"):
        run(config, partial)
    assert snapshot(partial) == before
    for checkpoint in (partial / "checkpoints").iterdir():
        (checkpoint / COMMIT_FILE).touch()
    run(config, partial)
    assert_same_run(partial, whole)


def test_retention_leaves_what_a_linked_checkpoint_leads_to(config, partial, tmp_path):
    archive = (partial / "checkpoints" / "2").rename(tmp_path / "archive")
    (partial / "checkpoints" / "2").symlink_to(archive)
    before = snapshot(archive)
    with pytest.warns(Notice, match="keep was"):
        run(with_train(config, keep=1), partial)
    assert (os.listdir(partial / "checkpoints"), snapshot(archive)) == (["6"], before)


def test_a_checkpoint_that_cannot_be_deleted_keeps_no_others(config, partial, monkeypatch):
    delete = RunFolder.delete

    def stubborn(folder, step):
        if step == 2:
            raise PermissionError(13, "Permission denied")
        delete(folder, step)

    monkeypatch.setattr(RunFolder, "delete", stubborn)
    with pytest.warns(Notice, match="keep was|an old checkpoint stays"):
        run(with_train(config, keep=1), partial)
    assert RunFolder(partial).steps() == [2, 6]


def test_a_closed_terminal_stops_nothing(config, whole, partial, monkeypatch):
    class Closed(io.StringIO):
        def write(self, _):
            raise BrokenPipeError

    monkeypatch.setattr(sys, "stderr", Closed())
    run(config, partial)
    assert_same_run(partial, whole)


def test_the_speed_is_that_of_the_step_itself(config, monkeypatch):
    """On a CPU, launching a step may take as long as running it."""
    now, records = [0.0], []
    compile_step = loop.Loop._compile

    def compile_slow_step(*args):
        step = compile_step(*args)

        def slow(*arrays):
            now[0] += 2.0
            return step(*arrays)

        return slow

    class AtOnce(ThreadPoolExecutor):
        def submit(self, *args):
            future = super().submit(*args)
            future.result()
            return future

    monkeypatch.setattr(loop.Loop, "_compile", compile_slow_step)
    monkeypatch.setattr(loop, "ThreadPoolExecutor", AtOnce, raising=False)
    monkeypatch.setattr(loop, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    run(config, None, on_step=records.append)
    assert [record["tokens_per_second"] for record in records] == [8 * 16 / 2.0] * 6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": PLAIN.replace(hidden_size=16)}, r"model\.hidden_size was 8 and is now 16"),
        ({"model": PLAIN.replace(norm={"eps": 0.5})}, r"another model: model\.norm\.eps"),
        ({"train": {"seq_len": 8}}, r"train\.seq_len was 16 and is now 8"),
        ({"mesh": {"dp": 16}}, "needs 16 devices"),
        ({"data": {"paths": ["missing.txt"]}}, r"missing\.txt"),
        ({"data": {}}, "no data"),
    ],
)
def test_bad_resumes_are_refused_and_change_nothing(config, partial, change, message):
    before = snapshot(partial)
    with warnings.catch_warnings(action="ignore"), pytest.raises(InputError, match=message):
        run(config.replace(**change), partial)
    assert snapshot(partial) == before


def test_data_may_move_but_not_change(config, whole, partial, documents, tmp_path):
    other = write_documents(tmp_path / "other.jsonl", seed=1)
    moved = config.replace(data=config.data.replace(paths=[str(other)]))
    with pytest.raises(InputError, match="the data or its tokenizer has changed"):
        run(moved, partial)
    shutil.copy(documents, other)
    with pytest.warns(Notice, match=r"data\.paths"):
        run(moved, partial)
    assert_same_run(partial, whole)


def test_a_second_run_in_the_folder_is_refused(config, whole, partial):
    def intrude(_):
        with pytest.raises(InputError, match="another run is using"):
            run(config, partial)

    run(config, partial, on_step=intrude)
    assert_same_run(partial, whole)


@pytest.mark.parametrize("name", ["metrics.jsonl", "checkpoints", "config.json"])
def test_a_folder_with_other_peoples_files_is_refused(config, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="is not a run folder"):
        run(config, tmp_path)
    with pytest.raises(InputError, match="is a file"):
        run(config, tmp_path / name)
    assert snapshot(tmp_path) == {tmp_path / name: b"mine"}


def test_bad_options_are_refused_before_the_folder_exists(config, tmp_path):
    for options, message in [
        ({"profile": (5, 7)}, "must lie within 1 to 6"),
        ({"init": random_stored(PLAIN.replace(pattern="-"))}, r"does not fit.*layers\.1"),
        ({"load": "s3://bucket/run"}, "neither a local folder nor"),
    ]:
        with pytest.raises(InputError, match=message):
            run(config, tmp_path / "new", **options)
    assert not list(tmp_path.iterdir())


def test_a_damaged_checkpoint_is_named_and_kept(config, partial):
    for path in (partial / "checkpoints" / "4").rglob("d/*"):
        path.write_bytes(path.read_bytes()[:20])
    before = snapshot(partial)
    for use in (lambda: run(config, partial), lambda: jaxmodel.load(partial)):
        with pytest.raises(
            InputError, match=r"cannot read the checkpoint .*4 \(.{5,200}\); restore"
        ):
            use()
    assert snapshot(partial) == before
    assert weights(partial, step=2)


def test_only_input_errors_come_from_a_damaged_record(partial):
    text = (partial / "run.json").read_text()
    stored = json.loads(text)
    junk = [None, 7, "x", [], [[1]], {"a": 1}, {"embedding": ["embedding", "head"]}]
    keys = ("version", "config", "stacks", "order", "started")
    texts = [text[:cut] for cut in range(0, len(text) - 2, 400)] + ["[]", "\0\xff"]
    texts += [json.dumps(stored | {k: v}) for k in keys for v in junk]
    for damaged in texts:
        (partial / "run.json").write_text(damaged)
        with pytest.raises(InputError):
            weights(partial)
    (partial / "run.json").write_text(json.dumps(stored | {"version": 3}))
    with pytest.raises(InputError, match="upgrade jaxmodel"):
        open_run(partial)
