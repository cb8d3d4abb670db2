"""Values for tensors on the null runtime's `npu:0`, whose kernels compute nothing.

Each operator goes through torch_npu's real adapter, which checks the call, allocates the results
and launches. The numbers then come from the CPU's kernel, or from `kernels.py`.
"""

import ctypes

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from tests.torch_bridge.npu import kernels

WAITS = {"sync", "copy to host", "copy to device"}


def drain():
    """The launches, copies and syncs that reached the runtime since the last call."""
    function = ctypes.CDLL("libascendcl.so").null_drain
    function.restype = ctypes.c_char_p
    return function().decode().splitlines()


def on_npu(value):
    device = value.device if isinstance(value, torch.Tensor) else value
    return isinstance(device, torch.device) and device.type == "npu"


def on_host(value):
    """The same memory as a CPU tensor."""
    if not on_npu(value):
        return value
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype)
    storage = value.untyped_storage()
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    flat = torch.frombuffer(memory, dtype=value.dtype)
    return flat.as_strided(value.shape, value.stride(), value.storage_offset())


def address(tensor):
    return tensor.untyped_storage().data_ptr()


def matmul_backward(gradient, left, right, needed):
    parts = (gradient @ right.mT, left.mT @ gradient)
    return [part.sum_to_size(x.shape) for part, x in zip(parts, (left, right), strict=True)]


def gather_backward(gradient, shape, dim, index, sparse):
    return gradient.new_zeros(shape).scatter_add(dim, index, gradient)


# torch_npu differentiates these through operators that have no CPU kernel.
GRADIENTS = {"matmul_backward": matmul_backward, "npu_gather_backward": gather_backward}


class Emulation(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = tree_leaves((args, kwargs))
        if not any(map(on_npu, inputs)):
            return func(*args, **kwargs)
        if func._opname in ("sort", "argsort", "topk"):
            assert args[0].is_floating_point(), "an NPU sorts integers on its slow cores"
        host_args, host_kwargs = tree_map(on_host, (args, kwargs))
        if func._schema.is_mutable:
            # The adapter may copy an uncomputed temporary over its target, so work on a copy.
            assert func._schema.arguments[0].is_write or "out" in kwargs, func
            if "out" in kwargs:
                host_kwargs["out"] = tree_map(torch.clone, host_kwargs["out"])
            else:
                host_args = (host_args[0].clone(), *host_args[1:])
            kernel = kernels.reference(func._opname) if func.namespace == "npu" else func
            want = kernel(*host_args, **host_kwargs)
            return self.fill(func, func(*args, **kwargs), want, set())
        got = func(*args, **kwargs)
        if func._opname in GRADIENTS:
            want = GRADIENTS[func._opname](*host_args)
        elif func.namespace == "npu":
            want = kernels.reference(func._opname.lstrip("_"))(*host_args, **host_kwargs)
        else:
            want = func(*host_args, **host_kwargs)
        # Only storage tells a view: under inference mode, `to` and `reshape` may or may not copy.
        shared = {address(value) for value in inputs if isinstance(value, torch.Tensor)}
        return self.fill(func, got, want, shared)

    @staticmethod
    def fill(func, got, want, shared):
        if isinstance(want, bool | int | float):
            return want
        # Unpermute reaches the adapter with one more result, for its gradient.
        for result, value in zip(tree_leaves(got), tree_leaves(want), strict=False):
            if not isinstance(result, torch.Tensor) or not value.numel():
                continue
            assert result.ndim <= 8, func
            assert not (on_npu(result) and result.dtype == torch.float64), func
            assert not (func._opname == "cumsum" and result.dtype == torch.int64), "a slow cumsum"
            assert (result.shape, result.dtype) == (value.shape, value.dtype), func
            if address(result) not in shared:
                on_host(result).copy_(value)
        return got
