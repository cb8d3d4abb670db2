"""What a tensor's key says: its usual spelling, its layer, and the axis that shards it.

Both checkpoint formats are read into, and written from, the same "merged" tensors: layers and
experts have global numbers, no norm is fused into a linear layer, and each tensor is the
concatenation of its ranks' shards.
"""

import re
from collections.abc import Iterable

EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
FINAL_NORM = "decoder.final_layernorm."
LAYER = re.compile(r"decoder\.layers\.(-?[0-9]{1,9})\.(.+)")
MTP_BLOCK = re.compile(r"mtp\.layers\.([0-9]{1,9})\.(.+)")
EXPERT = re.compile(r"(.+\.experts\.)local_experts\.([0-9]{1,9})\.linear_fc([12])\.weight")

# Each norm as a module, and the linear layer into which Transformer Engine fuses it.
FUSED_NORMS = (
    ("norm.", "mixer.in_proj."),
    ("input_layernorm.", "self_attention.linear_qkv."),
    ("input_layernorm.", "self_attention.in_proj."),
    ("self_attention.q_layernorm.", "self_attention.linear_q_up_proj."),
    ("self_attention.kv_layernorm.", "self_attention.linear_kv_up_proj."),
    ("pre_mlp_layernorm.", "mlp.linear_fc1."),
)
LATER_NAMES = {"mixer.conv1d.": "mixer.conv1d_", ".transformer_layer.": ".mtp_model_layer."}
"""What Megatron's later releases have renamed."""

_ALIASES = (
    {f"{linear}layer_norm_": norm for norm, linear in FUSED_NORMS}
    | {later: usual for usual, later in LATER_NAMES.items()}
    | {"decoder.final_norm.": FINAL_NORM}
)
_SHARDED_ROWS = re.compile(
    r"(word_embeddings|output_layer|linear_qkv|linear_fc1|in_proj(_qkvz|_ba)?|conv1d|mixer\.norm"
    r"|\.[qkv]_proj|linear_(q|kv)(_up|_down)?_proj|linear_(qk_nope|qk_rope|kv_nope|v)|eh_proj)"
    r"\.(weight|bias)$|(mixer|self_attention)\.(A_log|D|dt_bias)$"
)
_SHARDED_COLUMNS = re.compile(r"(linear_proj|linear_fc2|out_proj)\.weight$")


def sharded_axis(key: str) -> int | None:
    """The axis that tensor parallelism shards, or None where every rank has a copy.

    The projections into a latent may be copies too; see `names.latent_rows`.
    """
    return 0 if _SHARDED_ROWS.search(key) else 1 if _SHARDED_COLUMNS.search(key) else None


def canonical_key(key: str) -> str | None:
    """The usual name of a key that has aliases, or None if it is not a weight."""
    layer = LAYER.fullmatch(key)
    # MindSpeed's converter leaves earlier stages' layers behind under negative numbers.
    if "_extra_state" in key or (layer and layer[1].startswith("-")):
        return None
    for other, usual in _ALIASES.items():
        key = key.replace(other, usual)
    # With multi-token prediction, MindSpeed moves the final norm out of the decoder.
    return f"decoder.{key}" if key.startswith("final_layernorm.") else key


def layer_numbers(keys: Iterable[str]) -> list[int]:
    """The layers that have weights, in order. A no-op layer leaves a gap."""
    return sorted({int(layer[1]) for key in keys if (layer := LAYER.fullmatch(key))})


def mtp_blocks(keys: Iterable[str]) -> int:
    """How many blocks of multi-token prediction have weights."""
    return len({block[1] for key in keys if (block := MTP_BLOCK.fullmatch(key))})


def renumbered(key: str, numbers: dict[int, int]) -> str:
    layer = LAYER.fullmatch(key)
    return f"decoder.layers.{numbers[int(layer[1])]}.{layer[2]}" if layer else key


def expert_key(prefix: str, expert: int, matrix: int | str) -> str:
    return f"{prefix}local_experts.{expert}.linear_fc{matrix}.weight"
