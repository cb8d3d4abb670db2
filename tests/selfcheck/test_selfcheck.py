"""`selfcheck` and what follows from it, on a CPU that stands in for an accelerator."""

import json
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jaxmodel
from jaxmodel.cli.main import main
from jaxmodel.config import ModelConfig
from jaxmodel.ops import rankings
from jaxmodel.ops.kernels import KERNELS, Kernel, choose
from jaxmodel.ops.rankings import Choice, Rankings, Request
from jaxmodel.selfcheck import trials
from jaxmodel.selfcheck.cases import CASES
from jaxmodel.selfcheck.requests import every_kind, model_requests, training_requests
from jaxmodel.ssm.mamba2 import xla
from jaxmodel.support.errors import Notice
from tests.helpers import random_stored
from tests.model.support import abstract_model
from tests.ops.tpu import chips
from tests.train.support import PLAIN, run_config, write_documents

MODEL = ModelConfig(
    pattern="M", hidden_size=8, vocab_size=260, mamba2={"head_dim": 4, "d_state": 3, "groups": 2}
)
SHAPE = {"heads": 4, "head_dim": 4, "groups": 2, "state": 3}
SCAN = Request("mamba2 scan", "float32", tuple(SHAPE.items()))


@pytest.fixture
def accelerator(monkeypatch, tmp_path):
    monkeypatch.setattr(rankings, "on_accelerator", lambda: True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    rankings.saved.cache_clear()
    yield
    rankings.saved.cache_clear()


@pytest.fixture
def plant(monkeypatch, accelerator):
    """Makes "pallas" the XLA scan with a change to its output, and one of the two slow."""
    scan, traced = xla.scan, []
    table = {"sequential": Kernel(), "pallas": Kernel(auto=()), "reference": Kernel(auto=())}
    monkeypatch.setitem(KERNELS, "mamba2 scan", table)

    def plant(slow, change=lambda y: y):
        def kernel(name, *arguments):
            traced.append(name)
            if name == slow:
                jax.debug.callback(lambda: time.sleep(0.2))
            y, state = scan("sequential", *arguments)
            return change(y) if name == "pallas" else y, state

        monkeypatch.setattr(xla, "scan", kernel)
        monkeypatch.setattr("jaxmodel.ssm.mamba2.pallas.call.scan", lambda *a: kernel("pallas", *a))
        return traced

    return plant


def wrong_gradient(y):
    return 1.1 * y - jax.lax.stop_gradient(0.1 * y)


def crash(y):
    raise RuntimeError("out of VMEM")


@pytest.mark.parametrize(
    ("slow", "change", "best", "passed"),
    [
        ("sequential", lambda y: y, "pallas", True),
        ("pallas", lambda y: y, "sequential", True),
        ("sequential", lambda y: y.at[0, 200].set(0), "sequential", False),
        ("sequential", lambda y: y.at[0, 9, 1, 1].set(jnp.nan), "sequential", False),
        ("sequential", wrong_gradient, "sequential", False),
        ("sequential", crash, "sequential", False),
    ],
)
def test_auto_takes_a_kernel_only_if_it_is_right_and_faster(
    plant, tmp_path, capsys, monkeypatch, slow, change, best, passed
):
    plant(slow, change)
    monkeypatch.setattr("jaxmodel.selfcheck.requests.model_requests", lambda *_: [SCAN])
    assert choose("mamba2 scan", "cpu", "float32", shape=SHAPE).name == "sequential"
    assert main(["selfcheck", "--json", "--repeats", "1"]) == (0 if passed else 1)
    report = json.loads(capsys.readouterr().out)
    assert report["passed"] == passed
    assert report["checks"][0]["faulty"] == ([] if passed else ["pallas"])
    assert choose("mamba2 scan", "cpu", "float32", shape=SHAPE).name == best
    assert choose("mamba2 scan", "cpu", "float32", shape=SHAPE | {"state": 4}).name == "sequential"
    assert choose("mamba2 scan", "cpu", "float32", "pallas", shape=SHAPE).name == "pallas"


@pytest.mark.slow
def test_a_run_measures_its_kernels_once_and_keeps_them(plant, tmp_path, monkeypatch):
    monkeypatch.setattr(trials, "check", only_the_scan(trials.check))
    data, folder = write_documents(tmp_path / "a.jsonl"), tmp_path / "run"

    def kernel_of_step(steps):
        traced.clear()
        jaxmodel.train.run(run_config(data, MODEL, steps=steps, batch_size=1), folder)
        stored = json.loads((folder / "run.json").read_text())["kernels"]
        assert stored["choices"][str(SCAN)][0] == [traced[-1], None]
        return traced[-1]

    traced = plant(slow="sequential")
    assert kernel_of_step(1) == "pallas"
    rankings.save(Rankings(rankings.this_device(), {str(SCAN): (Choice("sequential"),)}))
    assert kernel_of_step(2) == "pallas"

    traced = plant(slow="sequential", change=wrong_gradient)
    monkeypatch.setattr(rankings, "__version__", "next")
    rankings.saved.cache_clear()
    with pytest.warns(Notice, match="chosen again"), pytest.warns(Notice, match='"pallas" fails'):
        assert kernel_of_step(3) == "sequential"


def only_the_scan(check):
    return lambda request, **options: (
        check(request, 1, **options) if request == SCAN else trials.Check(request, ())
    )


def test_a_damaged_or_foreign_ranking_is_passed_over(accelerator):
    rankings.save(
        Rankings(rankings.this_device(), {str(SCAN): (Choice("gone"), Choice("associative", 8))})
    )
    assert choose("mamba2 scan", "cpu", "float32", shape=SHAPE) == ("associative", 8)
    assert choose("mamba2 scan", "tpu", "float32", shape=SHAPE) == ("sequential", None)
    rankings.path().write_text('{"version": 1, "choices": 3}')
    rankings.saved.cache_clear()
    with pytest.warns(Notice, match="run jaxmodel selfcheck"):
        assert choose("mamba2 scan", "cpu", "float32", shape=SHAPE).name == "sequential"


def test_the_first_version_of_a_ranking_opens():
    path = Path(__file__).parents[1] / "fixtures" / "stored" / "kernels-v1.json"
    stored = Rankings.from_dict(json.loads(path.read_text()), path)
    with rankings.following(stored):
        assert choose("mamba2 scan", "tpu", "float32", shape=SHAPE) == ("pallas", 128)


def test_every_operation_has_a_case_and_is_asked_for():
    asked = {request.operation for request in model_requests(every_kind(), "float32")}
    assert asked == CASES.keys() == KERNELS.keys()


@pytest.mark.slow
def test_every_kernel_passes_here(capsys):
    assert main(["selfcheck", "--dtype", "bfloat16", "--repeats", "1"]) == 0
    assert "ok, interpreted" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("dropout", "dtype", "cause"),
    [(0.1, "bfloat16", "attention.dropout"), (0, "float32", "not float32"), (0, "bfloat16", None)],
)
def test_a_setting_that_leaves_the_fast_kernel_is_named(dropout, dtype, cause):
    config = ModelConfig(pattern="*", hidden_size=256, attention={"heads": 2, "dropout": dropout})
    model = abstract_model(config, mesh=jaxmodel.make_mesh(devices=chips()), dtype=dtype)
    notices = [
        *filter(None, training_requests(model, {"tokens": jnp.zeros((1, 128), int)}).values())
    ]
    assert [cause in notice and '"splash"' in notice for notice in notices] == [True] * bool(cause)


@pytest.mark.parametrize(
    ("flags", "toml", "mesh", "dtype"),
    [
        ("", None, "fsdp=8", "bfloat16"),
        ("--batch-size 2 --dtype float32", None, "fsdp=2,tp=4", "float32"),
        ("--mesh dp=1", None, "dp=1", "bfloat16"),
        ("", "[train]\nsteps = 3\n[mesh]\ndp = 1", "dp=1", "bfloat16"),
        ("", '[train]\ndtype = "float32"', "fsdp=8", "float32"),
    ],
)
def test_defaults_use_the_accelerators(
    accelerator, monkeypatch, tmp_path, flags, toml, mesh, dtype
):
    given = []
    monkeypatch.setattr("jaxmodel.cli.runtime.train", lambda config, *_, **__: given.append(config))
    jaxmodel.formats.write_model(random_stored(PLAIN), tmp_path / "model")
    if toml:
        (tmp_path / "run.toml").write_text(toml)
        flags += f" --config {tmp_path / 'run.toml'}"
    main(f"train --init {tmp_path / 'model'} --out {tmp_path / 'run'} --data a {flags}".split())
    assert (str(given[0].mesh), given[0].train.dtype) == (mesh, dtype)


def test_a_fixed_chunk_size_is_the_one_that_is_checked(plant):
    plant(slow="sequential")
    model = abstract_model(MODEL.with_branches(type(MODEL.mamba2), chunk_size=32))
    requests = training_requests(model, {"tokens": jnp.zeros((1, 8), int)})
    [request] = [one for one in requests if one.operation == "mamba2 scan"]
    assert dict(request.shape) == SHAPE | {"chunk": 32}
    assert trials.check(request, 1).ranking[0] == Choice("pallas")


def test_kernels_that_all_raise_leave_no_ranking(plant, monkeypatch):
    plant(slow=None, change=crash)
    monkeypatch.setattr(xla, "scan", lambda *_: crash(None))
    check = trials.check(SCAN, 1)
    assert (check.faulty, check.ranking) == (["sequential", "pallas"], ())
