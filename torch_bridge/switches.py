"""The fused operators' names, switches and defaults. Commands read this before torch loads."""

import numbers
from collections.abc import Iterable

from jaxmodel.config import ModelConfig
from jaxmodel.support.errors import InputError, require, suggestion

KERNELS = {
    "rms_norm": "npu_rms_norm",
    "add_rms_norm": "npu_add_rms_norm",
    "rotary": "npu_rotary_mul",
    "swiglu": "npu_swiglu",
    "gelu": "npu_gelu",
    "prefill_attention": "npu_fusion_attention",
    "decode_attention": "npu_fused_infer_attention_score",
    "write_cache": "npu_scatter_nd_update_",
    "gating": "npu_moe_gating_top_k_softmax",
    "permute": "npu_moe_token_permute",
    "unpermute": "npu_moe_token_unpermute",
    "grouped_matmul": "npu_grouped_matmul",
    "int8_matmul": "npu_weight_quant_batchmatmul",
    "int8_grouped_matmul": "npu_grouped_matmul",
    "sigmoid_top_k": "npu_moe_gating_top_k",
    "latent_attention": "npu_fused_infer_attention_score_v2",
    "delta_scan": "npu_chunk_gated_delta_rule",
    "delta_step": "triton_delta_step",
    "causal_conv": "triton_causal_conv",
    "conv_step": "triton_conv_step",
    "mamba2_scan": "triton_mamba2_scan",
    "mamba2_step": "triton_mamba2_step",
    "mamba1_scan": "triton_mamba1_scan",
    "mamba1_step": "triton_mamba1_step",
    "gated_rms_norm": "triton_gated_rms_norm",
}
"""Each operator that can be fused, and its kernel: torch_npu's, or our own in Triton."""

TRITON_PREFIX = "triton_"

PLAIN_VARIABLE = "TORCH_BRIDGE_PLAIN_OPS"

QUANTIZATIONS = ("int8",)

PREFILL_CHUNK = 2048
"""Long enough that each expert gets many rows for one reading of its weights."""

SERVING_CHUNK = 512
"""Shorter, since every running reply waits while a chunk is read."""

SLOTS, SLOT_LENGTH = 8, 4096


def count(name: str, value: int) -> int:
    """One of an engine's sizes, checked."""
    is_count = isinstance(value, numbers.Integral) and value > 0
    require(is_count, f"{name} must be a whole number above 0, not {value!r}")
    return int(value)


def slot_length(config: ModelConfig, wanted: int | None, name: str = "max_length") -> int:
    """How many tokens an engine's slots hold, checked and with its default."""
    limit = config.max_length
    if wanted is None:
        return min(SLOT_LENGTH, limit or SLOT_LENGTH)
    wanted = count(name, wanted)
    require(wanted <= (limit or wanted), f"{name} must be at most the model's limit of {limit}")
    return wanted


def parse_plain(names: str | Iterable[str], source: str) -> frozenset[str]:
    """The operators that a switch names. `source` is what an error calls the switch."""
    if isinstance(names, str):
        names = names.replace(",", " ").split()
    chosen = frozenset(names)
    for name in sorted(chosen - {*KERNELS, "all"}):
        raise InputError(f"{source}: {name!r} is not an operator; {suggestion(name, KERNELS)}")
    return frozenset(KERNELS) if "all" in chosen else chosen
