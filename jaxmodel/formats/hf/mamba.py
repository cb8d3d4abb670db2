"""The families with one branch in each block: the Mambas and Nemotron-H."""

import dataclasses
from typing import Any

from jaxmodel.config.patterns import SYMBOL_OF, SYMBOLS, parse_pattern
from jaxmodel.formats.hf import modules, rules
from jaxmodel.formats.hf.family import BranchNames, Family, Fields, MTPNames, TensorNames
from jaxmodel.formats.hf.modules import in_module
from jaxmodel.formats.hf.rules import Activation, Custom, Key
from jaxmodel.formats.namemap import linear
from jaxmodel.formats.settings import Settings

_INIT_KEYS = (
    *("time_step_min", "time_step_max", "time_step_floor", "time_step_rank", "time_step_scale"),
    *("time_step_init_scheme", "rescale_prenorm_residual"),
)
# Files converted from the original Mamba keep its keys beside transformers' own.
_ORIGINAL_KEYS = (
    *("d_model", "d_inner", "n_layer", "ssm_cfg", "fused_add_norm", "pad_vocab_size_multiple"),
    "intermediate_size",
)
_RMS_ONLY = rules.only("rms_norm", True, what="in this family, a norm other than RMSNorm")


def _backbone_names(
    fused_experts: BranchNames | None = None, mtp: MTPNames | None = None, **branches: BranchNames
) -> TensorNames:
    return TensorNames(
        root="backbone.",
        embedding="embeddings",
        final_norm="norm_f",
        norms=("norm",),
        branches=branches,
        fused_experts=fused_experts,
        mtp=mtp,
    )


def _read_inner_width(settings: Settings, fields: Fields) -> Fields:
    """transformers lets `intermediate_size` win over `expand`, and Falcon-Mamba relies on that."""
    width = settings.optional_size("intermediate_size")
    same = width in (None, int(fields["mamba1.expand"] * fields["hidden_size"]))
    return {} if same else {"mamba1.d_inner": width}


MAMBA = Family(
    model_type="mamba",
    architecture="MambaForCausalLM",
    rules=(
        *rules.model(hidden=768, vocab=50280, tied=True, std=0.1),
        rules.blocks(32, "mamba1"),
        rules.expand("mamba1", "expand"),
        Custom(_read_inner_width),
        Key("state_size", 16, "mamba1.d_state"),
        Key("conv_kernel", 4, "mamba1.d_conv"),
        Key("time_step_rank", None, "mamba1.dt_rank"),
        Key("use_bias", False, "mamba1.in_bias", "mamba1.out_bias"),
        Key("use_conv_bias", True, "mamba1.conv_bias"),
        Key("layer_norm_epsilon", 1e-5, "norm.eps"),
        Key("residual_in_fp32", True, "residual_fp32"),
        rules.SILU_MIXERS,
        _RMS_ONLY,
    ),
    names=_backbone_names(mamba1=in_module("mixer", modules.MAMBA1)),
    no_effect=(*_INIT_KEYS, *_ORIGINAL_KEYS),
)

FALCON_MAMBA = dataclasses.replace(
    MAMBA,
    model_type="falcon_mamba",
    architecture="FalconMambaForCausalLM",
    rules=(*MAMBA.rules, Key("mixer_rms_eps", 1e-6, "mamba1.inner_norm_eps")),
    fixed={"mamba1.inner_norm_scales": False},
    no_effect=(*MAMBA.no_effect, "use_falcon_mambapy"),
)

MAMBA2 = Family(
    model_type="mamba2",
    architecture="Mamba2ForCausalLM",
    rules=(
        *rules.model(hidden=4096, vocab=32768, std=0.1),
        rules.blocks(64, "mamba2"),
        rules.expand("mamba2", "expand"),
        rules.mamba2_heads("num_heads", "head_dim", 64),
        Key("state_size", 128, "mamba2.d_state"),
        Key("n_groups", 8, "mamba2.groups"),
        Key("conv_kernel", 4, "mamba2.d_conv"),
        Key("use_bias", False, "mamba2.in_bias", "mamba2.out_bias"),
        Key("use_conv_bias", True, "mamba2.conv_bias"),
        rules.DtLimit(),
        Key("layer_norm_epsilon", 1e-5, "norm.eps", "mamba2.norm_eps"),
        Key("residual_in_fp32", True, "residual_fp32"),
        rules.SILU_MIXERS,
        _RMS_ONLY,
    ),
    names=_backbone_names(mamba2=in_module("mixer", modules.MAMBA2)),
    # Codestral Mamba's file sets norm_before_gate, which neither its trainer nor transformers used.
    no_effect=(*_INIT_KEYS, *_ORIGINAL_KEYS, "chunk_size", "norm_before_gate"),
)

LAYER_TYPES = {
    "mamba": "mamba2",
    "linear_attention": "mamba2",
    "attention": "attention",
    "full_attention": "attention",
    "mlp": "mlp",
    "moe": "moe",
}


_NEMOTRON_KINDS = ("mamba2", "attention", "mlp", "moe")


def layer_types(settings: Settings, key: str, kinds: tuple[str, ...]) -> list[str]:
    """The layers' kinds, from a list such as `layer_types`."""
    known = [name for name, kind in LAYER_TYPES.items() if kind in kinds]
    names = settings.raw(key)
    if not isinstance(names, list) or not names or not all(name in known for name in names):
        settings.fail(key, f"a list of {', '.join(known)}")
    return [LAYER_TYPES[name] for name in names]


def _read_nemotron_layers(settings: Settings, fields: Fields) -> Fields:
    key = settings.spelled("layers_block_type", "layer_types", "hybrid_override_pattern")
    if key != "hybrid_override_pattern":
        return {"layers": layer_types(settings, key, _NEMOTRON_KINDS)}
    return {"layers": _pattern(settings, key, "ME*-")}


def _pattern(settings: Settings, key: str, default: str) -> list[str]:
    pattern = settings.raw(key, default)
    if not isinstance(pattern, str) or "G" in pattern:
        settings.fail(key, "text such as M-M*-")
    return [SYMBOLS[symbol] for symbol in parse_pattern(pattern)]


def _read_nemotron_mtp(settings: Settings, fields: Fields) -> Fields:
    depth = settings.size("num_nextn_predict_layers", 0, low=0)
    if not depth:
        return {}
    kinds = _pattern(settings, "mtp_hybrid_override_pattern", "*E")
    if settings.raw("mtp_layers_block_type") is not None:
        listed = layer_types(settings, "mtp_layers_block_type", _NEMOTRON_KINDS)
        kinds = kinds if listed == ["attention", "moe"] else listed  # That list is the default.
    return {"mtp.depth": depth, "mtp.pattern": "".join(SYMBOL_OF[kind] for kind in kinds)}


def _write_nemotron_mtp(fields: Fields) -> dict[str, Any]:
    if not (mtp := fields["mtp"]):
        return {}
    pattern = parse_pattern(mtp.pattern)
    return {"num_nextn_predict_layers": mtp.blocks, "mtp_hybrid_override_pattern": pattern}


def _read_latent_bias(settings: Settings, fields: Fields) -> Fields:
    return {"moe.latent_bias": bool(fields["moe.latent"]) and fields["mlp.bias"]}


def _write_nemotron_layers(fields: Fields) -> dict[str, Any]:
    pattern = "".join(SYMBOL_OF[name.partition("+")[0]] for name in fields["layers"])
    return {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}


def _read_nemotron_mixer(settings: Settings, fields: Fields) -> Fields:
    settings.only("mamba_hidden_act", "silu", "swish", what="a Mamba activation other than SiLU")
    heads, head_dim = settings.size("mamba_num_heads", 128), settings.size("mamba_head_dim", 64)
    return {"mamba2.d_inner": heads * head_dim, "mamba2.head_dim": head_dim}


def _write_nemotron_mixer(fields: Fields) -> dict[str, Any]:
    mixer = fields.get("mamba2")
    return {"mamba_num_heads": mixer.heads, "mamba_head_dim": mixer.head_dim} if mixer else {}


_NEMOTRON_ROUTER_AND_SHARED = [
    *modules.BIASED_ROUTER_AND_SHARED,
    *linear("fc1_latent_proj", "latent_down"),
    *linear("fc2_latent_proj", "latent_up"),
]

NEMOTRON_H = Family(
    model_type="nemotron_h",
    architecture="NemotronHForCausalLM",
    rules=(
        *rules.model(hidden=4096, vocab=131072),
        # transformers cannot tie this family's head, so a tied one is written as a copy.
        rules.always(tie_word_embeddings=False),
        Custom(_read_nemotron_layers, _write_nemotron_layers),
        *rules.attention(kv_heads=8, length=4096, head_dim=128),
        rules.only("attention_bias", False, what="in this family, a bias in attention"),
        Custom(_read_nemotron_mixer, _write_nemotron_mixer),
        Key("ssm_state_size", 128, "mamba2.d_state"),
        Key("mamba_n_groups|n_groups", 8, "mamba2.groups"),
        Key("mamba_d_conv|conv_kernel", 4, "mamba2.d_conv"),
        Key("use_bias", False, "mamba2.in_bias", "mamba2.out_bias"),
        Key("mamba_conv_bias|use_conv_bias", True, "mamba2.conv_bias"),
        rules.DtLimit("mamba_dt_limit|time_step_limit"),
        Key("intermediate_size", 21504, "mlp.width"),
        Key("mlp_bias", False, "mlp.bias", "moe.shared.bias", "moe.latent_bias"),
        Activation(
            "mlp_hidden_act",
            "relu2",
            *("mlp.activation", "moe.expert.activation", "moe.shared.activation"),
        ),
        Key("num_local_experts|n_routed_experts", 8, "moe.experts"),
        Key("moe_intermediate_size", 7688, "moe.expert.width"),
        rules.SharedWidth("moe_shared_expert_intermediate_size", 7688, "moe.shared.width"),
        Key("num_experts_per_tok", 2, "moe.router.top_k"),
        Key("norm_topk_prob", True, "moe.router.normalize"),
        Key("routed_scaling_factor", 1.0, "moe.router.scale"),
        rules.expert_groups(best=2),
        Key("moe_latent_size", None, "moe.latent"),
        Custom(_read_latent_bias),
        Custom(_read_nemotron_mtp, _write_nemotron_mtp),
        Key("layer_norm_epsilon", 1e-5, "norm.eps", "mamba2.norm_eps"),
        Key("residual_in_fp32", False, "residual_fp32"),
    ),
    names=_backbone_names(
        mtp=MTPNames(root="mtp.layers.", final_norm="final_layernorm"),
        mamba2=in_module("mixer", modules.MAMBA2),
        attention=in_module("mixer", modules.ATTENTION),
        mlp=in_module("mixer", modules.mlp()),
        moe=modules.separate_experts("mixer", _NEMOTRON_ROUTER_AND_SHARED),
        fused_experts=in_module(
            "mixer", _NEMOTRON_ROUTER_AND_SHARED + modules.stacked_experts("up_proj")
        ),
    ),
    fixed={
        "attention.rope": None,
        "mlp.gated": False,
        "moe.expert.gated": False,
        "moe.shared.gated": False,
        "moe.router.score": "sigmoid",
        "moe.router.expert_bias": True,
    },
    no_effect=(
        *_INIT_KEYS,
        *("num_hidden_layers", "expand", "chunk_size", "hidden_dropout", "n_shared_experts"),
        *("mamba_expand", "mamba_dt_min", "mamba_dt_max", "mamba_dt_init_floor", "mamba_proj_bias"),
        *("mamba_ssm_cache_dtype", "moe_shared_expert_overlap", "rms_norm_eps", "norm_eps"),
        *("rope_theta", "partial_rotary_factor"),
        *("mtp_layers_block_type", "mtp_hybrid_override_pattern"),
    ),
)

FAMILIES = (MAMBA, MAMBA2, NEMOTRON_H, FALCON_MAMBA)
