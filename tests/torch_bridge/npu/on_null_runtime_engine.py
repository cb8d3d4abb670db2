"""The engine and the server, through the real torch_npu. `test_wheel.py` starts these."""

import collections
import concurrent.futures
import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from jaxmodel import formats
from tests.helpers import random_stored
from tests.torch_bridge.npu.device import emulated, twins, waits  # noqa: F401
from tests.torch_bridge.npu.emulation import drain
from tests.torch_bridge.npu.models import CONFIGS
from tests.torch_bridge.server.servers import Client, chat_model
from tests.torch_bridge.test_engine import MODELS, check, traffic
from torch_bridge import Engine
from torch_bridge.cli.main import main
from torch_bridge.server import address
from torch_bridge.server.running import Server
from torch_bridge.slots import Slots

pytestmark = pytest.mark.usefixtures("proven")


class Watch(TorchDispatchMode):
    """Keeps the runtime's log, and finds the operators that wait though they are not transfers.

    One that torch_npu hands to the CPU is among them, since its operands go to the host.
    """

    def __init__(self):
        super().__init__()
        self.events, self.waiting = [], set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.events += drain()
        result = func(*args, **(kwargs or {}))
        self.events += (own := drain())
        devices = {x.device for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor)}
        is_transfer = func._opname in ("to", "_to_copy", "copy_") and len(devices) > 1
        if waits(own) and not is_transfer:
            self.waiting.add(str(func))
        return result

    def assert_only_transfers_wait_and_no_capture_does(self):
        assert not self.waiting
        captures = re.findall("capture begin\n(.*?)capture end", "\n".join(self.events), re.S)
        assert len(captures) > 1  # The first is the model's trial.
        assert not waits("".join(captures).splitlines())


def test_an_operator_that_falls_back_to_the_cpu_is_found():
    with Watch() as watch:
        torch.ones(3).to("npu").exp().lgamma().cpu()
    assert watch.waiting == {"aten.lgamma.default"}


@pytest.fixture
def moves(monkeypatch):
    """Counts the slots that were copied, under False, and swapped, under True."""
    counts, copy = collections.Counter(), Slots._copy

    def counted(slots, source, target, *, swap=False):
        counts[swap] += source != target
        copy(slots, source, target, swap=swap)

    monkeypatch.setattr(Slots, "_copy", counted)
    return counts


@pytest.mark.parametrize(
    ("name", "quantize"), [("hybrid", None), ("hybrid", "int8"), ("attention", None)]
)
def test_replies_that_join_and_leave_get_the_cpus_tokens_and_logprobs(name, quantize, moves):
    npu, cpu = twins(random_stored(MODELS[name]), quantize=quantize)
    with Watch() as watch:
        replies = traffic(npu, 24)
    watch.assert_only_transfers_wait_and_no_capture_does()
    for reply in replies:
        check(cpu, reply)
    assert min(moves[False], moves[True]) > 0
    assert any(reply.reused for reply in replies)
    assert any(reply.logprobs and reply.prompt_logprobs for reply in replies)
    assert watch.events.count("replay") > 20


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_so_they_do_through_the_16_bit_kernels(quantize):
    npu, cpu = twins(random_stored(CONFIGS["hybrid"]), "float16", quantize=quantize)
    with Watch() as watch:
        replies = traffic(npu, 16)
    watch.assert_only_transfers_wait_and_no_capture_does()
    assert not any(reply.error for reply in replies)
    assert [x.tokens for x in replies] == [x.tokens for x in traffic(cpu, 16)]
    assert "aclnnFusedInferAttentionScoreV2" in watch.events
    assert ("aclnnWeightQuantBatchMatmulV2" in watch.events) == bool(quantize)


def test_a_step_of_mixed_settings_is_one_replay_and_one_copy():
    npu, _ = twins(random_stored(CONFIGS["hybrid"]), "bfloat16")
    engine = Engine(npu, slots=4, max_length=16)
    for options in (
        {},
        {"temperature": 1.0, "top_p": 0.9, "logprobs": 2},
        {"repetition_penalty": 2},
    ):
        engine.submit([1, 2], max_new_tokens=8, **options)
    for _ in range(4):  # The prompts, an eager step, the capture, and a replay.
        drain()
        engine.step()
    assert drain() == ["replay", "sync", "copy to host"]


def test_the_server_answers_as_on_the_cpu(tmp_path, monkeypatch):
    formats.write_model(chat_model(), tmp_path / "model")
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "ignore_eos": True}
    body |= {"seed": 1, "top_p": 0.9, "n": 2, "logprobs": True}
    choices, run = [], Server.run

    def ask(server):
        try:
            return Client(address.url(server._listener)).send(body, "/v1/chat/completions")
        finally:
            server.stop()

    def answer_one_request(server):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            asked = pool.submit(ask, server)
            run(server)
        status, answer = asked.result()
        assert status == 200
        choices.append(answer["choices"])

    monkeypatch.setattr(Server, "run", answer_one_request)
    with Watch() as watch:
        for device in ("npu", "cpu"):
            assert main(["serve", str(tmp_path / "model"), "--port=0", "--device", device]) == 0
    watch.assert_only_transfers_wait_and_no_capture_does()
    for got, want in zip(*choices, strict=True):
        assert got["message"] == want["message"]
        ours, theirs = ([x["logprob"] for x in y["logprobs"]["content"]] for y in (got, want))
        assert len(ours) == 8
        assert ours == pytest.approx(theirs, abs=2e-4)
