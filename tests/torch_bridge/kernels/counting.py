"""What a layer launches and writes. On the meta device it takes an accelerator's paths."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from jaxmodel.config import LayerConfig, ModelConfig
from tests.helpers import random_stored
from torch_bridge import Model
from torch_bridge.layers.call import Call


class Launches(TorchDispatchMode):
    """Each operator that is neither a view nor an allocation, and the bytes of its results."""

    def __init__(self):
        super().__init__()
        self.names, self.sizes, self.allocated = [], [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func._opname in ("empty", "new_empty"):
            self.allocated += result.nbytes
        elif not (func.is_view or func._opname == "_unsafe_view"):
            self.names.append(func._opname)
            self.sizes.append(sum(x.nbytes for x in tree_leaves(result) if x is not None))
        return result


def layer_call(mixer, dtype, length, device="meta", plain=()):
    """A call of one layer on a cache, as in a stack: from the residual's sum to the output."""
    config = ModelConfig(hidden_size=32, vocab_size=8, layers=(LayerConfig(branches=(mixer,)),))
    model = Model.from_stored(random_stored(config), device="cpu", dtype=dtype, plain=plain)
    (layer,) = model.to(device).layers
    x = torch.ones(1, length, 32, dtype=getattr(torch, dtype), device=device)
    call, states = Call(x.shape, x.device), layer.empty_states(1, length)
    return lambda: layer.run_branches(x, x, call, states, {})


@torch.no_grad()
def launches(run):
    run()  # The first call makes constants.
    with Launches() as counted:
        run()
    return counted
