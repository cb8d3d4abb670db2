"""Replaying work as a graph on an NPU or a GPU: one launch from the host in place of hundreds.

A replay repeats the recorded kernels with their addresses, shapes and scalars, and runs no Python.
"""

import functools
import os
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from jaxmodel.support.errors import notice
from torch_bridge.device import first_line
from torch_bridge.ranks import Ranks

Work = Callable[[], Tensor]


class GraphSupport(NamedTuple):
    """A device's graph class, the collectives that it can capture, and its debugging switch.

    Attributes:
        unproven: A model's steps are replayed only once a few replays have proved right.
    """

    graph_class: str
    collectives: str
    blocking_variable: str
    unproven: bool = False


SUPPORT = {
    "npu": GraphSupport("NPUGraph", "hccl", "ASCEND_LAUNCH_BLOCKING", unproven=True),
    "cuda": GraphSupport("CUDAGraph", "nccl", "CUDA_LAUNCH_BLOCKING"),
}


class Graphs:
    """One graph for each key. They share their memory, so a result lasts until the next `run`.

    Attributes:
        usable: False once the device has refused a capture. `run` is eager from then on.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._backend = device, torch.get_device_module(device)
        self._pool = self._backend.graph_pool_handle()
        self._warm: set[Hashable] = set()
        self._captured: dict[Hashable, tuple[Any, Tensor]] = {}
        self.usable = True

    def run(self, key: Hashable, work: Work) -> Tensor:
        """Do the work once. Work with an equal key must launch the very same kernels.

        It first runs eagerly, which builds its constants and compiles its kernels. The second time
        it is captured and replayed, and after that only replayed.
        """
        if key not in self._warm:
            self._warm.add(key)
            return self._warm_up(work)
        if key not in self._captured and not (self.usable and self._capture(key, work)):
            return work()
        graph, result = self._captured[key]
        graph.replay()
        return result

    def _warm_up(self, work: Work) -> Tensor:
        """On the stream that will capture, since libraries set up a workspace for each stream."""
        main, side = self._backend.current_stream(self._device), _side_stream(self._device)
        side.wait_stream(main)
        with self._backend.stream(side):
            result = work()
        main.wait_stream(side)
        return result

    def _capture(self, key: Hashable, work: Work) -> bool:
        """Whether it succeeded. A capture runs no kernel, so a failed one has changed nothing."""
        backend, side = self._backend, _side_stream(self._device)
        graph = getattr(backend, SUPPORT[self._device.type].graph_class)()
        # "thread_local", or another thread's use of the device would end the capture.
        options = {"pool": self._pool, "stream": side, "capture_error_mode": "thread_local"}
        try:
            # A failed capture does not always restore the stream itself.
            with backend.stream(side), backend.graph(graph, **options):
                self._captured[key] = graph, work()
        except RuntimeError as error:
            self._captured.pop(key, None)
            self.usable = False
            say_eager(f"its capture failed ({first_line(error)})")
        return self.usable


def can_replay(device: torch.device, module: nn.Module, ranks: Ranks) -> bool:
    """Whether graphs can do this module's work. If only the device can, a notice says why."""
    if device.type not in SUPPORT:
        return False
    if reason := _why_eager(device, module, ranks):
        say_eager(reason)
    return not reason


def _why_eager(device: torch.device, module: nn.Module, ranks: Ranks) -> str | None:
    support = SUPPORT[device.type]
    if os.environ.get(support.blocking_variable) == "1":
        return f"{support.blocking_variable} is set"
    wanted = f"{device.type}:{support.collectives}"
    if ranks.count > 1 and wanted not in dist.get_backend_config(ranks.group):
        return f"the ranks' collectives are not {support.collectives}'s"
    hooks = [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
    if any(hooks) or any(m._forward_hooks or m._forward_pre_hooks for m in module.modules()):
        return "a replay would skip the forward hooks"
    return None


def say_eager(reason: str) -> None:
    """Tell the user why decoding will be slower than it could be."""
    notice(
        f"the decode step is not replayed as a graph, because {reason}; "
        "--no-graph, or graph=False, skips the attempt"
    )


@functools.cache
def _side_stream(device: torch.device) -> Any:
    """The default stream cannot capture."""
    return torch.get_device_module(device).Stream(device)
