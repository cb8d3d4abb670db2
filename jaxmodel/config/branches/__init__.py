"""The kinds of branch that a layer can have."""

from jaxmodel.config.branches.attention import AttentionConfig
from jaxmodel.config.branches.base import BranchConfig
from jaxmodel.config.branches.delta import DeltaConfig
from jaxmodel.config.branches.mamba1 import Mamba1Config
from jaxmodel.config.branches.mamba2 import Mamba2Config
from jaxmodel.config.branches.mlp import MLPConfig
from jaxmodel.config.branches.moe import MoEConfig

__all__ = [
    "KINDS",
    "AttentionConfig",
    "BranchConfig",
    "DeltaConfig",
    "MLPConfig",
    "Mamba1Config",
    "Mamba2Config",
    "MoEConfig",
]

KINDS: dict[str, type[BranchConfig]] = {
    "mamba2": Mamba2Config,
    "mamba1": Mamba1Config,
    "delta": DeltaConfig,
    "attention": AttentionConfig,
    "mlp": MLPConfig,
    "moe": MoEConfig,
}
"""Each kind's config. `jaxmodel.model.kinds` and `torch_bridge.layers.kinds` list its modules."""
