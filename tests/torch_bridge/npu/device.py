"""What the `on_null_runtime*.py` files share. Importing `emulated` switches it on for a file."""

import contextlib
import ctypes

import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes

import torch_bridge
from tests.torch_bridge.npu.emulation import WAITS, Emulation, drain, on_host
from tests.torch_bridge.recording import RecordedGraph
from torch_bridge.device import choose_device


class EmulatedGraph(RecordedGraph):
    """Computes what the null runtime's graph would, and leaves no trace in its log."""

    def replay(self):
        mute = ctypes.CDLL("libascendcl.so").null_mute
        mute(1)
        try:
            super().replay()
        finally:
            mute(0)

    def snapshot(self, tensor):
        with _disable_current_modes():
            return on_host(tensor).clone()

    def store(self, tensor, values):
        with _disable_current_modes():
            on_host(tensor).copy_(on_host(values))


@pytest.fixture(autouse=True)
def emulated(monkeypatch):
    """Operators and graphs on `npu:0` go through the real torch_npu, and also get values."""
    assert str(choose_device("auto").device) == "npu:0"
    real_capture, real_replay = torch.npu.graph, torch.npu.NPUGraph.replay

    @contextlib.contextmanager
    def capture(graph, **options):
        graph.emulated = EmulatedGraph()
        with real_capture(graph, **options), graph.emulated:
            yield

    def replay(graph):
        real_replay(graph)
        graph.emulated.replay()

    monkeypatch.setattr(torch.npu, "graph", capture)
    monkeypatch.setattr(torch.npu.NPUGraph, "replay", replay)
    with Emulation():
        drain()
        yield


def twins(stored, dtype="float32", plain=(), **options):
    """The model on the NPU, and on the CPU."""
    return [
        torch_bridge.Model.from_stored(stored, device=name, dtype=dtype, plain=plain, **options)
        for name in ("npu", "cpu")
    ]


def waits(events):
    return [event for event in events if event in WAITS]
