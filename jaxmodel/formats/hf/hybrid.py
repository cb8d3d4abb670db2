"""The hybrid families: each block is Mamba or attention, then an MLP or experts."""

from typing import Any

from jaxmodel.formats.hf import modules, rules
from jaxmodel.formats.hf.balance import BALANCE_LOSS
from jaxmodel.formats.hf.family import BranchNames, Family, Fields, Rule, TensorNames
from jaxmodel.formats.hf.mamba import layer_types
from jaxmodel.formats.hf.modules import in_module
from jaxmodel.formats.hf.rope import Rope
from jaxmodel.formats.hf.rules import Custom, Key
from jaxmodel.formats.hf.transformer import GRANITE_MOE_RULES
from jaxmodel.formats.namemap import linear
from jaxmodel.formats.settings import Settings
from jaxmodel.support.errors import require

_MAMBA2 = in_module("mamba", modules.MAMBA2)


def _mamba2(*biases: str, eps: float) -> tuple[Rule, ...]:
    return (
        rules.mamba2_heads("mamba_n_heads", "mamba_d_head"),
        Key("mamba_d_state", 256, "mamba2.d_state"),
        Key("mamba_n_groups", 1, "mamba2.groups"),
        Key("mamba_d_conv", 4, "mamba2.d_conv"),
        Key("mamba_conv_bias", True, "mamba2.conv_bias"),
        Key("mamba_proj_bias", False, *(f"mamba2.{bias}" for bias in biases)),
        rules.DtLimit(),
        Key("rms_norm_eps", eps, "norm.eps", "mamba2.norm_eps"),
        rules.SILU_MIXERS,
    )


def _jamba_names(fused_experts: BranchNames | None = None, **branches: BranchNames) -> TensorNames:
    return TensorNames(
        final_norm="final_layernorm",
        norms=("input_layernorm", "pre_ff_layernorm"),
        branches={
            "attention": modules.SELF_ATTN,
            "mlp": in_module("feed_forward", modules.mlp()),
            **branches,
        },
        fused_experts=fused_experts,
    )


def _read_granite_layers(settings: Settings, fields: Fields) -> Fields:
    count = rules.block_count(settings, 32)
    key = settings.spelled("layers_block_type", "layer_types")
    mixers = ["mamba2"] * count
    if settings.raw(key) is not None:
        mixers = layer_types(settings, key, ("mamba2", "attention"))
    require(len(mixers) == count, f"{key} has {len(mixers)} layers, and num_hidden_layers {count}")
    width = settings.size("shared_intermediate_size", 1024, low=0 if fields["moe.experts"] else 1)
    shared = {"width": width, "activation": fields["mlp.activation"]}
    return {
        **rules.interleaved_layers(mixers, ["moe" if fields["moe.experts"] else "mlp"] * count),
        "mlp.width": width,
        "moe.shared": shared if width else None,
    }


def _write_granite_layers(fields: Fields) -> dict[str, Any]:
    types = ["attention" if name == "attention" else "mamba" for name in fields["layers"][::2]]
    keys: dict[str, Any] = {"num_hidden_layers": len(types), "layer_types": types}
    if "moe" not in fields:
        keys |= {"num_local_experts": 0, "num_experts_per_tok": 0}
    width = "moe.shared.width" if "moe" in fields else "mlp.width"
    return keys | rules.SharedWidth("shared_intermediate_size", 1024, width).write(fields)


GRANITEMOEHYBRID = Family(
    model_type="granitemoehybrid",
    architecture="GraniteMoeHybridForCausalLM",
    rules=(
        *GRANITE_MOE_RULES,
        Custom(_read_granite_layers, _write_granite_layers),
        BALANCE_LOSS,
        Rope(switch="position_embedding_type"),
        rules.expand("mamba2", "mamba_expand"),
        *_mamba2("in_bias", "out_bias", eps=1e-6),
        rules.only("normalization_function", "rmsnorm", what="a norm other than RMSNorm"),
    ),
    names=TensorNames(
        branches={
            "mamba2": _MAMBA2,
            "attention": modules.SELF_ATTN,
            "mlp": in_module(
                "shared_mlp", linear("input_linear", "gate", "up") + linear("output_linear", "down")
            ),
            "moe": modules.granite_experts,
        },
        fused_experts=modules.granite_fused_experts,
    ),
    no_effect=("init_method",),
)


def _read_bamba_layers(settings: Settings, fields: Fields) -> Fields:
    count = rules.block_count(settings, 32)
    chosen = settings.indices("attn_layer_indices", count)
    mixers = ["attention" if i in chosen else "mamba2" for i in range(count)]
    return rules.interleaved_layers(mixers, ["mlp"] * count)


def _write_bamba_layers(fields: Fields) -> dict[str, Any]:
    mixers = fields["layers"][::2]
    chosen = [i for i, name in enumerate(mixers) if name == "attention"]
    return {"num_hidden_layers": len(mixers), "attn_layer_indices": chosen}


def _read_bamba_width(settings: Settings, fields: Fields) -> Fields:
    width = fields["attention.rope.width"] or rules.attention_head_dim(fields)
    if settings.raw("attn_rotary_emb", width) != width:
        settings.notes.append(
            f"attn_rotary_emb has no effect: as in transformers, {width} channels of a head rotate"
        )
    return {}


def _write_bamba_width(fields: Fields) -> dict[str, Any]:
    """Without this key, vLLM rotates the whole head."""
    rope = fields.get("attention.rope")
    return {"attn_rotary_emb": rope.width} if rope else {}


def _read_z_loss(settings: Settings, fields: Fields) -> Fields:
    if settings.number("z_loss_coefficient", 0, zero=True):
        settings.notes.append("z_loss_coefficient has no effect: training has no z-loss on logits")
    return {}


_BAMBA_RULES = (
    *rules.model(hidden=4096, vocab=128000),
    rules.ATTENTION_BIAS,
    Key("intermediate_size", 14336, "mlp.width"),
    Key("mlp_bias", False, "mlp.bias"),
    rules.MLP_ACTIVATION,
)

BAMBA = Family(
    model_type="bamba",
    architecture="BambaForCausalLM",
    rules=(
        *_BAMBA_RULES,
        Custom(_read_bamba_layers, _write_bamba_layers),
        *rules.attention(kv_heads=8, length=262144),
        Rope(partial=0.5, ignores_partial=True),
        Custom(_read_bamba_width, _write_bamba_width),
        Custom(_read_z_loss),
        rules.expand("mamba2", "mamba_expand"),
        *_mamba2("in_bias", "out_bias", eps=1e-5),
    ),
    names=_jamba_names(mamba2=_MAMBA2),
    no_effect=("mamba_dt_rank",),
)


def _read_falcon_sizes(settings: Settings, fields: Fields) -> Fields:
    gate, down = settings.numbers("mlp_multipliers", (1.0, 1.0))
    return {
        "mamba2.expand": settings.number("mamba_expand", 2),
        "mamba2.d_inner": settings.optional_size("mamba_d_ssm")
        if "mamba_d_ssm" in settings
        else 1024,
        "mlp.gate_scale": gate,
        "mlp.output_scale": down,
    }


def _write_falcon_sizes(fields: Fields) -> dict[str, Any]:
    return {
        "mamba_d_ssm": fields.get("mamba2.d_ssm"),
        "mlp_multipliers": [fields.get(f"mlp.{n}_scale", 1.0) for n in ("gate", "output")],
    }


FALCON_H1 = Family(
    model_type="falcon_h1",
    architecture="FalconH1ForCausalLM",
    rules=(
        *_BAMBA_RULES,
        rules.blocks(32, "mamba2+attention", "mlp"),
        *rules.attention(kv_heads=8, length=8192),
        Rope(),
        Custom(_read_falcon_sizes, _write_falcon_sizes),
        *_mamba2("in_bias", eps=1e-5),
        Key("projectors_bias", False, "mamba2.out_bias"),
        Key("mamba_rms_norm", False, "mamba2.norm"),
        Key("mamba_norm_before_gate", True, "mamba2.norm_before_gate"),
        Key("embedding_multiplier", 1.0, "embedding_scale"),
        Key("lm_head_multiplier", 1.0, "logit_scale"),
        Key("key_multiplier", 1.0, "attention.key_scale"),
        Key("attention_in_multiplier", 1.0, "attention.input_scale"),
        Key("attention_out_multiplier", 1.0, "attention.output_scale"),
        Key("ssm_in_multiplier", 1.0, "mamba2.input_scale"),
        Key("ssm_out_multiplier", 1.0, "mamba2.output_scale"),
        Key("ssm_multipliers", (1.0,) * 5, "mamba2.section_scales"),
        rules.only("mamba_use_mlp", True, what="a block without an MLP"),
    ),
    names=_jamba_names(mamba2=_MAMBA2),
    no_effect=("attn_layer_indices", "mlp_expansion_factor"),
)


def _read_jamba_layers(settings: Settings, fields: Fields) -> Fields:
    count = rules.block_count(settings, 32)

    def chosen(name: str, period: int, offset: int) -> list[bool]:
        period = settings.size(f"{name}_layer_period", period)
        offset = settings.size(f"{name}_layer_offset", offset, low=0, high=period - 1)
        return [i % period == offset for i in range(count)]

    sparse = fields["moe.experts"] > 1
    return rules.interleaved_layers(
        ["attention" if flag else "mamba1" for flag in chosen("attn", 8, 4)],
        ["moe" if flag and sparse else "mlp" for flag in chosen("expert", 2, 1)],
    )


def _write_jamba_layers(fields: Fields) -> dict[str, Any]:
    count = len(fields["layers"][::2])
    keys = {"num_hidden_layers": count}
    for name, kind, start in (("attn", "attention", 0), ("expert", "moe", 1)):
        places = [i for i, layer in enumerate(fields["layers"][start::2]) if layer == kind]
        # With fewer than two such layers, the period is put beyond the last block.
        first, second = [*places, count, count + 1][:2]
        period = second - first if len(places) > 1 else count + 1
        keys |= {f"{name}_layer_period": period, f"{name}_layer_offset": first % period}
    return keys


_JAMBA_ROUTER = linear("router", "router")

JAMBA = Family(
    model_type="jamba",
    architecture="JambaForCausalLM",
    rules=(
        *rules.model(hidden=4096, vocab=65536),
        *rules.attention(kv_heads=8, length=262144),
        *rules.experts("num_local_experts|num_experts", 16, 2, renormalize=False),
        Custom(_read_jamba_layers, _write_jamba_layers),
        BALANCE_LOSS,
        Key("intermediate_size", 14336, "mlp.width", "moe.expert.width"),
        rules.expand("mamba1", "mamba_expand"),
        Key("mamba_d_state", 16, "mamba1.d_state"),
        Key("mamba_d_conv", 4, "mamba1.d_conv"),
        Key("mamba_dt_rank", None, "mamba1.dt_rank"),
        Key("mamba_conv_bias", True, "mamba1.conv_bias"),
        Key("mamba_proj_bias", False, "mamba1.in_bias", "mamba1.out_bias"),
        Key("rms_norm_eps", 1e-6, "norm.eps", "mamba1.inner_norm_eps"),
        rules.MLP_ACTIVATION,
        rules.SILU_MIXERS,
    ),
    names=_jamba_names(
        mamba1=in_module("mamba", modules.MAMBA1),
        moe=modules.separate_experts("feed_forward", _JAMBA_ROUTER),
        fused_experts=in_module("feed_forward", _JAMBA_ROUTER + modules.stacked_experts()),
    ),
    fixed={"attention.rope": None},
)

FAMILIES = (GRANITEMOEHYBRID, BAMBA, FALCON_H1, JAMBA)
