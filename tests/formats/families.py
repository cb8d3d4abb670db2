"""Tiny transformers models of every family, with unequal sizes and weights that matter."""

import json

import numpy as np
import torch
import transformers

TOKENS = np.random.default_rng(0).integers(0, 53, size=(2, 11)).astype(np.int32)

_BASE = {
    "hidden_size": 24,
    "vocab_size": 53,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_BLOCKS = {
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "intermediate_size": 20,
    "rms_norm_eps": 0.02,
    "max_position_embeddings": 64,
}
_MIXER = {
    "mamba_n_heads": 6,
    "mamba_n_groups": 2,
    "mamba_d_state": 5,
    "mamba_d_conv": 3,
    "mamba_chunk_size": 4,
    "mamba_proj_bias": True,
    "time_step_limit": (0.3, 1.1),
}
_GRANITE = {
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "attention_bias": True,
    "attention_multiplier": 0.7,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 7.0,
}
_PURE = {
    "num_hidden_layers": 2,
    "state_size": 5,
    "conv_kernel": 3,
    "use_bias": True,
    "layer_norm_epsilon": 0.02,
}


_LATENT = _BLOCKS | {
    "num_key_value_heads": 6,
    "q_lora_rank": 9,
    "kv_lora_rank": 7,
    "qk_nope_head_dim": 4,
    "qk_rope_head_dim": 6,
    "v_head_dim": 3,
    "attention_bias": True,
}
_GROUPED = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 12,
    "n_shared_experts": 2,
    "n_routed_experts": 12,
    "n_group": 3,
    "topk_group": 1,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 1.7,
}
_DELTA = _BLOCKS | {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "attention_bias": True,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 5,
    "linear_value_head_dim": 7,
    "linear_conv_kernel_dim": 3,
}
_QWEN_EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 12,
    "shared_expert_intermediate_size": 14,
}
_YARN = {
    "factor": 4.0,
    "original_max_position_embeddings": 16,
    "mscale": 1.3,
    "mscale_all_dim": 0.7,
}
_LONGROPE = {
    "short_factor": [1.1, 1.7, 2.3],
    "long_factor": [2.0, 4.0, 8.0],
    "original_max_position_embeddings": 16,
}


def _rope(kind="default", **keys):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 50.0, **keys}}


FAMILIES = {
    "llama": _BLOCKS
    | {"head_dim": 8, "attention_bias": True, "mlp_bias": True}
    | _rope(
        "llama3",
        factor=4.0,
        low_freq_factor=0.5,
        high_freq_factor=2.0,
        original_max_position_embeddings=16,
    ),
    "qwen2": _BLOCKS
    | {"tie_word_embeddings": True, "hidden_act": "gelu_pytorch_tanh"}
    | _rope("yarn", factor=4.0, original_max_position_embeddings=16),
    "qwen3": _BLOCKS | {"head_dim": 10, "attention_bias": True} | _rope("linear", factor=3.0),
    "glm": _BLOCKS | {"head_dim": 12} | _rope(),
    "phi3": _BLOCKS
    | {"num_attention_heads": 3, "num_key_value_heads": 1, "original_max_position_embeddings": 16}
    | _rope(
        "longrope",
        partial_rotary_factor=0.75,
        short_factor=[1.1, 1.7, 2.3],
        long_factor=[2.0, 4.0, 8.0],
    ),
    "mixtral": _BLOCKS | {"num_local_experts": 5, "num_experts_per_tok": 3} | _rope(),
    "qwen3_moe": _BLOCKS
    | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1], "head_dim": 8}
    | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
    | _rope("dynamic", factor=2.0),
    "granitemoe": _BLOCKS | _GRANITE | {"tie_word_embeddings": True} | _rope(),
    "granitemoehybrid": _BLOCKS
    | _GRANITE
    | _MIXER
    | {"layer_types": ["linear_attention", "full_attention"], "shared_intermediate_size": 14}
    | {"position_embedding_type": "rope"}
    | _rope(),
    "bamba": _BLOCKS
    | _MIXER
    | {"attn_layer_indices": [1], "num_attention_heads": 2, "num_key_value_heads": 1}
    | {"mlp_bias": True, "attention_bias": True}
    | _rope(),
    "falcon_h1": _BLOCKS
    | _MIXER
    | {"head_dim": 10, "mamba_d_ssm": 42, "mamba_rms_norm": True, "projectors_bias": True}
    | {"embedding_multiplier": 2.0, "lm_head_multiplier": 0.3, "key_multiplier": 0.8}
    | {"attention_in_multiplier": 1.2, "attention_out_multiplier": 0.7, "mlp_bias": True}
    | {"ssm_in_multiplier": 0.9, "ssm_out_multiplier": 1.3, "mlp_multipliers": [0.6, 1.4]}
    | {"ssm_multipliers": [0.5, 0.8, 1.2, 1.5, 0.7], "attention_bias": True}
    | _rope(),
    "jamba": _BLOCKS
    | {"num_hidden_layers": 3, "attn_layer_period": 3, "attn_layer_offset": 1}
    | {"expert_layer_period": 2, "expert_layer_offset": 0, "num_experts": 5}
    | {"mamba_d_state": 5, "mamba_d_conv": 3, "mamba_dt_rank": 7, "mamba_proj_bias": True},
    "mamba": _PURE | {"time_step_rank": 7, "expand": 3},
    "mamba2": _PURE
    | {"num_heads": 6, "head_dim": 8, "n_groups": 3, "chunk_size": 4}
    | {"time_step_limit": (0.3, float("inf"))},
    "nemotron_h": {"hybrid_override_pattern": "ME*-", "layer_norm_epsilon": 0.02}
    | {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 10, "intermediate_size": 20}
    | {"mamba_num_heads": 6, "mamba_head_dim": 7, "n_groups": 2, "ssm_state_size": 5}
    | {"chunk_size": 4, "use_bias": True, "mlp_bias": True, "moe_intermediate_size": 12}
    | {"n_routed_experts": 9, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 4}
    | {"moe_shared_expert_intermediate_size": 18, "routed_scaling_factor": 2.5},
    "falcon_mamba": _PURE | {"time_step_rank": 7, "mixer_rms_eps": 0.1},
    "mistral": _BLOCKS | {"head_dim": 10, "sliding_window": 4} | _rope(),
    "ministral": _BLOCKS
    | {"head_dim": 10, "sliding_window": 3, "layer_types": ["full_attention", "sliding_attention"]}
    | _rope(),
    "granite": _BLOCKS
    | {k: x for k, x in _GRANITE.items() if "experts" not in k}
    | {"mlp_bias": True}
    | _rope(),
    "qwen2_moe": _BLOCKS
    | _QWEN_EXPERTS
    | {"mlp_only_layers": [1], "use_sliding_window": True, "sliding_window": 5}
    | _rope(),
    "phimoe": _BLOCKS
    | {"num_attention_heads": 4, "num_local_experts": 5, "router_jitter_noise": 0.3}
    | {"attention_bias": True, "lm_head_bias": True, "sliding_window": 6}
    | _rope("longrope", **_LONGROPE, short_mscale=1.2, long_mscale=1.4),
    "qwen3_next": _DELTA | _QWEN_EXPERTS | {"mlp_only_layers": [0]} | _rope(),
    "qwen3_5": _DELTA | _rope(mrope_section=[1, 1, 0], mrope_interleaved=True),
    "qwen3_5_moe": {k: x for k, x in _DELTA.items() if k != "intermediate_size"}
    | _QWEN_EXPERTS
    | _rope(mrope_section=[1, 1, 0]),
    "deepseek_v2": _LATENT
    | _GROUPED
    | {
        "q_lora_rank": None,
        "kv_lora_rank": 8,
        "topk_method": "group_limited_greedy",
        "mlp_bias": True,
    }
    | _rope("yarn", **_YARN),
    "deepseek_v3": _LATENT | _GROUPED | {"v_head_dim": 13} | _rope("yarn", **_YARN),
    "glm4_moe": _BLOCKS
    | _GROUPED
    | {"head_dim": 12, "attention_bias": True, "use_qk_norm": True}
    | _rope(),
    "minicpm3": _LATENT | {"scale_emb": 3, "dim_model_base": 10} | _rope("longrope", **_LONGROPE),
}


def their_config(family, **keys):
    name = family + "_text" * family.startswith("qwen3_5")
    return transformers.AutoConfig.for_model(name, **keys)


def build(family, **changes):
    """A transformers model whose norms, biases and routers all differ from their defaults."""
    keys = json.loads(json.dumps(_BASE | FAMILIES[family] | changes))
    model = transformers.AutoModelForCausalLM.from_config(their_config(family, **keys))
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.state_dict().items():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim == 1 and name.endswith(("weight", ".D")):
            weight.copy_(1 + 0.3 * noise)
        else:
            weight.copy_(noise * (0.5 if weight.ndim == 1 else max(weight.shape[-1], 1) ** -0.5))
    return model.eval()


def logits(model, tokens=TOKENS):
    """Of a transformers model, or of the bridge's."""
    with torch.no_grad():
        return model(torch.from_numpy(tokens).long()).logits.numpy()


def load_strictly(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval()


def edit_config(folder, *, drop=(), **changes):
    path = folder / "config.json"
    keys = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(keys | changes))
