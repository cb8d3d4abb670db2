"""int8 weights, and a rank's part of a model, through the real torch_npu."""

import types

import pytest
import torch
import torch.distributed as dist

from jaxmodel.config import ModelConfig
from tests.helpers import assert_close, random_stored
from tests.torch_bridge.gloo import model_of_kind
from tests.torch_bridge.models import CONFIGS, random_tokens
from tests.torch_bridge.npu.device import emulated, twins, waits  # noqa: F401
from tests.torch_bridge.npu.emulation import drain

pytestmark = [
    pytest.mark.usefixtures("proven"),
    pytest.mark.filterwarnings("ignore:.*ranks do not divide"),
]

INT8_MATMUL, GROUPED_MATMUL = "aclnnWeightQuantBatchMatmulV2", "aclnnGroupedMatmulV5"
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 8e-2}


def check_a_prompt_and_a_step(npu, cpu, dtype):
    """Returns what the step launched."""
    tokens, logits = torch.from_numpy(random_tokens(2, 4)), []
    for model in (cpu, npu):
        cache, on_device = model.init_cache(2, 4), tokens.to(model.device)
        model(on_device[:, :2], cache=cache)
        model(on_device[:, 2:3], cache=cache)
        drain()
        logits.append(model(on_device[:, 3:], cache=cache).logits)
    events = drain()
    assert not waits(events)
    assert_close(logits[1].cpu(), logits[0], TOLERANCES[dtype])
    return events


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_int8_weights(dtype):
    npu, cpu = twins(random_stored(CONFIGS["hybrid"]), dtype, quantize="int8")
    assert npu.layers[1].moe.experts_down.dtype == torch.int8
    events = check_a_prompt_and_a_step(npu, cpu, dtype)
    fused = dtype != "float32"
    assert (events.count(INT8_MATMUL), events.count(GROUPED_MATMUL)) == (9 * fused, 2 * fused)


def test_an_int8_model_replays_its_step_and_moves_between_devices():
    npu, cpu = twins(random_stored(CONFIGS["hybrid"]), "float16", quantize="int8")
    prompts = random_tokens(2, 3)
    want = cpu.generate(prompts, max_new_tokens=8)
    for model in (npu, cpu.to("npu")):
        assert model.generate(prompts, max_new_tokens=8).equal(want)
    assert npu.to("cpu").generate(prompts, max_new_tokens=8).equal(want)


def test_a_vocabulary_of_66000_in_int8():
    config = ModelConfig(pattern="-", hidden_size=8, vocab_size=66_000, tied_head=True)
    models = twins(random_stored(config), "float16", quantize="int8")
    assert check_a_prompt_and_a_step(*models, "float16").count(INT8_MATMUL) == 2 + 2


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("kind", ["mamba2", "moe"])
def test_a_ranks_part(kind, quantize, monkeypatch):
    """There is no HCCL, so the second of two ranks runs as if the first held the same."""
    monkeypatch.setattr(dist, "get_rank", lambda group: 1)
    monkeypatch.setattr(dist, "get_world_size", lambda group: 2)
    monkeypatch.setattr(
        dist, "all_reduce", lambda x, op=None, group=None: x.mul_(2 if op is None else 1)
    )
    monkeypatch.setattr(dist, "all_gather", lambda parts, x, group: [y.copy_(x) for y in parts])
    stored, group = random_stored(model_of_kind(kind)), types.SimpleNamespace()
    models = twins(stored, "float16", quantize=quantize, group=group)
    events = check_a_prompt_and_a_step(*models, "float16")
    assert (GROUPED_MATMUL in events) == (kind == "moe")
