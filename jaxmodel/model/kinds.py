"""The Flax module of each kind in `config.branches.KINDS`."""

from jaxmodel.attention import Attention
from jaxmodel.layers.branch import Branch
from jaxmodel.layers.mlp import MLP
from jaxmodel.moe import MoE
from jaxmodel.ssm import GatedDelta, Mamba1, Mamba2

MODULES: dict[str, type[Branch]] = {
    "mamba2": Mamba2,
    "mamba1": Mamba1,
    "delta": GatedDelta,
    "attention": Attention,
    "mlp": MLP,
    "moe": MoE,
}
