"""Attention, its rotation and its windows as flags."""

from typing import Any

from jaxmodel.config import (
    AttentionConfig,
    DynamicScaling,
    LinearScaling,
    Llama3Scaling,
    LongRopeScaling,
    ModelConfig,
    RopeConfig,
    YarnScaling,
)
from jaxmodel.formats.megatron.latent import MEGATRON_ORIGINAL_LENGTH
from jaxmodel.formats.megatron.stacks import Trainer

FlagValues = dict[str, Any]


def attention_flags(
    attention: AttentionConfig, config: ModelConfig, trainer: Trainer
) -> FlagValues:
    values: FlagValues = {
        "num_attention_heads": attention.heads,
        "disable_bias_linear": not attention.out_bias,
        "attention_dropout": attention.dropout,
    }
    if attention.rope:
        base = attention.rope.base
        values["position_embedding_type"] = "rope"
        values["rotary_base"] = int(base) if base.is_integer() else base
    if attention.latent:
        return values | _latent(attention, config, trainer)
    grouped = attention.kv_heads != attention.heads
    values |= {
        "kv_channels": attention.head_dim,
        "group_query_attention": grouped,
        "num_query_groups": attention.kv_heads if grouped else None,
        "add_qkv_bias": attention.qkv_bias and not attention.out_bias,
        "qk_layernorm": attention.qk_norm is not None,
        "attention_output_gate": attention.gate and trainer == "megatron",
        "softmax_scale": _unusual_scale(attention),
    }
    if rope := attention.rope:
        share = rope.width / attention.head_dim
        if int(attention.head_dim * share) != rope.width:
            share = (rope.width + 0.5) / attention.head_dim
        values |= {"rotary_percent": share, "rotary_interleaved": rope.interleaved}
        values |= _scaling(rope, config.rope_seq_len or None)
    return values


def window_flags(windows: list[int | None], trainer: Trainer) -> FlagValues:
    """`windows` has an entry for each of upstream's layers."""
    if not (window := max(window or 0 for window in windows)):
        return {}
    if all(windows) and trainer == "mindspeed":
        return {"sliding_window": window - 1}
    listed = None if all(windows) else [int(bool(window)) for window in windows]
    return {"window_size": (window - 1, 0), "window_attn_skip_freq": listed}


def _unusual_scale(attention: AttentionConfig) -> float | None:
    return None if attention.scale == attention.head_dim**-0.5 else attention.scale


def _latent(attention: AttentionConfig, config: ModelConfig, trainer: Trainer) -> FlagValues:
    latent, rope = attention.latent, attention.rope
    assert latent
    values: FlagValues = {
        "multi_latent_attention": True,
        "q_lora_rank": latent.q_rank,
        "kv_lora_rank": latent.kv_rank,
        "qk_head_dim": attention.head_dim - latent.rope_dim,
        "qk_pos_emb_head_dim": latent.rope_dim,
        "v_head_dim": latent.value_dim,
        "qk_layernorm": latent.norm is not None,
        "enable_mla_scale_q_lora": latent.q_scale != 1,
        "enable_mla_scale_kv_lora": latent.kv_scale != 1,
    }
    if trainer == "mindspeed":  # Its rotary table takes its width from this flag.
        values["kv_channels"] = latent.rope_dim
    if rope and isinstance(rope.scaling, YarnScaling):
        return values | _latent_yarn(attention, rope.scaling, config, trainer)
    if trainer == "megatron":
        values |= {"rope_type": "rope", "softmax_scale": _unusual_scale(attention)}
    return values | (_scaling(rope, config.rope_seq_len or None) if rope else {})


def _latent_yarn(
    attention: AttentionConfig, yarn: YarnScaling, config: ModelConfig, trainer: Trainer
) -> FlagValues:
    """The scale of the scores gives one mscale, and the magnitude then gives the other."""
    slope = yarn.gain(yarn.factor) - 1
    bottom = (attention.score_scale * attention.head_dim**0.5) ** 0.5
    top = bottom * (yarn.magnitude or yarn.gain(yarn.factor))
    mscale, all_dim = (round((gain - 1) / slope, 13) if slope else None for gain in (top, bottom))
    betas = {"beta_fast": round(yarn.beta_fast), "beta_slow": round(yarn.beta_slow)}
    if trainer == "mindspeed":
        return betas | {
            "rope_scaling_type": "yarn",
            "rope_scaling_factor": yarn.factor,
            "rope_scaling_original_max_position_embeddings": yarn.original_length,
            "rope_scaling_mscale": mscale,
            "rope_scaling_mscale_all_dim": all_dim,
        }
    alike = mscale == all_dim and yarn.original_length == config.max_length
    # Where Megatron's releases would differ, this flag makes the older ones stop.
    stated = not alike or yarn.original_length != MEGATRON_ORIGINAL_LENGTH
    return betas | {
        "rotary_scaling_factor": yarn.factor,
        "original_max_position_embeddings": yarn.original_length if stated else None,
        "mscale": mscale,
        "mscale_all_dim": all_dim,
    }


def _scaling(rope: RopeConfig, seq_len: int | None) -> FlagValues:
    match scaling := rope.scaling:
        case LinearScaling(factor=factor):
            whole = int(factor) if factor.is_integer() else factor
            return {"rotary_seq_len_interpolation_factor": whole}
        case DynamicScaling():
            return {
                "dynamic_factor": scaling.factor,
                "max_position_embeddings": scaling.original_length,
                "seq_length": seq_len,
            }
        case Llama3Scaling() if scaling == Llama3Scaling(factor=scaling.factor):
            return {"use_rope_scaling": True, "rope_scaling_factor": scaling.factor}
        case Llama3Scaling():
            return {
                "rope_scaling_type": "llama3",
                "rope_scaling_factor": scaling.factor,
                "original_max_position_embeddings": scaling.original_length,
                "low_freq_factor": scaling.low_freq_factor,
                "high_freq_factor": scaling.high_freq_factor,
            }
        case YarnScaling():
            slope = scaling.gain(scaling.factor) - 1
            return {
                "rope_scaling_type": "yarn",
                "rope_scaling_original_max_position_embeddings": scaling.original_length,
                "max_position_embeddings": round(scaling.factor * scaling.original_length),
                "beta_fast": round(scaling.beta_fast),
                "beta_slow": round(scaling.beta_slow),
                "rope_scaling_mscale": (
                    (scaling.magnitude - 1) / slope if scaling.magnitude and slope else None
                ),
            }
        case LongRopeScaling():
            return {
                "rope_scaling_type": "longrope",
                "rope_scaling_original_max_position_embeddings": scaling.original_length,
                "long_factor": scaling.long_factors,
                "short_factor": scaling.short_factors,
                "long_mscale": scaling.long_magnitude,
                "short_mscale": scaling.short_magnitude,
                "seq_length": seq_len,
            }
    return {}
