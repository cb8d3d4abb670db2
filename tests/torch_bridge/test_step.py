"""A step that is recorded once and then replayed gives the tokens of the eager model."""

import contextlib
import copy
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist

from jaxmodel.support.errors import InputError, Notice
from tests.helpers import assert_close
from tests.model.options import BRANCHES, model_of, model_of_kind
from tests.torch_bridge import gloo
from tests.torch_bridge.models import CONFIGS, build
from tests.torch_bridge.recording import RecordedGraph, replay_on_the_cpu, tensors_in
from torch_bridge import step as step_module
from torch_bridge.graphs import SUPPORT
from torch_bridge.layers.call import Call
from torch_bridge.step import Step

STEPS = 53  # The prompt gives one token, a warm-up one, and the capture's own replay one.
PROMPTS = np.random.default_rng(0).integers(19, size=(3, 9))
RAGGED = np.arange(9) >= np.array([[0], [7], [3]])
DOCUMENTS = np.arange(9) // np.array([[4], [9], [8]])
# Greedy decoding of a random model soon repeats one token, which would prove little.
SAMPLED = {"max_new_tokens": STEPS, "temperature": 1.5}
MODELS = {
    kind: model_of_kind(kind).replace(max_length=64, mtp=None, rope_length=None)
    for kind in BRANCHES
} | CONFIGS


@pytest.fixture
def graphs(monkeypatch):
    return replay_on_the_cpu(monkeypatch)


def attending(**options):
    return build(model_of([{"branches": [{"kind": "attention", "heads": 2} | options]}]))


def decode(model, cache, *, graph, steps=STEPS):
    """The logits of steps on given tokens."""
    tokens = torch.zeros(len(PROMPTS), 1, dtype=torch.int64)
    step, logits = Step(model._decoder(), cache, tokens, graph=graph), []
    for column in np.random.default_rng(1).integers(19, size=(steps, *tokens.shape)):
        tokens.copy_(torch.from_numpy(column))
        logits.append(step().clone())
    return torch.stack(logits)


@pytest.mark.parametrize("name", MODELS)
def test_fifty_replays_give_the_eager_tokens(name, monkeypatch):
    model = build(MODELS[name])
    want = model.generate(PROMPTS, mask=RAGGED, **SAMPLED)
    assert min(len(set(row)) for row in want[:, 9:].tolist()) > 3
    graphs, calls, feed = replay_on_the_cpu(monkeypatch), [], model._feed
    monkeypatch.setattr(model, "_feed", lambda *a, **k: calls.append(k) or feed(*a, **k))
    assert torch.equal(model.generate(PROMPTS, mask=RAGGED, **SAMPLED), want)
    assert (len(graphs), len(calls)) == (1, 3)  # The prompt, the warm-up and the capture.


@pytest.mark.parametrize("name", ["attention", "odd", "parallel"])
def test_replays_continue_each_rows_last_document(name, graphs):
    model = build(MODELS[name])
    cache = model.init_cache(3, 9 + STEPS)
    model(PROMPTS, mask=RAGGED, segment_ids=DOCUMENTS, cache=cache)
    eager = copy.deepcopy(cache)
    assert_close(decode(model, cache, graph=True), decode(model, eager, graph=False))
    assert len(graphs) == 1
    assert cache.length.tolist() == cache.host_length.tolist() == eager.length.tolist()


@pytest.mark.parametrize("name", ["hybrid", "parallel"])
def test_int8_replays(name, graphs):
    model = build(name, quantize="int8")
    want = model.generate(PROMPTS, mask=RAGGED, graph=False, **SAMPLED)
    assert not graphs
    assert torch.equal(model.generate(PROMPTS, mask=RAGGED, **SAMPLED), want)
    assert graphs


def dispatched(backend):
    """A group whose collectives are operators, as they are after `init_process_group`."""
    group = dist.ProcessGroup(dist.HashStore(), backend.rank(), backend.size())
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    return group


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_two_ranks_replay_their_collectives(quantize, graphs, monkeypatch):
    def generate(backend=None, **options):
        group = backend and dispatched(backend)
        model = build(CONFIGS["hybrid"].replace(vocab_size=40), quantize=quantize, group=group)
        return model.generate(PROMPTS, mask=RAGGED, **SAMPLED | options)

    monkeypatch.setattr(dist, "get_backend_config", lambda group: "cpu:gloo,cuda:gloo")
    want = generate(graph=False)
    assert all(torch.equal(tokens, want) for tokens in gloo.on_ranks(2, generate))
    for graph in graphs:
        assert {"allreduce_", "broadcast_"} <= {call[0]._opname for call in graph.operators}
    monkeypatch.setitem(SUPPORT, "cpu", SUPPORT["cpu"]._replace(collectives="nccl"))
    with pytest.warns(Notice, match="collectives are not nccl's"):
        gloo.on_ranks(2, lambda group: generate(group, max_new_tokens=3))
    assert len(graphs) == 2


@pytest.mark.parametrize("faulty", [False, True])
def test_an_unproven_device_replays_only_after_one_trial(faulty, graphs, monkeypatch):
    monkeypatch.setitem(SUPPORT, "cpu", SUPPORT["cpu"]._replace(unproven=True))
    model, expected = attending(), contextlib.nullcontext()
    want = model.generate(PROMPTS, graph=False)
    if faulty:
        monkeypatch.setattr(RecordedGraph, "replay", lambda self: None)
        expected = pytest.warns(Notice, match="differed from eager steps")
    with expected:
        assert torch.equal(model.generate(PROMPTS), want)
    assert torch.equal(model.generate(PROMPTS), want)
    assert len(graphs) == (1 if faulty else 3)


def test_the_fused_operators_replay(ascend, graphs):
    model = build(
        CONFIGS["hybrid"].replace(attention={"heads": 2, "head_dim": 16}), dtype="float16"
    )
    want = model.generate(PROMPTS, mask=RAGGED, graph=False, **SAMPLED)
    assert torch.equal(model.generate(PROMPTS, mask=RAGGED, **SAMPLED), want)
    assert graphs
    assert {"decode_attention", "write_cache"} <= {p.operator for p in model.ops.paths() if p.fused}


def test_a_replay_runs_no_python_of_the_model(graphs):
    build("hybrid").generate(PROMPTS, max_new_tokens=3)
    files = set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        with torch.inference_mode():
            graphs[0].replay()
    finally:
        sys.setprofile(None)
    assert files
    assert not [name for name in files if "/torch_bridge/" in name and "/tests/" not in name]


def host_offset(self, cache, longest_past, offset, place=Call._place):
    place(self, cache, longest_past, int(cache.host_length[0]))


def new_lengths(self, cache, ids):
    cache.length = cache.length + self.seq


@pytest.mark.parametrize(
    ("method", "fault"), [("_place", host_offset), ("_advance_cache", new_lengths)]
)
def test_the_proof_fails_for_a_host_integer_or_a_tensor_that_moves(
    method, fault, graphs, monkeypatch
):
    model = attending()
    monkeypatch.setattr(Call, method, fault)
    want = model.generate(PROMPTS, graph=False, **SAMPLED)
    assert not torch.equal(model.generate(PROMPTS, **SAMPLED), want)


def test_the_whole_sampler_replays(graphs):
    model = attending()
    options = {"temperature": 3.0, "top_k": 12, "top_p": 0.95, "repetition_penalty": 1.3}
    free = model.generate(PROMPTS, graph=False, max_new_tokens=270, **options)
    assert torch.equal(model.generate(PROMPTS, max_new_tokens=270, **options), free)
    options["stop_tokens"] = [int(free[0, 15])]
    stopped = model.generate(PROMPTS, graph=False, **options)
    assert torch.equal(model.generate(PROMPTS, **options), stopped)


@pytest.mark.parametrize(
    ("window", "spans"), [(None, [16, 32, 64]), (20, [16, 20]), (3, [3])], ids=str
)
def test_a_step_reads_at_most_twice_the_slots_in_use(window, spans, graphs, monkeypatch):
    monkeypatch.setattr(step_module, "SHORTEST_SPAN", 4)
    model = attending(window=window)
    cache = model.init_cache(3, 5000)
    model(PROMPTS, mask=RAGGED, cache=cache)
    eager = copy.deepcopy(cache)
    assert_close(decode(model, cache, graph=True), decode(model, eager, graph=False))
    masks = [
        tensors_in([call[1:3] for call in graph.operators if "attention" in call[0]._opname])
        for graph in graphs
    ]
    assert [operands[1].shape[2] for operands in masks] == spans


def test_without_attention_one_graph_serves_any_length(graphs, monkeypatch):
    monkeypatch.setattr(step_module, "SHORTEST_SPAN", 4)
    build(model_of([{"branches": [BRANCHES["mamba2"][0] | {"kind": "mamba2"}]}])).generate(PROMPTS)
    assert len(graphs) == 1


def test_other_calls_may_come_between_steps(graphs):
    model, results = build("hybrid"), []
    for graph in (False, True):
        cache, tokens = model.init_cache(3, 40), torch.tensor(PROMPTS[:, :1])
        step, logits = Step(model._decoder(), cache, tokens, graph=graph), []
        for layout in ({"mask": RAGGED}, {"segment_ids": DOCUMENTS}, {"segment_ids": -DOCUMENTS}):
            model(PROMPTS, cache=cache, **layout)
            logits += [step().clone() for _ in range(3)]
        results.append(torch.stack(logits))
    assert_close(*results)
    assert len(graphs) == 2


def test_a_step_past_the_cache_or_the_learned_positions_is_refused(graphs):
    model = build("odd")
    with pytest.raises(InputError, match="holds 5 tokens, and this call needs 6"):
        decode(model, model.init_cache(3, 5), graph=True)
    with pytest.raises(InputError, match="position 64 is outside"):
        decode(model, model.init_cache(3, 70), graph=True, steps=70)


def test_a_capture_that_fails_midway_leaves_the_tokens_right(graphs, monkeypatch):
    model = build("hybrid")
    want, project = model.generate(PROMPTS, graph=False, **SAMPLED), model.project
    monkeypatch.setattr(model, "project", lambda x: project(x) + 0 * x.sum().item())
    with pytest.warns(Notice, match="its capture failed .* reads the device") as notices:
        assert torch.equal(model.generate(PROMPTS, **SAMPLED), want)
    assert len(notices) == len(graphs) == 1


def test_forward_hooks_see_every_step(graphs):
    model, seen = build("hybrid"), []
    model.head_linear.register_forward_hook(lambda *_: seen.append(1))
    with pytest.warns(Notice, match="would skip the forward hooks"):
        model.generate(PROMPTS, max_new_tokens=7)
    assert (len(seen), graphs) == (7, [])


def test_blocking_launches_are_not_captured(graphs, monkeypatch):
    monkeypatch.setenv("CPU_LAUNCH_BLOCKING", "1")
    with pytest.warns(Notice, match="CPU_LAUNCH_BLOCKING is set; --no-graph"):
        build("hybrid").generate(PROMPTS, max_new_tokens=4)
    assert not graphs
