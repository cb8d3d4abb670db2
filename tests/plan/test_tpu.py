"""The real TPU compiler, with no TPU."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.tpu_compiler


def python(*words, status=0):
    environment = os.environ | {"XLA_FLAGS": ""}
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True, env=environment)
    assert done.returncode == status, done.stderr[-3000:]
    assert "Involuntary full rematerialization" not in done.stderr
    return done.stdout


@pytest.mark.parametrize("topology", ["v5e-4", "v5p-8", "v6e-4"])
def test_every_layer_kind_compiles_with_its_kernels(topology):
    found = json.loads(python("-m", "tests.plan.compile_for_tpu", topology))
    for kernel in ("splash_mha_fwd", "splash_mha_dkv", "splash_mha_dq", "gmm", "tgmm"):
        assert any(name.startswith(kernel) for name in found["training"]["kernels"]), kernel
    # tp cannot cut one token, so in decoding both its devices hold it, and it travels over ep.
    for step, axes in (("training", ["ep", "tp"]), ("decoding", ["ep"])):
        assert ["ragged-all-to-all", *axes] in found[step]["collectives"]
        assert found[step]["moving_experts"] == []
    assert found["loop_flops"] == 7 * 2 * 3 * 256 * 128 * 128


def plan(tmp_path, *words, status=0):
    path = tmp_path / "mlp.toml"
    path.write_text('[model]\npattern = "----"\nhidden_size = 1024\nmlp = { width = 2048 }\n')
    source = ["--config", str(path), "--topology", "v5e-4", "--dtype", "bfloat16"]
    return python("-m", "jaxmodel", "plan", *source, *words, status=status)


def test_a_plan_agrees_with_arithmetic(tmp_path):
    found = json.loads(plan(tmp_path, "--mesh", "fsdp=4", "--json"))
    assert found["fits"]
    assert found["memory"]["weights"] == found["parameters"] * 4 // 4
    assert found["flops_per_device"]["executed"] == pytest.approx(
        found["flops_per_device"]["model"], rel=0.05
    )
    # Three quarters of each bfloat16 weight arrive twice, and of its gradient leave once.
    sent = sum(one["bytes"] for one in found["collectives"] if one["axes"] == ["fsdp"])
    assert 2 * 0.75 * 2 < sent / found["parameters"] < 4.2 * 0.75 * 2


def test_a_search_recommends_a_layout(tmp_path):
    text = plan(tmp_path)
    assert "Fits: --mesh " in text
    assert "Also compiled" in text


def test_what_is_too_large_is_named(tmp_path):
    words = ["--mesh", "dp=4", "--batch-size", "4096", "--seq-len", "1024"]
    assert "temporaries (activations" in plan(tmp_path, *words, status=1)
    words = ["--preset", "hybrid-8b", "--topology", "v5e-4"]
    assert "weights and the optimiser" in python("-m", "jaxmodel", "plan", *words, status=1)
