import json
import math
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
import torch

import torch_bridge
from jaxmodel.checkpoint.runs import RunFolder
from jaxmodel.checkpoint.sources import open_run
from jaxmodel.cli import runtime
from jaxmodel.cli.main import main
from jaxmodel.config import MeshConfig, RunConfig
from jaxmodel.config.weights import weight_specs
from jaxmodel.data.indexed import write_indexed
from jaxmodel.formats import open_model, write_model
from jaxmodel.formats.megatron import model_config
from tests.data.instruction_files import packed, sample, write_instructions
from tests.formats.megatron.models import drop_arguments
from tests.formats.megatron.trainers import trainers_save
from tests.helpers import random_stored

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = """--hidden-size 32 --ffn-hidden-size 48 --num-attention-heads 4 --num-query-groups 2
    --kv-channels 8 --padded-vocab-size 32 --seq-length 16 --global-batch-size 4 --train-iters 20
    --lr 0.02 --eval-iters 1 --split 8,2 """
SCALED_DOWN = {
    "mamba2_hybrid": (
        """--num-layers 3 --hybrid-attention-ratio 0.3 --hybrid-mlp-ratio 0.3 --mamba-head-dim 8
        --mamba-state-dim 4 --mamba-num-groups 2 --mamba-chunk-size 8
        --tensor-model-parallel-size 2""",
        "tp=2",
    ),
    "longrope": (
        """--num-layers 1 --long-factor 1,2,3,4 --short-factor 1,1,1,2 --eod-id 31
        --rope-scaling-original-max-position-embeddings 8 --context-parallel-size 2""",
        "cp=2",
    ),
    "moe_tp_extend_ep": (
        """--num-layers 1 --num-experts 8 --moe-router-topk 2 --moe-ffn-hidden-size 8
        --expert-model-parallel-size 2""",
        "tp=2,ep=2",
    ),
}
LATENT = """--num-layers 2 --first-k-dense-replace 1 --q-lora-rank 10 --kv-lora-rank 12
    --qk-head-dim 6 --qk-pos-emb-head-dim 4 --v-head-dim 8
    --rope-scaling-original-max-position-embeddings 8 --num-experts 8 --moe-router-topk 2
    --moe-ffn-hidden-size 8 --moe-router-num-groups 2 --moe-router-group-topk 1 --lr-warmup-iters 0
    --eval-iters 0"""
TINY = """--num-layers 1 --hidden-size 8 --ffn-hidden-size 8 --num-attention-heads 2 --swiglu
    --normalization RMSNorm --disable-bias-linear --position-embedding-type rope --hidden-dropout 0
    --attention-dropout 0 --padded-vocab-size 32 --max-position-embeddings 8 --seq-length 8
    --micro-batch-size 2 --lr 0.01 --lr-decay-style constant --eval-iters 0 --train-iters 2 """


@pytest.fixture(autouse=True)
def _shared_backend(monkeypatch):
    """A command must not choose the device count or a compilation cache for all later tests."""
    jax.devices()
    monkeypatch.setattr(runtime, "_enable_compilation_cache", lambda: None)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Documents that count upwards and end with the token 31."""
    prefix = tmp_path_factory.mktemp("data") / "count_text_document"
    with write_indexed(prefix, np.uint16) as add:
        for start in np.random.default_rng(0).integers(24, size=100):
            add(np.arange(start, 32))
    return prefix


def script_words(name, tmp_path, **variables):
    """The words that a script passes to `jaxmodel`, caught by a command of that name."""
    (tmp_path / "jaxmodel").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "jaxmodel").chmod(0o755)
    environment = os.environ | variables | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    command = ["bash", EXAMPLES / f"pretrain_{name}.sh"]
    return subprocess.check_output(command, env=environment, text=True).splitlines()


def metrics(folder):
    """The lines of the steps that were trained."""
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if "loss" in line]


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("longrope", 3_821_079_552),
        ("moe_tp_extend_ep", 30_532_122_624),
        ("mla_mtp", 671_026_404_352),
        ("sft_lora", 8_190_735_360),
    ],
)
def test_a_dry_run_counts_the_published_models_parameters(tmp_path, name, parameters):
    check = "import sys; assert not {'jax', 'torch', 'tokenizers'} & set(sys.modules)"
    code = f"from jaxmodel.cli.main import main; assert main() == 0; {check}"
    words = [*script_words(name, tmp_path), "--tokenizer-name-or-path", "/no/such", "--dry-run"]
    done = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, check=True)
    described = json.loads(done.stdout)
    assert described["parameters"] == parameters
    assert RunConfig.from_dict(described["config"]).mesh.devices == described["devices"]
    assert done.stderr.count(b"--use-flash-attn") == 1
    assert b"--save" not in done.stderr


@pytest.mark.parametrize("name", SCALED_DOWN)
@pytest.mark.slow
def test_the_example_scripts_train(tmp_path, corpus, name):
    flags, mesh = SCALED_DOWN[name]
    words = script_words(name, tmp_path, DATA_PATH=str(corpus), SAVE_DIR=str(tmp_path / "run"))
    assert main(words + (SMALL + flags).split()) == 0
    lines = metrics(tmp_path / "run")
    assert len(lines) == 20
    assert lines[0]["loss"] == pytest.approx(math.log(32), abs=0.1)
    assert lines[-1]["loss"] < 1.5
    assert RunFolder(tmp_path / "run").read_record().config.mesh == MeshConfig.parse(mesh)


@pytest.mark.slow
def test_latent_attention_with_mtp_has_one_devices_losses_on_a_mesh(tmp_path, corpus):
    losses = {}
    for size in (1, 2):
        run = tmp_path / f"run{size}"
        words = script_words("mla_mtp", tmp_path, DATA_PATH=str(corpus), SAVE_DIR=str(run))
        words.remove("--bf16")
        layout = f"--tensor-model-parallel-size {size} --expert-model-parallel-size {size}"
        assert main([*words, *f"{SMALL} {LATENT} {layout}".split()]) == 0
        losses[size] = [line["loss"] for line in metrics(run)]
    config = RunFolder(run).read_record().config
    assert (config.mesh, config.model.mtp.depth) == (MeshConfig.parse("tp=2,ep=2"), 1)
    assert losses[1][-1] < losses[1][0] / 2
    np.testing.assert_allclose(losses[2], losses[1], rtol=1e-4)


def pretrain(corpus, flags):
    return main(["pretrain", *f"{TINY} --data-path {corpus} --save-interval 2 {flags}".split()])


def test_load_continues_or_fine_tunes(tmp_path, corpus):
    a, b, c, d = (tmp_path / name for name in "abcd")
    assert pretrain(corpus, f"--save {a} --load {a} --train-iters 4") == 0
    whole = [line["loss"] for line in metrics(a)]
    assert pretrain(corpus, f"--save {a} --load {a} --train-iters 4 --ckpt-step 2") == 2
    assert pretrain(corpus, f"--save {b} --load {a} --train-iters 4 --ckpt-step 2") == 0
    RunFolder(a).delete(4)
    assert [line["loss"] for line in metrics(b)] == whole[2:]
    assert pretrain(corpus, f"--save {c} --load {a} --train-iters 4 --no-load-optim") == 0
    assert metrics(c)[0]["loss"] == whole[2]
    assert metrics(c)[1]["loss"] != whole[3]
    assert pretrain(corpus, f"--save {d} --load {a} --finetune") == 0
    assert metrics(d)[0]["step"] == 1
    assert metrics(d)[0]["loss"] < whole[0]


def joined(rows, steps):
    return [row for step in steps for row in rows[step]]


def test_a_new_batch_size_goes_on_at_the_next_sample(tmp_path, corpus, trained_on):
    assert pretrain(corpus, f"--save {tmp_path}/whole --train-iters 6") == 0
    order = joined(trained_on, range(1, 7))
    assert pretrain(corpus, f"--save {tmp_path}/p --train-iters 4") == 0
    flags = f"--load {tmp_path}/p --save {tmp_path}/q --global-batch-size 4 --train-iters 5"
    assert pretrain(corpus, flags) == 0
    assert trained_on[5] == order[8:12]


def test_a_schedule_in_samples_goes_on_by_samples(tmp_path, corpus):
    words = f"{TINY} --data-path {corpus} --save-interval 2 --save {tmp_path} --load {tmp_path}"
    words = words.replace("--train-iters 2", "--lr-decay-style linear --lr-decay-samples 16")
    assert main(["pretrain", *words.split(), "--train-samples", "8"]) == 0
    assert (
        main(["pretrain", *words.split(), "--train-samples", "16", "--global-batch-size", "4"]) == 0
    )
    rates = [0.01 * (1 - samples / 16) for samples in (0, 2, 4, 6, 8, 12)]
    assert [line["learning_rate"] for line in metrics(tmp_path)] == pytest.approx(rates)


def test_a_run_in_samples_takes_every_whole_batch_and_train_keeps_its_schedule(tmp_path, corpus):
    words = f"pretrain {TINY} --data-path {corpus} --save-interval 1 --save {tmp_path}"
    words = words.replace("--train-iters 2", "--lr-decay-style linear --lr-decay-samples 16")
    assert main(f"{words} --train-samples 6".split()) == 0
    assert main(f"{words} --train-samples 14 --global-batch-size 4".split()) == 0
    rates = [0.01 * (1 - samples / 16) for samples in (0, 2, 4, 6, 10)]
    assert [line["learning_rate"] for line in metrics(tmp_path)] == pytest.approx(rates)
    RunFolder(tmp_path).delete(5)
    assert main(["train", "--out", str(tmp_path)]) == 0
    assert [line["learning_rate"] for line in metrics(tmp_path)] == pytest.approx(rates)


def test_a_megatron_checkpoint_goes_on_at_its_step_and_sample(tmp_path, corpus, trained_on):
    schedule = "--train-iters 6 --lr-warmup-iters 5"
    assert pretrain(corpus, f"--save {tmp_path}/whole {schedule}") == 0
    order = joined(trained_on, range(1, 7))
    saved = {"consumed_train_samples": 7, "global_batch_size": 2, "train_iters": 6}
    trainers_save(tmp_path / "in", random_stored(model_config(TINY.split())), step=4, **saved)
    for _ in range(2):  # The same command again finds the run finished.
        assert pretrain(corpus, f"--load {tmp_path}/in --save {tmp_path}/run {schedule}") == 0
    assert joined(trained_on, (5, 6)) == order[7:11]
    steps = [(line["step"], line["learning_rate"]) for line in metrics(tmp_path / "run")]
    assert steps == [(5, pytest.approx(0.008)), (6, pytest.approx(0.01))]
    assert pretrain(corpus, f"--load {tmp_path}/in --save {tmp_path}/tuned --finetune") == 0
    assert metrics(tmp_path / "tuned")[0]["step"] == 1


@pytest.mark.parametrize("change", ["--norm-epsilon 1e-3", "--seed 7"])
def test_the_advice_for_a_changed_run_works(tmp_path, corpus, capsys, change):
    assert pretrain(corpus, f"--save {tmp_path}/p") == 0
    assert pretrain(corpus, f"--save {tmp_path}/p --load {tmp_path}/p {change}") == 2
    error = capsys.readouterr().err.splitlines()[-1]
    advice = f"--load {tmp_path}/p --finetune"
    assert (advice in error, "--init" in error) == (True, False)
    assert pretrain(corpus, f"{advice} --save {tmp_path}/q {change}") == 0


def test_a_flag_that_is_left_out_does_not_change_the_loaded_function(tmp_path, corpus, capsys):
    model = model_config(f"{TINY} --rotary-base 500 --rotary-percent 0.5".split())
    write_model(random_stored(model), tmp_path / "in")
    assert pretrain(corpus, f"--load {tmp_path}/in") == 2
    assert "attention.rope.base = 500.0, which these settings leave at" in capsys.readouterr().err
    assert pretrain(corpus, f"--load {tmp_path}/in --rotary-base 10000") == 2
    assert "attention.rope.width = 2, which these settings leave at" in capsys.readouterr().err
    assert pretrain(corpus, f"--load {tmp_path}/in --rotary-base 10000 --rotary-percent 1") == 0
    assert "rope.base was 500.0 and is now 10000.0" in capsys.readouterr().err


def test_a_megatron_checkpoint_goes_in_and_hugging_face_comes_out(tmp_path, corpus, capsys):
    stored = random_stored(model_config(f"{TINY} --padded-vocab-size 30".split()))
    write_model(stored, tmp_path / "in", format="megatron", tp=2)
    drop_arguments(tmp_path / "in")
    flags = f"--load {tmp_path / 'in'} --save {tmp_path / 'run'} --lr 0 --enable-mg2hf-convert"
    assert pretrain(corpus, flags) == 0
    assert "starts at step 0" in capsys.readouterr().err
    for result in (open_run(tmp_path / "run"), open_model(tmp_path / "run" / "hf_2")):
        assert np.array_equal(result.read("layers.1.mlp.up"), stored.read("layers.1.mlp.up"))
        assert np.array_equal(result.read("embedding")[:30], stored.read("embedding"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--load {tmp}/none --exit-on-missing-checkpoint", "holds no checkpoint"),
        ("--load {tmp}/none --finetune", "holds no checkpoint"),
        ("--eod-mask-loss", "--eod-id"),
        ("--use-wandb", "needs --wandb-project"),
        ("--is-instruction-dataset", "is not instruction data"),
        ("--context-parallel-size 512", "512 devices"),
        ("--data-path {tmp}/none", "none"),
        ("--enable-mg2hf-convert --position-embedding-type learned_absolute", "--enable-mg2hf"),
    ],
)
def test_a_bad_launch_writes_nothing(tmp_path, corpus, capsys, flags, message):
    assert pretrain(corpus, f"--save {tmp_path}/run {flags.format(tmp=tmp_path)}") == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--padded-vocab-size 16", "add --padded-vocab-size 32"),
        ("--ckpt-step 3", "has no iter_0000003"),
        ("--ffn-hidden-size 4", "in does not fit the config"),
        ("--save {tmp}/in", "is not a run folder; name a new folder"),
        ("--save {tmp}/in/release", "holds mp_rank_00 and is not a run folder"),
    ],
)
def test_a_checkpoint_that_cannot_start_the_run_is_named(tmp_path, corpus, capsys, flags, message):
    write_model(random_stored(model_config(TINY.split())), tmp_path / "in", format="megatron")
    assert pretrain(corpus, f"--load {tmp_path}/in {flags.format(tmp=tmp_path)}") == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not list(tmp_path.rglob("run.json"))


def test_the_tuning_example_trains_adapters_on_instruction_files(tmp_path):
    starts = np.random.default_rng(0).integers(1, 26, size=(40, 2))
    rows = [packed([sample([0, n], range(n + 1, n + 5)) for n in row], 16) for row in starts]
    places = {"DATA_PATH": "set", "LOAD_DIR": "base", "SAVE_DIR": "run"}
    words = script_words("sft_lora", tmp_path, **{k: str(tmp_path / v) for k, v in places.items()})
    words += f"{SMALL} --num-layers 1 --lora-r 4 --lr-wsd-decay-iters 4 --lr 0.003".split()
    base = random_stored(model_config(words[1:]))
    write_model(base, tmp_path / "base", format="megatron", tp=2, for_trainer="mindspeed")
    write_instructions(tmp_path / "set", rows)
    assert main(words) == 0
    losses = [line["loss"] for line in metrics(tmp_path / "run")]
    assert np.mean(losses[-4:]) < 0.85 * np.mean(losses[:4])
    tuned = open_run(tmp_path / "run")
    changed = {
        name.rpartition(".")[2]
        for name in weight_specs(base.config)
        if not np.allclose(tuned.read(name), base.read(name), rtol=2**-8, atol=0)
    }
    assert changed == {"q_proj", "k_proj", "v_proj", "out_proj", "gate", "up", "down"}


def test_tuning_takes_the_mean_of_each_micro_batchs_mean(tmp_path):
    samples = [sample([1, 2], range(3, 3 + length)) for length in (1, 6, 2, 3)]
    prefix = write_instructions(tmp_path / "set", samples)
    stored = random_stored(model_config(TINY.split()))
    write_model(stored, tmp_path / "base")
    model, each = torch_bridge.Model.from_stored(stored, device="cpu"), []
    for ids, labels, _ in (map(torch.tensor, one) for one in samples):
        logits = model(ids[None]).logits[0, :-1].detach()
        each.append(torch.nn.functional.cross_entropy(logits, labels[1:], reduction="none")[1:])
    means = torch.cat(each[:2]).mean(), torch.cat(each[2:]).mean()
    expected = {"": sum(means) / 2, "--calculate-per-token-loss": torch.cat(each).mean()}
    for flag, loss in expected.items():
        flags = f"""--is-instruction-dataset --no-shuffle --global-batch-size 4 --split 1 {flag}
            --train-iters 1 --load {tmp_path}/base --save {tmp_path}/run{flag}"""
        assert pretrain(prefix, flags) == 0
        assert metrics(tmp_path / f"run{flag}")[0]["loss"] == pytest.approx(float(loss), rel=1e-5)


@pytest.mark.parametrize("length", ["--train-samples 15", "--train-iters 5"])
def test_with_a_ramp_the_schedule_counts_samples(tmp_path, corpus, trained_on, capsys, length):
    decay = "--lr-decay-samples 20" if "samples" in length else "--lr-decay-iters 5"
    words = f"pretrain {TINY} --data-path {corpus} --save-interval 9 --save {tmp_path}"
    words = words.replace("--train-iters 2", f"{length} {decay} --lr-decay-style linear").split()
    words += ["--global-batch-size", "4", "--rampup-batch-size", "2", "2", "5"]
    assert main([*words, "--dry-run"]) == 0
    assert json.loads(capsys.readouterr().out)["config"]["train"]["steps"] == 5
    assert main(words) == 0
    assert [len(trained_on[step]) for step in sorted(trained_on)] == [2, 2, 2, 4, 4]
    rates = [0.01 * (1 - samples / 20) for samples in (0, 2, 4, 6, 10)]
    assert [line["learning_rate"] for line in metrics(tmp_path)] == pytest.approx(rates)


def test_muon_skipping_and_weights_and_biases_reach_the_run(tmp_path, corpus, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setattr("wandb.init", init := mock.MagicMock())
    flags = f"""--save {tmp_path}/run --train-iters 3 --optimizer muon --iterations-to-skip 2
        --use-wandb --wandb-project p --wandb-exp-name n --wandb-entity e --wandb-save-dir d"""
    assert pretrain(corpus, flags) == 0
    given = {"project": "p", "name": "n", "entity": "e", "dir": "d"}
    assert given.items() <= init.call_args.kwargs.items()
    assert [line["step"] for line in metrics(tmp_path / "run")] == [1, 3]
    assert RunFolder(tmp_path / "run").read_record().config.optimizer.name == "muon"


def test_a_megatron_checkpoint_brings_its_moments_or_asks_to_leave_them(tmp_path, corpus, capsys):
    stored = random_stored(model_config(f"{TINY} --padded-vocab-size 30".split()))
    saved = trainers_save(tmp_path / "in", stored, adam="distributed", consumed_train_samples=8)
    start = f"--load {tmp_path}/in --train-iters 5 --weight-decay 0 --adam-beta1 0.999 --save"
    assert pretrain(corpus, f"{start} {tmp_path}/run --clip-grad 1e-12") == 0
    # With next to no gradient and equal betas, the update is 2 / sqrt(the bias correction).
    name, step = "layers.1.mlp.up", 0.01 * 2 * (0.999 / (1 - 0.999**4)) ** 0.5
    expected = stored.read(name) - step * np.sign(stored.read(name))
    np.testing.assert_allclose(open_run(tmp_path / "run").read(name), expected, atol=1e-4)
    assert pretrain(corpus, f"{start} {tmp_path}/other --optimizer muon") == 2
    assert "cannot go on with Muon or LoRA; add --no-load-optim" in capsys.readouterr().err
    (saved / "mp_rank_00" / "distrib_optim.pt").unlink()
    assert pretrain(corpus, f"{start} {tmp_path}/other") == 2
    assert "distrib_optim.pt is missing; to go on" in capsys.readouterr().err
    assert pretrain(corpus, f"{start} {tmp_path}/other --no-load-optim --ckpt-step 4") == 0
