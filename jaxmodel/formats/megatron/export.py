"""Converting a `ModelConfig` to Megatron's flags, or refusing it."""

import math

from jaxmodel.config import (
    AttentionConfig,
    DeltaConfig,
    Mamba2Config,
    MLPConfig,
    ModelConfig,
    MoEConfig,
)
from jaxmodel.config.compare import differences
from jaxmodel.formats.megatron.export_attention import FlagValues, attention_flags
from jaxmodel.formats.megatron.export_mixers import delta_flags, mamba2_flags
from jaxmodel.formats.megatron.export_mlps import mlp_flags, moe_flags
from jaxmodel.formats.megatron.export_stack import stack_flags
from jaxmodel.formats.megatron.flags import FLAGS
from jaxmodel.formats.megatron.mixers import DT_LIMITS
from jaxmodel.formats.megatron.model import branches_of, model_config
from jaxmodel.formats.megatron.saved_args import as_argv
from jaxmodel.formats.megatron.stacks import Trainer
from jaxmodel.support.errors import InputError, notice, require

_KINDS = {kind.kind for kind in (Mamba2Config, DeltaConfig, AttentionConfig, MLPConfig, MoEConfig)}
# Flags that MindSpeed has and Megatron lacks.
_MINDSPEED_ONLY = """rope_scaling_type dynamic_factor shared_expert_gate norm_topk_prob mamba_d_ssm
    mamba_d_conv add_dense_bias add_output_layer_bias enable_mla_scale_q_lora
    enable_mla_scale_kv_lora""".split()  # noqa: SIM905
_MINDSPEED_ROUTERS = ("softmax_topk", "group_limited_greedy", "sparsemixer_topk")
_ROUTER_LOSSES = {
    "balance_weight": "balance loss",
    "group_weight": "loss on the groups' load",
    "traffic_weight": "loss on the groups' traffic",
}
# Flags that Megatron has gained since the release that MindSpeed builds on.
_LATER = """experimental_attention_variant attention_output_gate softmax_scale window_size
    moe_latent_size mtp_use_repeated_layer mtp_detach_heads""".split()  # noqa: SIM905


def to_flags(config: ModelConfig, trainer: Trainer | None = None) -> tuple[FlagValues, Trainer]:
    """The flags' values, and the trainer: the one given, or else one that can run the model.

    The flags are parsed again and compared with the config, so any setting that they cannot
    express is an error that names it.
    """
    for name, layer in config.named_layers().items():
        require(
            layer.name in _KINDS,
            f"Megatron has no layer like {name} ({layer.name}); choose another format",
        )
    config = as_written(config)
    errors, attempts = [], []
    for candidate in [trainer] if trainer else _preferred_trainers(config):
        values = _values(config, candidate)
        try:
            attempts.append((values, candidate, _read_back(config, values, candidate)))
        except InputError as error:
            errors.append(error)
    if not attempts:
        raise errors[0]
    values, trainer, read_back = min(attempts, key=lambda found: bool(_lacking(*found[:2])))
    for message in (*_lacking(values, trainer), *_training_changes(config, read_back, trainer)):
        notice(message)
    return values, trainer


def as_written(config: ModelConfig) -> ModelConfig:
    """The config whose weights are written.

    Upstream's latent attention pairs neighbouring channels, and all its norms have one epsilon.
    """
    attentions = branches_of(config, AttentionConfig)
    if len({(attention.rope, attention.latent) for attention in attentions}) != 1:
        return config
    rope, latent = attentions[0].rope, attentions[0].latent
    if latent and rope and not rope.interleaved:
        config = config.with_branches(AttentionConfig, rope=rope.replace(interleaved=True))
    if latent and latent.norm and latent.norm.eps != config.norm.eps:
        notice(
            f"the projections into the latents are scaled, so that their norms take the epsilon "
            f"{config.norm.eps:g} in place of {latent.norm.eps:g}; the outputs stay the same"
        )
        latent = latent.replace(norm=latent.norm.replace(eps=config.norm.eps))
        config = config.with_branches(AttentionConfig, latent=latent)
    return config


def needs_later_release(values: FlagValues) -> bool:
    """Whether these flags need a Megatron newer than 0.12."""
    return any(map(values.get, _LATER)) or _has_later_symbols(values)


def _has_later_symbols(values: FlagValues) -> bool:
    return bool(set(values.get("hybrid_override_pattern", "")) & set("EG/"))


def _preferred_trainers(config: ModelConfig) -> list[Trainer]:
    if mixers := branches_of(config, Mamba2Config):
        mindspeed = mixers[0].dt_limit == DT_LIMITS["mindspeed"]
    else:
        mindspeed = bool(
            any(moe.shared_gate for moe in branches_of(config, MoEConfig))
            or any(
                b.rope and b.rope.scaling for b in branches_of(config, AttentionConfig) if b.latent
            )
            or (config.mtp and not config.mtp.after_norm)
        )
    return ["mindspeed", "megatron"] if mindspeed else ["megatron", "mindspeed"]


def _read_back(config: ModelConfig, values: FlagValues, trainer: Trainer) -> ModelConfig:
    try:
        read_back = model_config(as_argv(values))
    except InputError as error:
        raise InputError(f"Megatron's flags cannot express this model: {error}") from None
    if found := differences(config, read_back):
        name, ours, theirs = found[0].setting, found[0].ours, found[0].theirs
        raise InputError(
            f"the trainer {trainer!r} cannot express {name} = {ours}, and would compute with "
            f"{theirs}; choose another format or trainer"
        )
    return read_back


def _lacking(values: FlagValues, trainer: Trainer) -> list[str]:
    """Why this trainer cannot run these flags, although jaxmodel reads them."""
    theirs = _MINDSPEED_ONLY if trainer == "megatron" else _LATER
    names = [FLAGS[key].name for key in theirs if values.get(key)]
    router = values.get("moe_router_load_balancing_type")
    if trainer == "megatron":
        names += [router] if router in _MINDSPEED_ROUTERS else []
        reasons = [f"Megatron lacks MindSpeed's {', '.join(names)}"] if names else []
    else:
        reasons = [f"MindSpeed lacks Megatron's {', '.join(names)}"] if names else []
        if _has_later_symbols(values):
            reasons.append(
                "MindSpeed's Mamba stack has no layers of experts, delta rule or "
                "multi-token prediction"
            )
        if values.get("spec") and isinstance(values.get("moe_layer_freq"), list):
            reasons.append("MindSpeed's specs take no list for --moe-layer-freq")
        if values.get("mtp_after_norm") and values["mtp_num_layers"] > 1:
            reasons.append(
                "MindSpeed's --mtp-after-norm norms the input of the first depth alone, and this "
                "model norms that of every depth"
            )
    return [f"{reason}, so it cannot run this as it is" for reason in reasons]


def _training_changes(config: ModelConfig, read_back: ModelConfig, trainer: Trainer) -> list[str]:
    """What further training under the flags would do differently."""

    def has(model: ModelConfig, weight: str) -> bool:
        return any(getattr(moe.router, weight) for moe in branches_of(model, MoEConfig))

    changes = [
        f"upstream's form of this router trains without the {loss}"
        for weight, loss in _ROUTER_LOSSES.items()
        if has(config, weight) and not has(read_back, weight)
    ]
    if config.mtp and not config.mtp.after_norm and trainer == "megatron":
        changes.append("Megatron's multi-token prediction reads the state after the final norm")
    return changes


def _values(config: ModelConfig, trainer: Trainer) -> FlagValues:
    values = _model_flags(config)
    for mixer in branches_of(config, Mamba2Config)[:1]:
        values |= mamba2_flags(mixer, config, trainer)
    for delta in branches_of(config, DeltaConfig)[:1]:
        values |= delta_flags(delta, trainer)
    for attention in branches_of(config, AttentionConfig)[:1]:
        values |= attention_flags(attention, config, trainer)
    for moe in branches_of(config, MoEConfig)[:1]:
        values |= moe_flags(moe)
    # The dense MLP comes last, so that its width is the one in `--ffn-hidden-size`.
    for mlp in branches_of(config, MLPConfig)[:1]:
        values |= mlp_flags(mlp)
    for attention in branches_of(config, AttentionConfig)[:1]:
        if values["disable_bias_linear"]:
            values |= {"add_qkv_bias": attention.qkv_bias, "add_dense_bias": attention.out_bias}
    if trainer == "megatron":
        values["moe_shared_expert_gate"] = values.pop("shared_expert_gate", False)
    values |= stack_flags(config, values, trainer)
    if trainer == "mindspeed":
        values |= _mindspeed_flags(config, values)
    return values


def _mindspeed_flags(config: ModelConfig, values: FlagValues) -> FlagValues:
    """Its factors, of which a Mamba stack has only the first, and its name for `1 + weight`."""
    scales = {"embedding_multiplier_scale": config.embedding_scale}
    flags: FlagValues = {}
    if "hybrid_override_pattern" not in values:
        scales["output_multiplier_scale"] = config.logit_scale
        if (scale := config.stack[0].branches[0].output_scale) != 1:
            flags["scale_depth"] = scale * math.sqrt(values["num_layers"])
    if config.norm.zero_centered and config.norm.type == "rms":
        flags |= {"apply_layernorm_1p": False, "add_rmsnorm_offset": True}
    return flags | {key: scale for key, scale in scales.items() if scale != 1}


def _model_flags(config: ModelConfig) -> FlagValues:
    return {
        "hidden_size": config.hidden_size,
        "vocab_size": config.vocab_size,
        "make_vocab_size_divisible_by": 1,
        "untie_embeddings_and_output_weights": not config.tied_head,
        "add_output_layer_bias": config.head_bias,
        "normalization": "RMSNorm" if config.norm.type == "rms" else "LayerNorm",
        "norm_epsilon": config.norm.eps,
        "apply_layernorm_1p": config.norm.zero_centered,
        "fp32_residual_connection": config.residual_fp32,
        "hidden_dropout": config.dropout,
        "init_method_std": config.init.std,
        "position_embedding_type": "learned_absolute" if config.learned_positions else "none",
        "max_position_embeddings": config.max_length,
        "disable_bias_linear": True,
    }
