"""The transformer families: each block is attention, then an MLP or experts."""

from typing import Any

from jaxmodel.formats.hf import modules, rules
from jaxmodel.formats.hf.balance import BALANCE_LOSS
from jaxmodel.formats.hf.family import Family, Fields, Rule, TensorNames
from jaxmodel.formats.hf.modules import in_module
from jaxmodel.formats.hf.rope import Rope
from jaxmodel.formats.hf.rules import Custom, Divisor, Key
from jaxmodel.formats.hf.windows import Windows
from jaxmodel.formats.namemap import linear
from jaxmodel.formats.settings import Settings

_MLP = in_module("mlp", modules.mlp())
_DENSE = TensorNames(branches={"attention": modules.SELF_ATTN, "mlp": _MLP})
_MIXTRAL_EXPERTS = modules.separate_experts("block_sparse_moe", modules.ROUTER, ("w1", "w3", "w2"))
_QWEN_WINDOWS = Windows(default=4096, switched=True, by_layer=lambda block, edge: block >= edge)


def _dense(layers: int, width: int) -> tuple[Rule, ...]:
    return (
        rules.blocks(layers, "attention", "mlp"),
        Key("intermediate_size", width, "mlp.width"),
        rules.MLP_ACTIVATION,
    )


LLAMA = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    rules=(
        *rules.model(hidden=4096, vocab=32000),
        *_dense(32, 11008),
        *rules.attention(kv_heads=None, length=2048),
        Rope(),
        rules.ATTENTION_BIAS,
        Key("mlp_bias", False, "mlp.bias"),
        Key("rms_norm_eps", 1e-6, "norm.eps"),
        rules.only("rope_interleaved", False, what="in this family, an interleaved rotation"),
        rules.HEADS_DIVIDE_HIDDEN,
    ),
    names=_DENSE,
    no_effect=("pretraining_tp", "is_llama_config"),
)

QWEN2 = Family(
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    rules=(
        *rules.model(hidden=4096, vocab=151936),
        *_dense(32, 22016),
        *rules.attention(kv_heads=32, length=32768, windowed=True),
        Rope(),
        Key("rms_norm_eps", 1e-6, "norm.eps"),
        _QWEN_WINDOWS,
        rules.only("use_mrope", False, what="a multimodal rotation"),
        rules.only("dual_chunk_attention_config", what="dual-chunk attention"),
    ),
    names=_DENSE,
    fixed={"attention.qkv_bias": True},
)

_QWEN3_ATTENTION = (
    Rope(),
    rules.ATTENTION_BIAS,
    Key("rms_norm_eps", 1e-6, "norm.eps", "attention.qk_norm.eps"),
)

QWEN3 = Family(
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    rules=(
        *rules.model(hidden=4096, vocab=151936),
        *_dense(32, 22016),
        *rules.attention(kv_heads=32, length=32768, head_dim=128, windowed=True),
        *_QWEN3_ATTENTION,
        _QWEN_WINDOWS,
    ),
    names=_DENSE,
)

GLM = Family(
    model_type="glm",
    architecture="GlmForCausalLM",
    rules=(
        *rules.model(hidden=4096, vocab=151552),
        *_dense(40, 13696),
        *rules.attention(kv_heads=2, length=131072, head_dim=128),
        Rope(partial=0.5, interleaved=True),
        Key("attention_bias", True, "attention.qkv_bias"),
        Key("rms_norm_eps", 1.5625e-7, "norm.eps"),
    ),
    names=TensorNames(
        branches={"attention": modules.SELF_ATTN, "mlp": in_module("mlp", modules.FUSED_MLP)}
    ),
)

PHI3 = Family(
    model_type="phi3",
    architecture="Phi3ForCausalLM",
    rules=(
        *rules.model(hidden=3072, vocab=32064),
        *_dense(32, 8192),
        *rules.attention(kv_heads=None, length=4096, windowed=True),
        Rope(partial=1.0, phi3=True),
        Windows(),
        Key("rms_norm_eps", 1e-5, "norm.eps"),
        Key("resid_pdrop", 0.0, "dropout"),
    ),
    names=TensorNames(
        branches={
            "attention": in_module("self_attn", modules.FUSED_ATTENTION),
            "mlp": in_module("mlp", modules.FUSED_MLP),
        }
    ),
    no_effect=(
        *("embd_pdrop", "attention_bias", "mlp_bias", "lm_head_bias"),
        *("full_attn_mod", "interpolate_factor"),
    ),
)

MIXTRAL = Family(
    model_type="mixtral",
    architecture="MixtralForCausalLM",
    rules=(
        *rules.model(hidden=4096, vocab=32000),
        rules.blocks(32, "attention", "moe"),
        *rules.attention(kv_heads=8, length=131072, windowed=True),
        Rope(theta=1e6),
        Windows(),
        *rules.experts("num_experts|num_local_experts", 8, 2, renormalize=True),
        Key("intermediate_size", 14336, "moe.expert.width"),
        BALANCE_LOSS,
        Key("router_jitter_noise", 0.0, "moe.router.jitter"),
        Key("rms_norm_eps", 1e-5, "norm.eps"),
        rules.MLP_ACTIVATION,
    ),
    names=TensorNames(
        branches={"attention": modules.SELF_ATTN, "moe": _MIXTRAL_EXPERTS},
        fused_experts=in_module("mlp", modules.ROUTER + modules.stacked_experts()),
    ),
)


def qwen_sparse_layers(settings: Settings, fields: Fields, count: int) -> list[str]:
    """Whether each block has experts or an MLP."""
    dense = settings.indices("mlp_only_layers", count)
    step, experts = settings.size("decoder_sparse_step", 1), fields["moe.experts"]
    return [
        "moe" if experts and i not in dense and (i + 1) % step == 0 else "mlp" for i in range(count)
    ]


def write_qwen_sparse_layers(fields: Fields) -> dict[str, Any]:
    return {
        "num_hidden_layers": len(fields["layers"][::2]),
        "mlp_only_layers": [i for i, name in enumerate(fields["layers"][1::2]) if name != "moe"],
        "decoder_sparse_step": 1,
    }


def _read_qwen_moe_layers(settings: Settings, fields: Fields) -> Fields:
    count = rules.block_count(settings, 24)
    return rules.interleaved_layers(
        ["attention"] * count, qwen_sparse_layers(settings, fields, count)
    )


QWEN3_MOE = Family(
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    rules=(
        *rules.model(hidden=2048, vocab=151936),
        *rules.attention(kv_heads=4, length=32768, windowed=True),
        *_QWEN3_ATTENTION,
        *rules.experts("num_local_experts|num_experts", 128, 8, renormalize="norm_topk_prob"),
        Custom(_read_qwen_moe_layers, write_qwen_sparse_layers),
        Windows(default=4096, switched=True),
        BALANCE_LOSS,
        Key("intermediate_size", 6144, "mlp.width"),
        Key("moe_intermediate_size", 768, "moe.expert.width"),
        rules.MLP_ACTIVATION,
    ),
    names=modules.block_names(),
)


def qwen_experts(width: int, shared: int) -> tuple[Rule, ...]:
    """Their widths and their activation. List it after the layers' rule."""
    return (
        BALANCE_LOSS,
        Key("moe_intermediate_size", width, "moe.expert.width"),
        Key("shared_expert_intermediate_size", shared, "moe.shared.width"),
        rules.SHARED_ACTIVATION,
        Custom(lambda settings, fields: {"moe.shared_gate": True}),
    )


QWEN2_MOE = Family(
    model_type="qwen2_moe",
    architecture="Qwen2MoeForCausalLM",
    rules=(
        *rules.model(hidden=2048, vocab=151936),
        *rules.attention(heads=16, kv_heads=16, length=32768, windowed=True),
        Rope(),
        Key("qkv_bias", True, "attention.qkv_bias"),
        Key("rms_norm_eps", 1e-6, "norm.eps"),
        *rules.experts("num_experts", 60, 4, renormalize="norm_topk_prob"),
        Custom(_read_qwen_moe_layers, write_qwen_sparse_layers),
        Windows(default=4096, switched=True, by_layer=lambda i, edge: i % 2 == 0 and i < edge),
        Key("intermediate_size", 5632, "mlp.width"),
        *qwen_experts(1408, 5632),
    ),
    names=modules.block_names(modules.QWEN_ROUTER_AND_SHARED),
)

_MISTRAL_RULES = (
    *rules.model(hidden=4096, vocab=32000),
    *_dense(32, 14336),
    *rules.attention(kv_heads=8, length=131072, windowed=True),
    Rope(),
    Key("rms_norm_eps", 1e-6, "norm.eps"),
)

MISTRAL = Family(
    model_type="mistral",
    architecture="MistralForCausalLM",
    # With `layer_types`, transformers takes it for a ministral.
    rules=(*_MISTRAL_RULES, Windows(default=4096, reads_types=True)),
    names=_DENSE,
)

MINISTRAL = Family(
    model_type="ministral",
    architecture="MinistralForCausalLM",
    rules=(
        *_MISTRAL_RULES,
        Windows(default=4096, by_layer=lambda block, edge: True, required=True),
    ),
    names=_DENSE,
)

PHIMOE = Family(
    model_type="phimoe",
    architecture="PhimoeForCausalLM",
    rules=(
        *rules.model(hidden=4096, vocab=32064),
        rules.blocks(32, "attention", "moe"),
        *rules.attention(kv_heads=8, length=131072, windowed=True),
        Rope(theta=1e6, phimoe=True),
        Windows(),
        rules.ATTENTION_BIAS,
        Key("lm_head_bias", False, "head_bias"),
        Key("num_local_experts", 16, "moe.experts"),
        rules.only("num_experts_per_tok", 2, what="in this family, another number than 2"),
        Key("intermediate_size", 6400, "moe.expert.width"),
        BALANCE_LOSS,
        Key("router_jitter_noise", 0.01, "moe.router.sparsemixer_eps"),
        Key("input_jitter_noise", 0.0, "moe.router.jitter"),
        Key("rms_norm_eps", 1e-5, "norm.eps"),
        rules.MLP_ACTIVATION,
    ),
    names=TensorNames(
        branches={"attention": modules.SELF_ATTN, "moe": _MIXTRAL_EXPERTS},
        fused_experts=in_module("mlp", linear("router", "router") + modules.stacked_experts()),
    ),
    fixed={"norm.type": "layer", "moe.router.score": "sparsemixer", "moe.router.top_k": 2},
    no_effect=("hidden_dropout", "expert_dropout"),
)


def _write_granite_scale(fields: Fields) -> dict[str, Any]:
    attention = fields.get("attention")
    return {"attention_multiplier": attention.score_scale} if attention else {}


_GRANITE_RULES = (
    *rules.model(hidden=4096, vocab=32000),
    *rules.attention(kv_heads=None, length=2048),
    rules.ATTENTION_BIAS,
    Custom(
        lambda settings, _: {"attention.scale": settings.number("attention_multiplier", 1.0)},
        _write_granite_scale,
    ),
    Key("embedding_multiplier", 1.0, "embedding_scale"),
    Divisor("logits_scaling", 1.0, "logit_scale"),
    Key(
        "residual_multiplier",
        1.0,
        *(f"{kind}.output_scale" for kind in ("attention", "mamba2", "mlp", "moe")),
    ),
    rules.MLP_ACTIVATION,
)

GRANITE_MOE_RULES = (
    *_GRANITE_RULES,
    *rules.experts("num_local_experts", 8, 2, renormalize=True),
    Key("intermediate_size", 11008, "moe.expert.width"),
)

GRANITE = Family(
    model_type="granite",
    architecture="GraniteForCausalLM",
    rules=(
        *_GRANITE_RULES,
        *_dense(32, 11008),
        Rope(),
        Key("mlp_bias", False, "mlp.bias"),
        Key("rms_norm_eps", 1e-6, "norm.eps"),
    ),
    names=_DENSE,
)

GRANITEMOE = Family(
    model_type="granitemoe",
    architecture="GraniteMoeForCausalLM",
    rules=(
        *GRANITE_MOE_RULES,
        rules.blocks(32, "attention", "moe"),
        BALANCE_LOSS,
        Rope(),
        Key("rms_norm_eps", 1e-6, "norm.eps"),
    ),
    names=TensorNames(
        branches={"attention": modules.SELF_ATTN, "moe": modules.granite_experts},
        fused_experts=modules.granite_fused_experts,
    ),
)

FAMILIES: tuple[Family, ...] = (LLAMA, QWEN2, QWEN3, GLM, PHI3, MIXTRAL, QWEN3_MOE, GRANITEMOE)
FAMILIES += (MISTRAL, MINISTRAL, GRANITE, QWEN2_MOE, PHIMOE)
