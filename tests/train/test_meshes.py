"""Ten steps on packed documents give one device's losses, on any mesh and any number of hosts."""

import re
import shutil
import signal
import socket
import time

import pytest

from jaxmodel import formats
from jaxmodel.checkpoint.runs import RunFolder
from jaxmodel.config import MeshConfig
from jaxmodel.train import run
from jaxmodel.train.run_writer import compilation_cache_in
from tests.cli.test_pretrain import TINY
from tests.data.helpers import write_pair
from tests.helpers import assert_close, random_stored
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


@pytest.mark.parametrize(("mesh", "kept"), [({}, 1), ({"dp": 2}, 0)])
def test_only_one_cpu_device_keeps_its_compiled_step(documents, tmp_path, mesh, kept):
    """A step for several, loaded from disk, can deadlock, as that for `ep=8` above does."""
    with compilation_cache_in(tmp_path / "own"):
        run(run_config(documents, mesh=mesh, steps=1), tmp_path / "run", keep_compiled=True)
    assert len(list(tmp_path.glob("run/compiled/*train_step*"))) == kept
    assert not list(tmp_path.glob("own/*train_step*"))


def start_pair(*words, outs, flag="--out", **options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    hosts = ("--coordinator", address, "--num-processes", 2, "--process-id")
    return [start_command(*words, flag, out, *hosts, i, **options) for i, out in enumerate(outs)]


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


def wait_for_steps(pair, out, count):
    log = out / "metrics.jsonl"
    while all(process.poll() is None for process in pair):
        if log.exists() and log.read_bytes().count(b"\n") >= count:
            return
        time.sleep(0.02)


def test_a_pair_stops_together_and_names_a_dead_peer(documents, tmp_path):
    config = run_config(
        documents, mesh={"fsdp": 2}, steps=5000, save_every=5000, eval_steps=1, eval_every=1
    )
    out, toml = tmp_path / "run", write_config(tmp_path / "run.toml", config)

    def start(home):
        # New hosts, whose own cache folders are empty.
        script = "import os; del os.environ['JAX_COMPILATION_CACHE_DIR']"
        env = {"XDG_CACHE_HOME": str(tmp_path / home)}
        return start_pair("--config", toml, outs=[out, out], script=script, env=env)

    pair = start("first")
    wait_for_steps(pair, out, 1)
    pair[1].send_signal(signal.SIGTERM)
    finish_pair(pair, 143)
    assert metrics(out)[0]["validation_loss"] > 0
    assert RunFolder(out).steps() == [max(losses(out))] != [5000]

    (saved,) = RunFolder(out).steps()
    pair = start("second")
    wait_for_steps(pair, out, saved + 2)
    pair[1].kill()
    first, _ = finish(pair[0], 1), finish(pair[1], -9)
    assert "Traceback" not in first
    assert re.search(f"error: another process has stopped.*checkpoint of step {saved}", first)
    assert not list(tmp_path.rglob("*train_step*"))


def test_a_pair_exports_one_weight_at_a_time_and_leaves_together(tmp_path):
    prefix = write_pair(tmp_path / "tokens", [range(32)] * 4)
    script = """import sys, time
from jaxmodel.checkpoint import models
from jaxmodel.formats import tensors
host_reader, write_file = models.host_reader, tensors.write_safetensors
def watched(model):
    fetch = host_reader(model)
    def read(name):
        print("EVENT read", file=sys.stderr)
        return fetch(name)
    return read
def write(*args):
    print("EVENT write", file=sys.stderr)
    return write_file(*args)
models.host_reader, tensors.write_safetensors = watched, write"""
    words = f"{TINY} --data-path {prefix} --save-interval 2 --tensor-model-parallel-size 2"
    out = tmp_path / "run"
    words, options = [*words.split(), "--enable-mg2hf-convert"], {"command": "pretrain"}
    pair = start_pair(*words, outs=[out, out], flag="--save", script=script, **options)
    try:
        second = finish(pair[1])
        exported = formats.open_model(out / "hf_2")
    finally:
        first = finish(pair[0])
    assert re.findall(r"EVENT (\w+)", first)[0] == "write"
    assert first.count("EVENT read") == second.count("EVENT read")
    for name, weight in weights(out).items():
        assert (exported.read(name) == weight).all()


def test_processes_that_share_no_folder_are_refused(documents, tmp_path):
    toml = write_config(tmp_path / "run.toml", run_config(documents, mesh={"fsdp": 2}))
    pair = start_pair("--config", toml, outs=[tmp_path / "a", tmp_path / "b"])
    first, second = finish_pair(pair, 2)
    assert "process 1 refused to start" in first
    assert "do not see the same run folder" in second
