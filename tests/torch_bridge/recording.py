"""What a device's graph does, on any device: operators are recorded once, and then repeated.

A replay runs no Python of the model. It has the recorded scalars and shapes, and reads and writes
the recorded addresses. As on a device, a capture leaves every older tensor as it was.
"""

import contextlib

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torch_bridge import graphs


def tensors_in(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def address(tensor):
    return tensor.untyped_storage().data_ptr()


def written_by(func, args, kwargs):
    """The tensors that an operator changes. The schemas of collectives do not mark them."""
    if func.namespace == "c10d":
        return tensors_in(args)
    arguments = func._schema.arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    return tensors_in([given.get(argument.name) for argument in arguments if argument.is_write])


def run(func, args, kwargs):
    result = func(*args, **kwargs)
    if func.namespace == "c10d":
        dist.Work.unbox(tree_leaves(result)[-1]).wait()
    return result


class RecordedGraph(TorchDispatchMode):
    """Records while it is entered."""

    def __init__(self):
        super().__init__()
        self.operators, self.overwritten = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func._opname in ("item", "_local_scalar_dense", "is_nonzero", "equal", "nonzero"):
            raise RuntimeError(f"{func} reads the device during a capture")
        for tensor in written_by(func, args, kwargs):
            self.overwritten.append((tensor, self.snapshot(tensor)))
        result = run(func, args, kwargs)
        inputs = {address(tensor) for tensor in tensors_in((args, kwargs))}
        new = {i: x for i, x in enumerate(tensors_in(result)) if address(x) not in inputs}
        if new or written_by(func, args, kwargs):  # A view launches nothing.
            self.operators.append((func, args, kwargs, new))
        return result

    def __exit__(self, *error):
        super().__exit__(*error)
        while self.overwritten:
            self.store(*self.overwritten.pop())

    def replay(self):
        for func, args, kwargs, new in self.operators:
            results = tensors_in(run(func, args, kwargs))
            for index, recorded in new.items():
                self.store(recorded, results[index])

    def snapshot(self, tensor):
        return tensor.clone()

    def store(self, tensor, values):
        tensor.copy_(values)


def replay_on_the_cpu(monkeypatch):
    """The CPU gets graphs, and takes a GPU's paths. Returns the list of graphs as they are made."""
    made = []

    @contextlib.contextmanager
    def capture(graph, **options):
        made.append(graph)
        with graph:
            yield

    extras = {"RecordedGraph": RecordedGraph, "graph": capture, "graph_pool_handle": object}
    for name, value in extras.items():
        monkeypatch.setattr(torch.cpu, name, value, raising=False)
    monkeypatch.setattr(torch.cpu, "Stream", lambda device, new=torch.cpu.Stream: new())
    support = graphs.GraphSupport("RecordedGraph", "gloo", "CPU_LAUNCH_BLOCKING")
    monkeypatch.setitem(graphs.SUPPORT, "cpu", support)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    return made
