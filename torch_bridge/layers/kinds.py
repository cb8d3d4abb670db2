"""The PyTorch module of each kind in `jaxmodel.config.branches.KINDS`."""

from collections.abc import Callable

from torch_bridge.layers.base import Branch
from torch_bridge.layers.delta import GatedDelta
from torch_bridge.layers.latent import build_attention
from torch_bridge.layers.mamba1 import Mamba1
from torch_bridge.layers.mamba2 import Mamba2
from torch_bridge.layers.mlp import MLP
from torch_bridge.layers.moe import MoE

MODULES: dict[str, Callable[..., Branch]] = {
    "mamba2": Mamba2,
    "mamba1": Mamba1,
    "delta": GatedDelta,
    "attention": build_attention,
    "mlp": MLP,
    "moe": MoE,
}
