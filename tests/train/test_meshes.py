"""Ten steps on packed documents give one device's losses, on any mesh and any number of hosts."""

import shutil
import signal
import socket
import time

import pytest

from jaxmodel import formats
from jaxmodel.checkpoint.runs import RunFolder
from jaxmodel.config import MeshConfig
from jaxmodel.train import run
from tests.support import assert_close, random_stored
from tests.train.support import (
    HYBRID,
    finish,
    losses,
    metrics,
    run_config,
    start_command,
    weights,
    write_config,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def config(documents):
    model = HYBRID.replace(dropout=0.1)
    return run_config(documents, model, steps=10, save_every=5, optimizer={"lr": 3e-3})


@pytest.fixture(scope="module")
def initial(config, tmp_path_factory):
    """Large weights, read from a folder: drawing them would compile more than the step does."""
    folder = tmp_path_factory.mktemp("initial") / "model"
    formats.write_model(random_stored(config.model), folder)
    return folder


@pytest.fixture(scope="module")
def one_device(config, initial, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    run(config, folder, init=initial)
    assert losses(folder)[10] < losses(folder)[1] - 0.3
    return folder


def assert_agree(folder, one_device):
    assert losses(folder) == pytest.approx(losses(one_device), abs=1e-4)
    for got, want in zip(metrics(folder), metrics(one_device), strict=True):
        assert got["grad_norm"] == pytest.approx(want["grad_norm"], rel=1e-4)
        assert got["expert_load"] == want["expert_load"]
    want = weights(one_device)
    for name, got in weights(folder).items():
        assert_close(got, want[name], 1e-3, name)


@pytest.mark.parametrize(
    "mesh", ["dp=8", "fsdp=4", "tp=4", "ep=8", "cp=4", "ep=2,tp=2", "fsdp=2,cp=2,tp=2"]
)
def test_a_mesh_trains_like_one_device(config, initial, one_device, tmp_path, mesh):
    run(config.replace(mesh=MeshConfig.parse(mesh)), tmp_path, init=initial)
    assert_agree(tmp_path, one_device)


def start_pair(*words, outs):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    hosts = ("--coordinator", address, "--num-processes", 2, "--process-id")
    return [start_command(*words, "--out", out, *hosts, i) for i, out in enumerate(outs)]


def finish_pair(pair, status=0):
    try:
        return [finish(process, status) for process in pair]
    finally:
        for process in pair:
            process.kill()


def test_two_processes_train_like_one_and_hand_over(config, initial, one_device, tmp_path):
    out, toml = tmp_path / "run", write_config(tmp_path / "run.toml", config)
    words = ("--config", toml, "--init", initial, "--mesh", "dp=2,cp=2,ep=2")
    first, second = finish_pair(start_pair(*words, outs=[out, out]))
    assert "step 10/10" in first
    assert "step 10/10" not in second
    assert_agree(out, one_device)

    shutil.rmtree(out / "checkpoints" / "10")
    with pytest.warns(UserWarning, match=r"mesh\.dp was 2 and is now 1"):
        run(config.replace(mesh={"tp": 2}), out)
    assert_agree(out, one_device)


def test_sigterm_to_one_process_saves_and_stops_both(documents, tmp_path):
    config = run_config(
        documents, mesh={"fsdp": 2}, steps=5000, save_every=5000, eval_steps=1, eval_every=1
    )
    out, toml = tmp_path / "run", write_config(tmp_path / "run.toml", config)
    pair = start_pair("--config", toml, outs=[out, out])
    log = out / "metrics.jsonl"
    while all(p.poll() is None for p in pair) and not (log.exists() and log.stat().st_size):
        time.sleep(0.02)
    pair[1].send_signal(signal.SIGTERM)
    finish_pair(pair, 143)
    assert metrics(out)[0]["validation_loss"] > 0
    assert RunFolder(out).steps() == [max(losses(out))] != [5000]


def test_processes_that_share_no_folder_are_refused(documents, tmp_path):
    toml = write_config(tmp_path / "run.toml", run_config(documents, mesh={"fsdp": 2}))
    pair = start_pair("--config", toml, outs=[tmp_path / "a", tmp_path / "b"])
    first, second = finish_pair(pair, 2)
    assert "process 1 refused to start" in first
    assert "do not see the same run folder" in second
