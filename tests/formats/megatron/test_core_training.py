"""Runs that megatron-core saved on CPU processes, going on here with their optimiser."""

import importlib.util
import json
import sys
from unittest import mock

import jax
import numpy as np
import pytest

from jaxmodel.checkpoint.record import Order
from jaxmodel.cli import runtime
from jaxmodel.cli.main import main
from jaxmodel.config.weights import weight_specs
from jaxmodel.formats.megatron import run_config
from jaxmodel.formats.megatron.checkpoint import open_checkpoint
from jaxmodel.formats.megatron.moments import read_optimizer
from jaxmodel.train.schedule import learning_rate
from tests.data.helpers import load, rows, write_pair
from tests.formats.megatron.core import installed, job, prepare, run
from tests.formats.megatron.models import FLAGS

pytestmark = pytest.mark.slow

STEPS, BATCH, LENGTH = 8, 12, 10
TRAINING = f"""--seq-length {LENGTH} --micro-batch-size 1 --global-batch-size {BATCH}
    --train-iters {STEPS} --lr 0.003 --min-lr 0.0003 --lr-warmup-iters 2 --lr-decay-style WSD
    --lr-wsd-decay-iters 3 --adam-beta2 0.95 --weight-decay 0.1 --split 1 --eval-iters 0"""
OPTIMIZER = {"lr": 0.003, "min_lr": 0.0003, "adam_beta2": 0.95, "weight_decay": 0.1}
SCHEDULE = {
    "init_lr": 0,
    "max_lr": 0.003,
    "min_lr": 0.0003,
    "lr_warmup_steps": 2 * BATCH,
    "lr_decay_steps": STEPS * BATCH,
    "lr_decay_style": "WSD",
    "wsd_decay_steps": 3 * BATCH,
    "lr_wsd_decay_style": "exponential",
    "start_wd": 0.1,
    "end_wd": 0.1,
    "wd_incr_steps": 1,
    "wd_incr_style": "constant",
}
# In one batch, the messages that two interleaved stages exchange would be mixed up.
_CONFIG = {"hidden_dropout": 0, "attention_dropout": 0, "batch_p2p_comm": False}
_GROUPED = {"expert_form": "grouped"}
# The model, its layout, the replicas of that layout, and the optimiser.
FLOAT32 = {
    "plain": ("gpt2", {"tp": 2, "pp": 2}, 1, ""),
    "plain-experts": ("moe", {"ep": 2}, 1, ""),
    "distributed-tied": ("gpt2", {"pp": 2, "virtual_stages": 2}, 3, "distributed"),
    "distributed-buckets": ("hybrid", {"tp": 2}, 2, "distributed buckets"),
    "distributed-experts": ("moe", {"ep": 2}, 2, "distributed"),
    "distributed-grouped": ("moe", {"ep": 2} | _GROUPED, 1, "distributed"),
}
BFLOAT16 = {
    "bf16-plain": ("latent", {"tp": 2, "pp": 2}, 1, "bf16"),
    "bf16-distributed": ("moe", {"tp": 2, "ep": 2} | _GROUPED, 1, "bf16 distributed"),
}
CASES = FLOAT32 | BFLOAT16


def _training_job(name, layout, replicas, kind):
    base = job(name, layout)
    distributed = {"use_distributed_optimizer": "distributed" in kind}
    buckets = {"overlap_grad_reduce": True, "bucket_size": 300} if "buckets" in kind else {}
    return base | {
        "config": base["config"] | _CONFIG,
        "ranks": base["ranks"] * replicas,
        "buffers": distributed | buckets,
        "optimizer": OPTIMIZER | distributed | {"bf16": "bf16" in kind},
        "schedule": SCHEDULE,
    }


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    root = tmp_path_factory.mktemp("core")
    corpus = write_pair(root / "corpus", np.random.default_rng(0).integers(28, size=(20, 23)))
    data = load(corpus, seq_len=LENGTH, vocab_size=28, train=STEPS * BATCH, split=(1, 0, 0))
    for case, (name, layout, *more) in CASES.items():
        prepare(root / case, name, layout, _training_job(name, layout, *more))
        np.save(root / case / "rows.npy", np.reshape(rows(data.train), (STEPS, BATCH, -1)))
    run("core_training.py", [root / case for case in CASES])
    return root


@pytest.mark.parametrize("format", ["torch", "torch_dist"])
@pytest.mark.parametrize("case", FLOAT32)
def test_a_run_goes_on_with_upstreams_next_losses(ran, tmp_path, monkeypatch, case, format):
    jax.devices()
    monkeypatch.setattr(runtime, "_enable_compilation_cache", lambda: None)

    def losses(more=""):
        folder = tmp_path / f"run{len(more)}"
        flags = f"{FLAGS[CASES[case][0]]} {TRAINING} --data-path {ran}/corpus {more}"
        places = f"--load {ran / case / format} --save {folder} --save-interval {STEPS}"
        assert main(["pretrain", *flags.split(), *places.split()]) == 0
        lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        return np.array([line["loss"] for line in lines])

    theirs = np.load(ran / case / "losses.npy")[STEPS // 2 :]
    np.testing.assert_allclose(losses(), theirs, rtol=0, atol=1e-4)
    if case == "plain":
        on_a_mesh = losses("--tensor-model-parallel-size 2 --devices 4")
        np.testing.assert_allclose(on_a_mesh, theirs, rtol=0, atol=1e-4)
        assert abs(losses("--no-load-optim") - theirs).max() > 1e-3


@pytest.mark.parametrize("case", CASES)
def test_both_formats_give_one_optimiser(ran, case):
    checkpoints = [open_checkpoint(ran / case / format) for format in ("torch", "torch_dist")]
    one, other = (read_optimizer(checkpoint, steps=0) for checkpoint in checkpoints)
    assert one.moments.count == other.moments.count == STEPS // 2
    for name, spec in weight_specs(one.model.config).items():
        if spec.trainable:
            for reads in zip(
                *((x.model.read, x.moments.first, x.moments.second) for x in (one, other)),
                strict=True,
            ):
                np.testing.assert_array_equal(reads[0](name), reads[1](name), name, strict=True)
    master, weight = one.model.read("embedding"), checkpoints[0].model().read("embedding")
    assert master.dtype == np.float32
    assert np.array_equal(master.astype(weight.dtype), weight)
    assert np.array_equal(master, weight) == (case in FLOAT32)


@pytest.fixture
def upstream(monkeypatch):
    """Loads one module of megatron-core, without the rest of the package."""
    for name in ("utils", "optimizer"):
        monkeypatch.setitem(sys.modules, f"megatron.core.{name}", mock.Mock())

    def module(name):
        path = installed() / f"megatron/core/{name}.py"
        spec = importlib.util.spec_from_file_location(name, path)
        spec.loader.exec_module(loaded := importlib.util.module_from_spec(spec))
        return loaded

    return module


@pytest.mark.parametrize("shape", ["linear", "cosine", "exponential"])
@pytest.mark.parametrize("ramp", [(2, 2, 100), (4, 1, 3), (1, 11, 50), (3, 3, 299)])
def test_the_ramp_and_the_schedule_are_upstreams(upstream, ramp, shape):
    flags = f"""{FLAGS["gpt2"]} --global-batch-size {BATCH} --train-samples 600 --lr 0.003
        --min-lr 0.0003 --lr-warmup-samples 70 --lr-decay-samples 500 --lr-decay-style WSD
        --lr-wsd-decay-samples 170 --lr-wsd-decay-style {shape} --rampup-batch-size"""
    config = run_config([*flags.split(), *map(str, ramp)])
    calculators = upstream("num_microbatches_calculator")
    sizes = calculators.RampupBatchsizeNumMicroBatchesCalculator(BATCH, 1, 1, False, 1, *ramp)
    lengths = {"lr_warmup_steps": 70, "lr_decay_steps": 500, "wsd_decay_steps": 170}
    schedule = upstream("optimizer_param_scheduler").OptimizerParamScheduler(
        mock.Mock(param_groups=[]), **SCHEDULE | lengths | {"lr_wsd_decay_style": shape}
    )
    order = Order.fresh(config)
    for step in range(order.steps_within(600)):
        assert order.consumed(step) == schedule.num_steps
        rate = learning_rate(config, order.consumed(step) / BATCH)
        assert float(rate) == pytest.approx(schedule.get_lr({}), rel=1e-5)
        sizes.update(schedule.num_steps, consistency_check=True)
        schedule.step(sizes.get_current_global_batch_size())
