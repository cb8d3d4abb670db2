"""Tests on `npu:0` of the real torch_npu over the null runtime. `test_wheel.py` starts them."""

import json
from collections import Counter

import numpy as np
import pytest
import torch

import torch_bridge
from jaxmodel import formats
from jaxmodel.config.weights import weight_specs
from jaxmodel.formats.tokenizer import Tokenizer, byte_assets
from parity.cli import main as parity_main
from tests.helpers import UPSTREAM, assert_close, random_stored
from tests.torch_bridge.npu.device import emulated, twins, waits  # noqa: F401
from tests.torch_bridge.npu.emulation import drain
from tests.torch_bridge.npu.models import (
    CONFIGS,
    HYBRID_FUSED,
    LAYOUTS,
    TOKENS,
    fused_operators,
    logits,
)
from tests.torch_bridge.ops.test_fused import plant, without
from torch_bridge.cli.main import main
from torch_bridge.ops import Operators

LAUNCHES = {
    "rms_norm": "aclnnRmsNorm",
    "add_rms_norm": "aclnnAddRmsNorm",
    "rotary": "aclnnRotaryPositionEmbeddingV2",
    "swiglu": "aclnnSwiGlu",
    "gelu": "aclnnGeluV2",
    "prefill_attention": "aclnnFlashAttentionScore",
    "decode_attention": "aclnnFusedInferAttentionScoreV2",
    "write_cache": "aclnnScatterNdUpdate",
    "gating": "aclnnMoeGatingTopKSoftmax",
    "sigmoid_top_k": "aclnnMoeGatingTopK",
    "permute": "aclnnMoeTokenPermute",
    "unpermute": "aclnnMoeTokenUnpermute",
    "grouped_matmul": "aclnnGroupedMatmulV5",
}


def launched(events):
    return {operator for operator, kernel in LAUNCHES.items() if kernel in events}


def assert_generates_the_cpus_tokens(npu, cpu, prompts, **options):
    """Also checks the runtime's own log against the operator report. Returns the tokens."""
    drain()
    got = npu.generate(prompts, max_new_tokens=6, **options)
    assert launched(drain()) == fused_operators(npu)
    assert got.tolist() == cpu.generate(prompts, max_new_tokens=6, **options).tolist()
    return got


def assert_steps_never_wait(model, prompts, **layout):
    with torch.inference_mode():
        cache = model.init_cache(len(prompts), prompts.shape[1] + 2)
        out = model(prompts, cache=cache, logits="last", **layout)
        drain()
        for _ in range(2):
            out = model(out.logits.argmax(-1), cache=cache)
    events = drain()
    assert events
    assert not waits(events)


@pytest.mark.parametrize(
    "offence",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: torch.ones(3).to(x.device),
        lambda x: x[torch.tensor([0])],
    ],
)
def test_the_log_shows_a_planted_wait(offence):
    x = torch.ones(3, device="npu")
    assert not waits(drain())
    offence(x)
    assert waits(drain())


def test_the_adapter_refuses_a_tensor_left_on_the_cpu():
    with pytest.raises(RuntimeError, match="device"):
        Operators().rms_norm(torch.ones(2, 4, device="npu"), torch.ones(4), 1e-5)


@pytest.mark.parametrize("plain", ["", "all"])
@pytest.mark.parametrize("name", CONFIGS)
def test_every_kind_of_layer_gives_the_cpus_logits_and_never_waits(name, plain):
    npu, cpu = twins(random_stored(CONFIGS[name]), plain=plain)
    for layout in LAYOUTS.values():
        assert_close(logits(npu, layout), logits(cpu, layout))
        assert launched(drain()) <= fused_operators(npu)
        assert_steps_never_wait(npu, TOKENS, **layout)
        on_device = {key: torch.tensor(value).to("npu") for key, value in layout.items()}
        tokens = torch.tensor(TOKENS).to("npu")
        drain()
        npu(tokens, **on_device)
        assert not waits(drain())


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_hybrid_moe_generates(dtype):
    npu, cpu = twins(random_stored(CONFIGS["hybrid"]), dtype)
    assert_generates_the_cpus_tokens(npu, cpu, TOKENS, prefill_chunk=8, **LAYOUTS["padded"])
    missing = {"decode_attention"} if dtype == "float32" else set()
    assert fused_operators(npu) == HYBRID_FUSED - missing
    assert_steps_never_wait(npu, TOKENS, **LAYOUTS["padded"])


def test_a_seed_samples_the_cpus_tokens():
    npu, cpu = twins(random_stored(CONFIGS["hybrid"]))
    assert_generates_the_cpus_tokens(npu, cpu, TOKENS, temperature=0.8, top_k=20, top_p=0.9)


def test_each_further_token_waits_only_for_its_own_copy():
    npu, _ = twins(random_stored(CONFIGS["hybrid"]), "bfloat16")
    counts = []
    for steps in (3, 3, 9):
        drain()
        npu.generate(TOKENS, max_new_tokens=steps, temperature=1.0, top_p=0.9, **LAYOUTS["padded"])
        counts.append(Counter(waits(drain())))
    # The first also had the graph's trial.
    assert counts[2] == counts[1] + Counter({"sync": 6, "copy to host": 6})


def test_blackmamba_generates():
    npu, cpu = twins(formats.open_model(UPSTREAM / "blackmamba_tiny"))
    assert_generates_the_cpus_tokens(npu, cpu, TOKENS % 32, **LAYOUTS["padded"])
    assert fused_operators(npu) >= {"add_rms_norm", "permute", "grouped_matmul", "unpermute"}
    assert_steps_never_wait(npu, TOKENS % 32)


def test_smollm2_generates():
    stored = formats.open_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = Tokenizer(stored.assets)
    prompts = np.array([tokenizer.encode("The capital of France is")])
    npu, cpu = twins(stored, "float16")
    tokens = assert_generates_the_cpus_tokens(npu, cpu, prompts)
    assert "Paris" in tokenizer.decode(tokens[0].tolist())
    assert fused_operators(npu) == {
        *("rms_norm", "add_rms_norm", "rotary", "swiglu", "prefill_attention", "decode_attention"),
        "write_cache",
    }
    assert_steps_never_wait(npu, prompts)


@pytest.fixture
def folder(tmp_path):
    """The hybrid as a model folder, with byte tokens."""
    config = CONFIGS["hybrid"].replace(vocab_size=260)
    stored = formats.StoredModel(config, random_stored(config).read, byte_assets())
    formats.write_model(stored, tmp_path / "model")
    return str(tmp_path / "model")


def test_generate_prints_what_it_prints_on_the_cpu(folder, capsys):
    switches = ["--report-ops", "--plain-ops", "rotary"]
    printed = []
    for device in ("auto", "cpu"):
        options = ["--prompt", "One", "--max-new-tokens", "4", "--device", device]
        assert main(["generate", folder, *options, *switches]) == 0
        printed.append(capsys.readouterr())
    assert printed[0].out == printed[1].out
    for line in ("npu:0", "fused: npu_grouped_matmul", "plain: switched off"):
        assert line in printed[0].err


def test_weights_come_back_from_the_device(folder, tmp_path):
    torch_bridge.save(torch_bridge.load(folder, device="npu"), tmp_path / "back")
    before, after = formats.open_model(folder), formats.open_model(tmp_path / "back")
    for name in weight_specs(before.config):
        np.testing.assert_array_equal(after.read(name), before.read(name))


@pytest.mark.parametrize("words", [["--grads"], ["--dtype", "bfloat16"]], ids=" ".join)
def test_parity_with_jax(words, folder, capsys):
    assert parity_main([folder, "--seq-len", "21", *words]) == 0
    assert "npu:0" in capsys.readouterr().out
    assert launched(drain()) >= HYBRID_FUSED - {"decode_attention"}


def test_parity_notices_a_faulty_kernel(folder, monkeypatch, capsys):
    plant(monkeypatch, "prefill_attention", without("scale"))
    assert parity_main([folder, "--seq-len", "21", "--json"]) == 1
    assert "layers.2" in str(json.loads(capsys.readouterr().out)["first_fault"])


def test_selfcheck(capsys):
    assert main(["selfcheck", "--repeats", "1", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["versions"].items() >= {"chip": "Ascend910B3", "torch_npu": "2.13.0"}.items()
    assert launched(drain()) == set(LAUNCHES)


def test_a_device_past_the_last_is_refused(capsys):
    assert main(["selfcheck", "--device", "npu:1"]) == 2
    assert "the last one is npu:0" in capsys.readouterr().err
