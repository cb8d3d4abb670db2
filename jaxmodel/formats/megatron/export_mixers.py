"""Mamba2 and the gated delta rule as flags."""

from jaxmodel.config import DeltaConfig, Mamba2Config, ModelConfig
from jaxmodel.formats.megatron.export_attention import FlagValues
from jaxmodel.formats.megatron.mixers import DELTA_SIZES
from jaxmodel.formats.megatron.stacks import Trainer


def mamba2_flags(mixer: Mamba2Config, config: ModelConfig, trainer: Trainer) -> FlagValues:
    expand, remainder = divmod(mixer.d_inner, config.hidden_size)
    norm_groups = mixer.d_ssm // mixer.norm_group_size
    # Only MindSpeed's fused norm has fewer groups than B and C: one for each tensor rank.
    fused = norm_groups < mixer.groups and mixer.groups % norm_groups == 0
    values = {
        "use_fused_rmsnorm": fused,
        "tensor_model_parallel_size": norm_groups if fused else None,
        "mamba_expand": (mixer.d_inner + 0.5) / config.hidden_size if remainder else expand,
        "mamba_d_ssm": mixer.d_ssm if mixer.d_mlp else None,
        "mamba_head_dim": mixer.head_dim,
        "mamba_state_dim": mixer.d_state,
        "mamba_num_groups": mixer.groups,
        "mamba_d_conv": None if mixer.d_conv == 4 else mixer.d_conv,
        "mamba_chunk_size": mixer.chunk_size,
    }
    if trainer == "mindspeed":
        return values
    heads = None if mixer.d_inner == 2 * config.hidden_size else mixer.d_inner // mixer.head_dim
    return values | {"mamba_expand": None, "mamba_chunk_size": None, "mamba_num_heads": heads}


def delta_flags(delta: DeltaConfig, trainer: Trainer) -> FlagValues:
    sizes = {key: getattr(delta, field) for field, key in DELTA_SIZES.items()}
    if trainer == "mindspeed":
        return sizes | {"mamba_d_conv": delta.d_conv}
    return sizes | {"linear_conv_kernel_dim": delta.d_conv, "swiglu": True}
