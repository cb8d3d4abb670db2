"""The flags of the recurrent mixers: Mamba2 and the gated delta rule."""

import math

from jaxmodel.config import DeltaConfig, Mamba2Config, NormConfig
from jaxmodel.config.fields import AUTO
from jaxmodel.formats.megatron.flags import FLAGS, Flags, errors_as_flags
from jaxmodel.formats.megatron.stacks import Trainer, mamba_trainer
from jaxmodel.support.errors import require

# MindSpeed passes the initialisation range of dt to its scan, which clamps dt to it.
DT_LIMITS = {"megatron": (0.0, math.inf), "mindspeed": (0.001, 0.1)}
DELTA_SIZES = {
    "heads": "linear_num_value_heads",
    "key_heads": "linear_num_key_heads",
    "head_dim": "linear_value_head_dim",
    "key_dim": "linear_key_head_dim",
}
"""The flag of each of the delta rule's sizes."""


def read_mamba2(flags: Flags, hidden: int) -> Mamba2Config:
    trainer = mamba_trainer(flags) or "megatron"
    expand, chunk_size = (2, 128) if trainer == "megatron" else (1, 256)
    heads = flags.mamba_num_heads
    with errors_as_flags(
        head_dim="--mamba-head-dim",
        groups="--mamba-num-groups",
        d_ssm="--mamba-d-ssm",
        d_inner="--mamba-expand x --hidden-size",
    ):
        mixer = Mamba2Config(
            expand=expand if heads else flags.mamba_expand or expand,
            d_inner=heads * flags.mamba_head_dim if heads else AUTO,
            d_ssm=flags.mamba_d_ssm or AUTO,
            head_dim=flags.mamba_head_dim,
            d_state=flags.mamba_state_dim,
            groups=flags.mamba_num_groups,
            d_conv=flags.mamba_d_conv,
            chunk_size=flags.mamba_chunk_size or chunk_size,
            dt_limit=DT_LIMITS[trainer],
        )
        d_ssm = mixer.resolve(hidden).d_ssm
    groups = _norm_groups(flags, trainer)
    require(d_ssm % groups == 0, f"--mamba-norm-groups ({groups}) must divide {d_ssm} channels")
    return mixer if groups == mixer.groups else mixer.replace(norm_group_size=d_ssm // groups)


def _norm_groups(flags: Flags, trainer: Trainer) -> int:
    """The gated norm's groups. MindSpeed's fused kernel normalises a whole tensor rank as one."""
    if flags.mamba_norm_groups:
        return flags.mamba_norm_groups
    groups, tp = flags.mamba_num_groups, flags.tensor_model_parallel_size
    if trainer == "megatron" or groups == tp or not flags.use_fused_rmsnorm:
        return groups
    require(
        groups % tp == 0,
        f"--tensor-model-parallel-size ({tp}) must divide --mamba-num-groups ({groups})",
    )
    return tp


def read_delta(flags: Flags, norm: NormConfig) -> DeltaConfig:
    sizes = {field: getattr(flags, key) for field, key in DELTA_SIZES.items()}
    with errors_as_flags(**{field: FLAGS[key].name for field, key in DELTA_SIZES.items()}):
        if flags.full_attention_interval:
            return DeltaConfig(**sizes, d_conv=flags.mamba_d_conv, norm_eps=norm.eps)
        require(
            flags.swiglu and norm.type == "rms",
            "Megatron's gated delta rule takes the model's activation and norm, and only SiLU "
            "and RMSNorm are supported there; give --swiglu and --normalization RMSNorm",
        )
        return DeltaConfig(
            **sizes, d_conv=flags.linear_conv_kernel_dim, norm_eps=norm.eps, a_init_range=(1, 16)
        )
