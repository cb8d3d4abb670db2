"""The settings of a loaded model that a launch script would change only because it lacks a flag."""

import fnmatch

from jaxmodel.config import ModelConfig
from jaxmodel.config.compare import Difference, differences
from jaxmodel.formats.megatron.flags import Flags

_ORIGINAL = "rope_scaling_original_max_position_embeddings"
_INTERPOLATION = "rotary_seq_len_interpolation_factor dynamic_factor rotary_scaling_factor"
_GATES = "moe_router_score_function moe_router_pre_softmax"
_GROUPS = "moe_router_num_groups moe_router_group_topk"

# The flags that control each setting that can differ while the weights keep their shapes.
FLAGS_OF = {
    "*norm?eps": "norm_epsilon",
    "*norm.type": "normalization",
    "*norm.zero_centered": "apply_layernorm_1p add_rmsnorm_offset",
    "*.activation": "swiglu squared_relu",
    "embedding_scale": "embedding_multiplier_scale scale_emb",
    "logit_scale": "output_multiplier_scale dim_model_base",
    "*.output_scale": "scale_depth",
    "attention.window": "sliding_window window_size window_attn_skip_freq",
    "attention.scale": "softmax_scale rope_scaling_mscale_all_dim mscale_all_dim",
    "*.latent.q_scale": "enable_mla_scale_q_lora",
    "*.latent.kv_scale": "enable_mla_scale_kv_lora",
    "rope_length": "seq_length",
    "*.rope": "position_embedding_type use_rotary_position_embeddings",
    "*.rope.base": "rotary_base",
    "*.rope.width": "rotary_percent partial_rotary_factor",
    "*.rope.interleaved": "rotary_interleaved use_glm_rope multi_latent_attention",
    "*.scaling": f"rope_scaling_type use_rope_scaling rope_type {_INTERPOLATION}",
    "*.scaling.factor": f"rope_scaling_factor {_ORIGINAL} {_INTERPOLATION}",
    "*.scaling.original_length": f"original_max_position_embeddings {_ORIGINAL} dynamic_factor",
    "*.scaling.low_freq_factor": "low_freq_factor",
    "*.scaling.high_freq_factor": "high_freq_factor",
    "*.scaling.beta_fast": "beta_fast rope_scaling_beta_fast",
    "*.scaling.beta_slow": "beta_slow rope_scaling_beta_slow",
    "*.scaling.magnitude": "rope_scaling_mscale rope_scaling_mscale_all_dim mscale mscale_all_dim",
    "*.scaling.long_factors": "long_factor",
    "*.scaling.short_factors": "short_factor",
    "*.scaling.long_magnitude": "long_mscale",
    "*.scaling.short_magnitude": "short_mscale",
    "mamba2.dt_limit": "spec",
    "mamba2.norm_group_size": "mamba_norm_groups use_fused_rmsnorm",
    "*.router.top_k": "moe_router_topk",
    "*.router.score": f"{_GATES} {_GROUPS}",
    "*.router.normalize": f"norm_topk_prob {_GATES} {_GROUPS}",
    "*.router.scale": "moe_router_topk_scaling_factor",
    "*.router.groups": _GROUPS,
    "*.router.top_groups": _GROUPS,
    "*.router.group_best": f"moe_router_load_balancing_type moe_router_topk {_GROUPS}",
}
# Token dropping is a training choice, so a launch may leave it out.
_CAPACITY = (".capacity_factor", ".drop_policy", ".micro_batch")
# These balancing types also choose the scores and gates.
_ROUTERS = (
    *("sinkhorn", "softmax_topk", "sparsemixer_topk"),
    *("pai_megatron_aux_loss", "group_limited_greedy"),
)
_GELUS = ("gelu", "gelu_tanh")


def omitted(flags: Flags, loaded: ModelConfig, wanted: ModelConfig) -> list[Difference]:
    """The differences from `loaded` that no flag on the command line asks for."""
    return [found for found in differences(loaded, wanted) if not _is_intended(flags, found)]


def _is_intended(flags: Flags, found: Difference) -> bool:
    setting = found.setting
    if setting.endswith(_CAPACITY) or setting == "mtp":  # Neither need be trained further.
        return True
    if found.ours in _GELUS and found.theirs in _GELUS:  # Upstream picks one by its fusion.
        return True
    if setting.endswith((".score", ".normalize", ".sparsemixer_eps")) and (
        flags.moe_router_load_balancing_type in _ROUTERS
    ):
        return True
    rows = (keys for glob, keys in FLAGS_OF.items() if fnmatch.fnmatchcase(setting, glob))
    return any(flags.given(*keys.split()) for keys in rows)
