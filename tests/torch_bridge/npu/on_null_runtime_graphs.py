"""Graph capture through the real torch_npu over the null runtime. `test_wheel.py` starts these."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from jaxmodel.support.errors import Notice
from tests.helpers import random_stored
from tests.torch_bridge.npu.device import EmulatedGraph, emulated, twins, waits  # noqa: F401
from tests.torch_bridge.npu.emulation import drain
from tests.torch_bridge.npu.models import CONFIGS, LAYOUTS, TOKENS
from tests.torch_bridge.test_step import MODELS
from torch_bridge.step import Step

PADDED = LAYOUTS["padded"]
EVERY_MODEL = MODELS | {f"fused {name}": config for name, config in CONFIGS.items()}
STEP = ["replay", "sync", "copy to host"]


def from_last_capture(events):
    """The first is the model's trial."""
    return events[len(events) - events[::-1].index("capture begin") :]


def captured(events):
    events = from_last_capture(events)
    return events[: events.index("capture end")]


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_a_step_is_one_replay_and_its_capture_never_waits(name):
    npu, cpu = twins(random_stored(EVERY_MODEL[name]))
    options = {"max_new_tokens": 5, "temperature": 1.5, "top_p": 0.9, **PADDED}
    drain()
    got = npu.generate(TOKENS % 19, **options)
    events = drain()
    assert torch.equal(got, cpu.generate(TOKENS % 19, **options))
    assert len(captured(events)) > 20
    assert not waits(captured(events))
    events = from_last_capture(events)
    assert events[events.index("replay") :][: 3 * len(STEP)] == STEP * 3


@pytest.mark.parametrize(
    "options", [{}, {"plain": "all"}, {"quantize": "int8"}], ids=["fused", "plain", "int8"]
)
def test_a_16_bit_step_replays_its_eager_logits(options):
    npu, _ = twins(random_stored(CONFIGS["hybrid"]), "bfloat16", **options)
    tokens, logits = torch.tensor(TOKENS[:, :1]).to("npu"), {}
    for graph in (False, True):
        cache = npu.init_cache(len(TOKENS), 300)
        npu(TOKENS, cache=cache, **PADDED, **LAYOUTS["packed"])
        step = Step(npu._decoder(), cache, tokens, graph=graph)
        logits[graph] = [step().cpu() for _ in range(4)]
    events = captured(drain())
    assert not waits(events)
    assert ("aclnnFusedInferAttentionScoreV2" in events) == ("plain" not in options)
    assert torch.equal(torch.stack(logits[True]), torch.stack(logits[False]))
    step()
    assert drain() == ["replay"]


def test_a_runtime_whose_replays_compute_nothing_fails_its_trial(monkeypatch):
    npu, cpu = twins(random_stored(CONFIGS["hybrid"]))
    monkeypatch.setattr(EmulatedGraph, "replay", lambda self: None)
    with pytest.warns(Notice, match="differed from eager steps"):
        got = npu.generate(TOKENS, max_new_tokens=5)
    assert torch.equal(got, cpu.generate(TOKENS, max_new_tokens=5))


def test_without_graphs_nothing_is_captured():
    npu, _ = twins(random_stored(CONFIGS["hybrid"]))
    npu.generate(TOKENS, max_new_tokens=4, graph=False)
    assert not {"capture begin", "replay"} & set(drain())


def test_a_refused_capture_falls_back_on_the_same_stream(monkeypatch):
    npu, cpu = twins(random_stored(CONFIGS["hybrid"]))
    npu.generate(TOKENS, max_new_tokens=2)
    stream, project = torch.npu.current_stream(), npu.project
    monkeypatch.setattr(npu, "project", lambda x: project(x) + 0 * x.sum().item())
    with pytest.warns(Notice, match="its capture failed"):
        got = npu.generate(TOKENS, max_new_tokens=5)
    assert torch.equal(got, cpu.generate(TOKENS, max_new_tokens=5))
    assert torch.npu.current_stream() == stream


class SlowScatters(TorchDispatchMode):
    """Finds scatters off the last axis, which transpose their target, and those of int64 data."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func._opname.startswith("scatter"):
            target, axis = args[:2]
            if target.dtype == torch.int64 or axis % target.ndim != target.ndim - 1:
                self.found.add((func, target.dtype, tuple(target.shape), axis))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("plain", ["", "all"])
@pytest.mark.parametrize("name", ["attention", "moe"])
def test_no_scatter_is_of_a_slow_sort(name, plain):
    npu, _ = twins(random_stored(MODELS[name]), plain=plain)
    layout, cache = PADDED | LAYOUTS["packed"], npu.init_cache(len(TOKENS), 40)
    with SlowScatters() as scatters:
        npu(TOKENS % 19, **layout)
        npu(TOKENS % 19, cache=cache, **layout)
        npu(np.ones((len(TOKENS), 1), int), cache=cache)
    assert not scatters.found
