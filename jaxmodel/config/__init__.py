"""Frozen, validated configs. Nothing here imports a framework."""

from jaxmodel.config.branches import (
    AttentionConfig,
    DeltaConfig,
    Mamba1Config,
    Mamba2Config,
    MLPConfig,
    MoEConfig,
)
from jaxmodel.config.branches.latent import LatentConfig
from jaxmodel.config.branches.router import RouterConfig
from jaxmodel.config.counts import count_parameters, flops_per_token
from jaxmodel.config.data import DataConfig
from jaxmodel.config.mesh import MeshConfig
from jaxmodel.config.model import LayerConfig, ModelConfig
from jaxmodel.config.mtp import MTPConfig
from jaxmodel.config.norm import NormConfig
from jaxmodel.config.optimizer import OptimizerConfig
from jaxmodel.config.patterns import allocate_pattern
from jaxmodel.config.presets import preset
from jaxmodel.config.rope import (
    DynamicScaling,
    LinearScaling,
    Llama3Scaling,
    LongRopeScaling,
    RopeConfig,
    YarnScaling,
)
from jaxmodel.config.specs import InitConfig
from jaxmodel.config.training import RunConfig, TrainConfig
from jaxmodel.config.tuning import LoraConfig, Tuning

__all__ = [
    "AttentionConfig",
    "DataConfig",
    "DeltaConfig",
    "DynamicScaling",
    "InitConfig",
    "LatentConfig",
    "LayerConfig",
    "LinearScaling",
    "Llama3Scaling",
    "LongRopeScaling",
    "LoraConfig",
    "MLPConfig",
    "MTPConfig",
    "Mamba1Config",
    "Mamba2Config",
    "MeshConfig",
    "MoEConfig",
    "ModelConfig",
    "NormConfig",
    "OptimizerConfig",
    "RopeConfig",
    "RouterConfig",
    "RunConfig",
    "TrainConfig",
    "Tuning",
    "YarnScaling",
    "allocate_pattern",
    "count_parameters",
    "flops_per_token",
    "preset",
]
