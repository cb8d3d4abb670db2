"""The families with the gated delta rule: each block is that or gated attention, then an MLP."""

from collections.abc import Callable
from typing import Any

from jaxmodel.config import AttentionConfig, DeltaConfig
from jaxmodel.formats.hf import modules, rules
from jaxmodel.formats.hf.family import BranchNames, Family, Fields, MTPNames, Rule, TensorNames
from jaxmodel.formats.hf.rope import Rope
from jaxmodel.formats.hf.rules import Custom, Key
from jaxmodel.formats.hf.transformer import (
    qwen_experts,
    qwen_sparse_layers,
    write_qwen_sparse_layers,
)
from jaxmodel.formats.namemap import Link, linear, norm, under
from jaxmodel.formats.settings import Settings

_MIXERS = {"linear_attention": "delta", "full_attention": "attention"}
_FIXED = {
    "norm.zero_centered": True,
    "attention.qk_norm.zero_centered": True,
    "attention.gate": True,
}
_NO_EFFECT = ("full_attention_interval", "mamba_ssm_dtype")
_QWEN3_5_MTP = "mtp_num_hidden_layers"


def _gated_attention(attention: AttentionConfig) -> list[Link]:
    others = [link for link in modules.ATTENTION if not link.key.startswith("q_proj.")]
    gated = linear("q_proj", "q_proj", "gate_proj", blocks=attention.heads)
    return under("", "self_attn.", gated + others)


def _by_key_head(delta: DeltaConfig) -> list[Link]:
    return [
        *linear("in_proj_qkvz", "q_proj", "k_proj", "v_proj", "z_proj", blocks=delta.key_heads),
        *linear("in_proj_ba", "beta_proj", "dt_proj", blocks=delta.key_heads),
    ]


def _by_section(delta: DeltaConfig) -> list[Link]:
    return [
        *linear("in_proj_qkv", "q_proj", "k_proj", "v_proj"),
        *linear("in_proj_z", "z_proj"),
        *linear("in_proj_b", "beta_proj"),
        *linear("in_proj_a", "dt_proj"),
    ]


def _names(projections: BranchNames, count_key: str) -> TensorNames:
    others = [
        *linear("conv1d", "q_conv", "k_conv", "v_conv"),
        *(Link(name, name) for name in ("dt_bias", "A_log")),
        *norm("norm", "norm"),
        *linear("out_proj", "out_proj"),
    ]
    inputs = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc")
    return modules.block_names(
        modules.QWEN_ROUTER_AND_SHARED,
        MTPNames(
            count_key=count_key, root="mtp.layers.", inputs=inputs, final_norm="norm", at_top=True
        ),
        attention=_gated_attention,
        delta=lambda delta: under("", "linear_attn.", projections(delta) + others),
    )


def _mixers(
    blocks: int, kv_heads: int, seconds: Callable[[Settings, Fields, int], list[str]]
) -> tuple[Rule, ...]:
    """`seconds` says whether each block has an MLP or experts."""

    def read(settings: Settings, fields: Fields) -> Fields:
        count, types = rules.block_count(settings, blocks), settings.raw("layer_types")
        if types is None:
            interval = settings.size("full_attention_interval", 4)
            types = [
                "linear_attention" if (i + 1) % interval else "full_attention" for i in range(count)
            ]
        if (
            not isinstance(types, list)
            or len(types) != count
            or any(t not in [*_MIXERS] for t in types)
        ):
            settings.fail("layer_types", f"a list of {count} linear_attention or full_attention")
        return rules.interleaved_layers(
            [_MIXERS[t] for t in types], seconds(settings, fields, count)
        )

    def write(fields: Fields) -> dict[str, Any]:
        types = [
            "linear_attention" if x == "delta" else "full_attention" for x in fields["layers"][::2]
        ]
        return {"num_hidden_layers": len(types), "layer_types": types}

    return (
        Custom(read, write),
        *rules.attention(heads=16, kv_heads=kv_heads, length=32768, head_dim=256),
        # Text has three equal positions, so the multimodal rotation is the plain one.
        Rope(partial=0.25, no_effect=("mrope_section", "mrope_interleaved")),
        rules.ATTENTION_BIAS,
        rules.only("attn_output_gate", True, what="in this family, attention without a gate"),
        rules.only("output_gate_type", "swish", "silu", what="another gate than SiLU"),
        rules.only("mtp_use_dedicated_embeddings", False, what="a second embedding"),
        Key("linear_num_value_heads", 32, "delta.heads"),
        Key("linear_num_key_heads", 16, "delta.key_heads"),
        Key("linear_value_head_dim", 128, "delta.head_dim"),
        Key("linear_key_head_dim", 128, "delta.key_dim"),
        Key("linear_conv_kernel_dim", 4, "delta.d_conv"),
        Key("rms_norm_eps", 1e-6, "norm.eps", "attention.qk_norm.eps", "delta.norm_eps"),
        rules.SILU_MIXERS,
    )


QWEN3_5 = Family(
    model_type="qwen3_5",
    architecture="Qwen3_5ForCausalLM",
    rules=(
        *rules.model(hidden=4096, vocab=248320),
        *_mixers(32, 4, lambda settings, fields, count: ["mlp"] * count),
        Key("intermediate_size", 12288, "mlp.width"),
        rules.MLP_ACTIVATION,
        rules.multi_token(0, _QWEN3_5_MTP, most=1),
    ),
    names=_names(_by_section, _QWEN3_5_MTP),
    fixed=_FIXED,
    no_effect=(*_NO_EFFECT, "mlp_only_layers"),
    wrapped=True,
)

QWEN3_5_MOE = Family(
    model_type="qwen3_5_moe",
    architecture="Qwen3_5MoeForCausalLM",
    rules=(
        *rules.model(hidden=2048, vocab=248320),
        *rules.experts("num_experts", 256, 8, renormalize=True),
        *_mixers(40, 2, lambda settings, fields, count: ["moe"] * count),
        *qwen_experts(512, 512),
        rules.multi_token(0, _QWEN3_5_MTP, most=1),
    ),
    names=_names(_by_section, _QWEN3_5_MTP),
    fixed=_FIXED,
    no_effect=(*_NO_EFFECT, "mlp_only_layers"),
    wrapped=True,
)

QWEN3_NEXT = Family(
    model_type="qwen3_next",
    architecture="Qwen3NextForCausalLM",
    rules=(
        *rules.model(hidden=2048, vocab=151936),
        *rules.experts("num_experts", 512, 10, renormalize="norm_topk_prob", by_default=True),
        *_mixers(48, 2, qwen_sparse_layers),
        Custom(lambda settings, fields: {}, write_qwen_sparse_layers),
        Key("intermediate_size", 5632, "mlp.width"),
        *qwen_experts(512, 512),
        rules.multi_token(0, most=1),
    ),
    names=_names(_by_key_head, "num_nextn_predict_layers"),
    fixed=_FIXED,
    no_effect=_NO_EFFECT,
)

FAMILIES = (QWEN3_5, QWEN3_5_MOE, QWEN3_NEXT)
