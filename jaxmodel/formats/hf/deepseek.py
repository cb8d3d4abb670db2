"""The families with DeepSeek's latent attention, its experts, or both."""

import math
from typing import Any

from jaxmodel.config import AttentionConfig
from jaxmodel.formats.hf import modules, rules
from jaxmodel.formats.hf.family import Family, Fields, MTPNames, Rule, TensorNames
from jaxmodel.formats.hf.rope import Rope
from jaxmodel.formats.hf.rules import Custom, Key
from jaxmodel.formats.namemap import Link, linear, norm, under
from jaxmodel.formats.settings import Settings
from jaxmodel.support.errors import require

_MTP = MTPNames(final_norm="shared_head.norm", copies=("embed_tokens", "shared_head.head"))
_NO_EFFECT = ("pretraining_tp", "head_dim", "qk_head_dim", "ep_size")


def _latent_names(attention: AttentionConfig) -> list[Link]:
    assert attention.latent
    links = [
        *linear("q_a_proj", "q_down"),
        *norm("q_a_layernorm", "q_norm"),
        *linear("q_b_proj" if attention.latent.q_rank else "q_proj", "q_proj"),
        *linear("kv_a_proj_with_mqa", "kv_down", "k_rope"),
        *norm("kv_a_layernorm", "kv_norm"),
        *linear("kv_b_proj", "k_proj", "v_proj", blocks=attention.heads),
        *linear("o_proj", "out_proj"),
    ]
    return under("", "self_attn.", links)


def _latent_attention(
    *, heads: int, length: int, ranks: tuple[int, int], widths: tuple[int, int, int | None]
) -> tuple[Rule, ...]:
    """`ranks` are the defaults for q and kv, and `widths` for plain, rotary and value channels."""

    def read(settings: Settings, fields: Fields) -> Fields:
        count = fields["attention.heads"]
        settings.only("num_key_value_heads", count, what="in latent attention, sharing keys")
        shared = settings.size("qk_rope_head_dim", widths[1])
        return {
            "attention.head_dim": settings.size("qk_nope_head_dim", widths[0]) + shared,
            "attention.latent.rope_dim": shared,
            "attention.latent.value_dim": settings.size(
                "v_head_dim", widths[2] or fields["hidden_size"] // count
            ),
        }

    def write(fields: Fields) -> dict[str, Any]:
        latent = fields.get("attention.latent")
        require(latent, "it has only latent attention")
        return {
            "num_key_value_heads": fields["attention.heads"],
            "q_lora_rank": fields["attention.latent.q_rank"],
            "qk_nope_head_dim": fields["attention.head_dim"] - fields["attention.latent.rope_dim"],
            "qk_rope_head_dim": fields["attention.latent.rope_dim"],
            "v_head_dim": fields["attention.latent.value_dim"],
        }

    return (
        Key("num_attention_heads", heads, "attention.heads"),
        Custom(read, write),
        rules.Nullable("q_lora_rank", ranks[0], "attention.latent.q_rank"),
        Key("kv_lora_rank", ranks[1], "attention.latent.kv_rank"),
        Key("attention_dropout", 0.0, "attention.dropout"),
        rules.Length("max_position_embeddings", length, "max_length"),
        rules.ATTENTION_BIAS,
    )


def _experts(*, blocks: int, dense: int, width: int, shared: int, scale: float) -> tuple[Rule, ...]:
    """Experts after some `dense` blocks, and a shared MLP as wide as `shared` of them."""

    def read(settings: Settings, fields: Fields) -> Fields:
        count = rules.block_count(settings, blocks)
        first = settings.size("first_k_dense_replace", dense, low=0)
        seconds = ["mlp" if block < first else "moe" for block in range(count)]
        read = rules.interleaved_layers(["attention"] * count, seconds)
        # transformers has no balance loss here. These two keys are those of DeepSeek's own code.
        read["moe.router.balance_weight"] = settings.number("aux_loss_alpha", 0, zero=True)
        read["moe.router.balance"] = (
            "seq_aux_loss" if settings.flag("seq_aux", True) else "aux_loss"
        )
        times = settings.size("n_shared_experts", shared, low=0)
        mlp = {"activation": fields["mlp.activation"], "bias": fields.get("mlp.bias", False)}
        return read | {
            "moe.shared": mlp | {"width": times * fields["moe.expert.width"]} if times else None
        }

    def write(fields: Fields) -> dict[str, Any]:
        seconds = fields["layers"][1::2]
        keys = {"num_hidden_layers": len(seconds), "first_k_dense_replace": seconds.count("mlp")}
        if moe := fields.get("moe"):
            keys["n_shared_experts"] = (
                max(moe.shared.width // moe.expert.width, 1) if moe.shared else 1
            )
            if moe.router.balance_weight:
                keys["aux_loss_alpha"] = moe.router.balance_weight
                keys["seq_aux"] = moe.router.balance == "seq_aux_loss"
        return keys

    return (
        rules.MLP_ACTIVATION,
        Key("moe_intermediate_size", width, "moe.expert.width"),
        Key("routed_scaling_factor", scale, "moe.router.scale"),
        rules.only("moe_layer_freq", 1, what="a dense block among those with experts"),
        Custom(read, write),
    )


def _multi_token(dense: int) -> Rule:
    """Its blocks go on from the model's own, so `first_k_dense_replace` counts them too."""
    common = rules.multi_token(1)

    def read(settings: Settings, fields: Fields) -> Fields:
        read = common.read(settings, fields)
        first = settings.size("first_k_dense_replace", dense, low=0)
        return read and read | {"mtp.pattern": "*-" if len(fields["layers"]) // 2 < first else "*E"}

    def write(fields: Fields) -> dict[str, Any]:
        keys, mtp = common.write(fields), fields["mtp"]
        if mtp and "moe" not in fields:
            keys["first_k_dense_replace"] = len(fields["layers"]) // 2 + mtp.blocks
        return keys

    return Custom(read, write)


def _sigmoid_router(experts: int, groups: tuple[int, int]) -> tuple[Rule, ...]:
    return (
        Key("num_local_experts|n_routed_experts", experts, "moe.experts"),
        Key("num_experts_per_tok", 8, "moe.router.top_k"),
        Key("norm_topk_prob", True, "moe.router.normalize"),
        rules.expert_groups(best=2, default=groups),
        rules.only("scoring_func", "sigmoid", what="in this family, another score than sigmoid"),
        rules.only("topk_method", "noaux_tc", what="in this family, another way to choose"),
        rules.always(scoring_func="sigmoid", topk_method="noaux_tc"),  # vLLM reads these.
    )


_SIGMOID = {"moe.router.score": "sigmoid", "moe.router.expert_bias": True}
_BEST_ONE = rules.expert_groups(best=1)


def _read_v2_router(settings: Settings, fields: Fields) -> Fields:
    settings.only("scoring_func", "softmax", what="in this family, another score than softmax")
    settings.ignore("n_group", "topk_group")
    if settings.flag("norm_topk_prob", False):
        settings.notes.append("norm_topk_prob has no effect: transformers' deepseek_v2 ignores it")
    method = settings.choice("topk_method", ("greedy", "group_limited_greedy"), "greedy")
    read = {} if method == "greedy" else _BEST_ONE.read(settings, fields)
    top_k = settings.size("num_experts_per_tok", None if "moe" in fields["layers"] else 1)
    return read | {"moe.router.top_k": top_k}


def _write_v2_router(fields: Fields) -> dict[str, Any]:
    keys = _BEST_ONE.write(fields) | {"num_experts_per_tok": fields.get("moe.router.top_k", 1)}
    limited = keys["n_group"] != keys["topk_group"]
    return keys | {"topk_method": "group_limited_greedy" if limited else "greedy"}


DEEPSEEK_V2 = Family(
    model_type="deepseek_v2",
    architecture="DeepseekV2ForCausalLM",
    rules=(
        *rules.model(hidden=4096, vocab=102400),
        *_latent_attention(heads=32, length=2048, ranks=(1536, 512), widths=(128, 64, 128)),
        rules.HEADS_DIVIDE_HIDDEN,
        Rope(interleaved=True),
        Key("rms_norm_eps", 1e-6, "norm.eps"),
        Key("intermediate_size", 11008, "mlp.width"),
        Key("mlp_bias", False, "mlp.bias"),
        Key("num_experts|n_routed_experts", 64, "moe.experts"),
        *_experts(blocks=32, dense=0, width=1407, shared=2, scale=1.0),
        Custom(_read_v2_router, _write_v2_router),
    ),
    names=modules.block_names(modules.BIASED_ROUTER_AND_SHARED, attention=_latent_names),
    fixed={"moe.router.score": "pre_softmax", "moe.router.normalize": False},
    no_effect=_NO_EFFECT,
)

DEEPSEEK_V3 = Family(
    model_type="deepseek_v3",
    architecture="DeepseekV3ForCausalLM",
    rules=(
        *rules.model(hidden=7168, vocab=129280),
        *_latent_attention(heads=128, length=4096, ranks=(1536, 512), widths=(128, 64, 128)),
        Rope(interleaved="rope_interleave"),
        Key("rms_norm_eps", 1e-6, "norm.eps"),
        Key("intermediate_size", 18432, "mlp.width"),
        *_experts(blocks=61, dense=3, width=2048, shared=1, scale=2.5),
        *_sigmoid_router(256, groups=(8, 4)),
        _multi_token(dense=3),
    ),
    names=modules.block_names(modules.BIASED_ROUTER_AND_SHARED, _MTP, attention=_latent_names),
    fixed=_SIGMOID,
    no_effect=_NO_EFFECT,
)


def _read_qk_norm(settings: Settings, fields: Fields) -> Fields:
    return (
        {"attention.qk_norm.eps": fields["norm.eps"]} if settings.flag("use_qk_norm", False) else {}
    )


GLM4_MOE = Family(
    model_type="glm4_moe",
    architecture="Glm4MoeForCausalLM",
    rules=(
        *rules.model(hidden=4096, vocab=151552),
        *rules.attention(heads=96, kv_heads=8, length=131072),
        Rope(partial=0.5),
        Key("attention_bias", False, "attention.qkv_bias"),
        Key("rms_norm_eps", 1e-5, "norm.eps"),
        Custom(
            _read_qk_norm, lambda fields: {"use_qk_norm": bool(fields.get("attention.qk_norm"))}
        ),
        Key("intermediate_size", 10944, "mlp.width"),
        *_experts(blocks=46, dense=1, width=1408, shared=1, scale=1.0),
        *_sigmoid_router(128, groups=(1, 1)),
        _multi_token(dense=1),
    ),
    names=modules.block_names(modules.BIASED_ROUTER_AND_SHARED, _MTP),
    fixed=_SIGMOID,
)


def _read_minicpm_scales(settings: Settings, fields: Fields) -> Fields:
    """Null switches each of these off."""
    root, hidden = math.sqrt(len(fields["layers"]) // 2), fields["hidden_size"]
    depth = settings.number("scale_depth", root if "scale_depth" in settings else 1.4)
    base = settings.size("dim_model_base", hidden if "dim_model_base" in settings else 256)
    scales = dict.fromkeys(("attention.output_scale", "mlp.output_scale"), depth / root)
    return scales | {"logit_scale": base / hidden}


def _write_minicpm_scales(fields: Fields) -> dict[str, Any]:
    depth = fields.get("mlp.output_scale", 1.0) * math.sqrt(len(fields["layers"]) // 2)
    base = round(fields["logit_scale"] * fields["hidden_size"])
    return {"scale_depth": float(f"{depth:.14g}"), "dim_model_base": base}


MINICPM3 = Family(
    model_type="minicpm3",
    architecture="MiniCPM3ForCausalLM",
    rules=(
        *rules.model(hidden=2560, vocab=73448, tied=True, std=0.1),
        rules.blocks(62, "attention", "mlp"),
        *_latent_attention(heads=40, length=32768, ranks=(768, 256), widths=(64, 32, None)),
        rules.HEADS_DIVIDE_HIDDEN,
        Rope(),
        Key("rms_norm_eps", 1e-5, "norm.eps"),
        Key("intermediate_size", 6400, "mlp.width"),
        Key("mlp_bias", False, "mlp.bias"),
        rules.MLP_ACTIVATION,
        Key("scale_emb", 12.0, "embedding_scale"),
        Custom(_read_minicpm_scales, _write_minicpm_scales),
    ),
    names=TensorNames(
        branches={"attention": _latent_names, "mlp": modules.in_module("mlp", modules.mlp())}
    ),
    no_effect=_NO_EFFECT,
)

FAMILIES = (DEEPSEEK_V2, DEEPSEEK_V3, GLM4_MOE, MINICPM3)
