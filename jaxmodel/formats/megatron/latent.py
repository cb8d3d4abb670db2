"""The flags of multi-latent attention. The two trainers spell its rotation differently."""

from jaxmodel.config import AttentionConfig, LatentConfig, NormConfig, RopeConfig, YarnScaling
from jaxmodel.formats.megatron.flags import Flags, errors_as_flags
from jaxmodel.formats.megatron.rope import read_rope, rotary_base, yarn_scaling
from jaxmodel.formats.megatron.stacks import LATENT_MODULES, is_gpt_stack, spec_module
from jaxmodel.support.errors import require

MEGATRON_ORIGINAL_LENGTH = 4096
"""Megatron's default for the length that yarn extends."""

_Rotation = tuple[RopeConfig | None, float]
"""The rotary embedding, and the factor on the softmax scale that goes with it."""


def is_latent(flags: Flags) -> bool:
    module, latent = spec_module(flags), flags.multi_latent_attention
    require(
        latent or module not in LATENT_MODULES,
        f"--spec {module} needs --multi-latent-attention; add it",
    )
    require(
        not latent or (module in ("local", *LATENT_MODULES) and is_gpt_stack(flags)),
        "--multi-latent-attention goes only with the GPT stack; give no --spec and no "
        f"--hybrid-layer-pattern, or the --spec of one of {', '.join(LATENT_MODULES)}",
    )
    return latent


def read_latent(
    flags: Flags, common: AttentionConfig, hidden: int, norm: NormConfig
) -> AttentionConfig:
    module = spec_module(flags)
    mindspeed = module in LATENT_MODULES or bool(flags.rope_scaling_type)
    q_rank, kv_rank, rope_dim = flags.q_lora_rank, flags.kv_lora_rank, flags.qk_pos_emb_head_dim
    require(
        not mindspeed or (flags.disable_bias_linear and not flags.add_qkv_bias),
        "MindSpeed's biases on the up projections of --multi-latent-attention are not supported; "
        "give --disable-bias-linear, and no --add-qkv-bias",
    )
    require(not (q_rank and module == "plm_spec"), "--spec plm_spec allows no --q-lora-rank")
    require(
        q_rank or not flags.enable_mla_scale_q_lora,
        "--enable-mla-scale-q-lora needs --q-lora-rank; add it",
    )
    require(rope_dim % 2 == 0, f"--qk-pos-emb-head-dim must be even, not {rope_dim}")
    require(
        flags.rotary_percent == 1
        and not (flags.partial_rotary_factor or flags.rotary_interleaved or flags.use_glm_rope),
        "--multi-latent-attention rotates all of --qk-pos-emb-head-dim, in its own layout; remove "
        "--rotary-percent, --partial-rotary-factor, --rotary-interleaved and --use-glm-rope",
    )
    rope, gain = (_mindspeed_rotation if mindspeed else _megatron_rotation)(flags, rope_dim)
    head_dim = flags.qk_head_dim + rope_dim
    scale = None if mindspeed else flags.softmax_scale
    with errors_as_flags(head_dim="--qk-head-dim + --qk-pos-emb-head-dim"):
        return common.replace(
            head_dim=head_dim,
            rope=rope and rope.replace(interleaved=module != "minicpm_spec"),
            scale=scale if gain == 1 else gain * (scale or head_dim**-0.5),
            latent=LatentConfig(
                kv_rank=kv_rank,
                q_rank=q_rank,
                rope_dim=rope_dim,
                value_dim=flags.v_head_dim,
                norm=norm if module == "plm_spec" or flags.qk_layernorm else None,
                kv_scale=(hidden / kv_rank) ** 0.5 if flags.enable_mla_scale_kv_lora else 1.0,
                q_scale=(hidden / q_rank) ** 0.5 if flags.enable_mla_scale_q_lora else 1.0,
            ),
        )


def _mindspeed_rotation(flags: Flags, width: int) -> _Rotation:
    """The second magnitude applies under every `--rope-scaling-type`."""
    rope = read_rope(flags, width, latent=True)
    if not (flags.rope_scaling_type and flags.rope_scaling_mscale_all_dim):
        return rope, 1.0
    return rope, YarnScaling.gain(flags.rope_scaling_factor, flags.rope_scaling_mscale_all_dim) ** 2


def _megatron_rotation(flags: Flags, width: int) -> _Rotation:
    """It rotates whatever `--position-embedding-type` says, and by yarn unless told otherwise."""
    factor, scaling = flags.rotary_scaling_factor, None
    if flags.rope_type != "rope" and factor != 1:
        original = flags.original_max_position_embeddings or MEGATRON_ORIGINAL_LENGTH
        with errors_as_flags(original_length="--original-max-position-embeddings"):
            scaling = yarn_scaling(
                flags, factor, int(original), flags.mscale, flags.mscale_all_dim, "--mscale"
            )
    rope = RopeConfig(base=rotary_base(flags), width=width, scaling=scaling)
    return rope, YarnScaling.gain(factor, flags.mscale_all_dim) ** 2
