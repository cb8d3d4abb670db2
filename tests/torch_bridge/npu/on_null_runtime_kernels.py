"""The mixers and the kernels that prove themselves, on `npu:0`. `test_wheel.py` starts these."""

import json

import numpy as np
import pytest
import torch

from jaxmodel.config import Mamba2Config
from tests.helpers import assert_close, random_stored
from tests.torch_bridge.kernels.counting import layer_call
from tests.torch_bridge.npu.device import emulated, twins, waits  # noqa: F401
from tests.torch_bridge.npu.emulation import drain
from tests.torch_bridge.npu.models import LAYOUTS, MIXERS, SPECIAL, TOKENS, logits
from torch_bridge.ops import Operators, proofs

LAUNCHES = {
    "delta_scan": "aclnnChunkGatedDeltaRule",
    "latent_attention": "aclnnFusedInferAttentionScore",
    "sigmoid_top_k": "aclnnMoeGatingTopK",
}


@pytest.mark.parametrize("plain", ["", "all"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 16 * 2**-10)])
def test_the_plain_mixers_give_the_cpus_logits(dtype, tolerance, plain):
    npu, cpu = twins(random_stored(MIXERS), dtype, plain)
    for layout in LAYOUTS.values():
        assert_close(logits(npu, layout), logits(cpu, layout), tolerance)
    assert "triton-ascend is not installed" in npu.ops.report() or plain


@pytest.mark.parametrize(("plain", "most"), [("all", 32), ("", 25)])
def test_the_launches_of_a_mamba2_layer(plain, most):
    run = layer_call(Mamba2Config(head_dim=8, groups=2), "bfloat16", 1, "npu", plain)
    with torch.no_grad():
        run()
        drain()
        run()
    events = drain()
    assert not waits(events)
    assert len(events) <= most, events


@pytest.mark.parametrize("operator", SPECIAL)
def test_a_kernel_agrees_in_its_trial_and_then_never_waits(operator, monkeypatch):
    config, dtype = SPECIAL[operator]
    npu, _ = twins(random_stored(config), dtype)
    tokens = torch.tensor(np.tile(TOKENS, 2)).to("npu")

    def run():
        cache = npu.init_cache(len(tokens), 40)
        drain()
        for part in (tokens, tokens[:, :1]):
            npu(part, cache=cache)
        return drain()

    assert any(event.startswith(LAUNCHES[operator]) for event in run())
    record = json.loads(proofs.proofs_on(tokens.device).path.read_text())
    assert record["device"].items() >= {"chip": "Ascend910B3", "torch_npu": "2.13.0"}.items()
    assert {key.partition("(")[0] for key in record["trials"]} == {operator}
    assert not any(trial["problem"] for trial in record["trials"].values())
    monkeypatch.setattr(proofs.Trial, "objection", None)  # The reference is the slower one.
    events = run()
    assert any(event.startswith(LAUNCHES[operator]) for event in events)
    assert not waits(events)


def test_no_trial_runs_in_a_capture():
    ops, scores = Operators(), torch.ones(2, 8, device="npu")
    with torch.npu.graph(torch.npu.NPUGraph()):
        drain()
        ops.sigmoid_top_k(scores, scores[0], 2, None)
        assert not waits(drain())
    assert "graph capture" in ops.report()
