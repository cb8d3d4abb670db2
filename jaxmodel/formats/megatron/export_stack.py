"""The order of the layers, the spec and multi-token prediction as flags."""

import re
from collections.abc import Sequence

from jaxmodel.config import AttentionConfig, LayerConfig, ModelConfig
from jaxmodel.config.patterns import SYMBOL_OF
from jaxmodel.formats.megatron.export_attention import FlagValues, window_flags
from jaxmodel.formats.megatron.model import branches_of
from jaxmodel.formats.megatron.stacks import MAMBA_SPECS, Trainer, mindspeed_spec


def stack_flags(config: ModelConfig, values: FlagValues, trainer: Trainer) -> FlagValues:
    """A GPT stack where the layers pair up, and else a Mamba stack. `values` has the branches."""
    pattern, block = _symbols(config.stack), _symbols(config.mtp_stack)
    paired = re.fullmatch(r"([*G][-E])+", pattern) and block in ("", pattern[-2:])
    flags: FlagValues = {}
    if config.mtp:
        flags = {
            "mtp_num_layers": config.mtp.depth,
            "mtp_loss_scaling_factor": config.mtp.loss_weight,
            "mtp_use_repeated_layer": config.mtp.shared,
            "mtp_detach_heads": config.mtp.detach,
            "mtp_after_norm": config.mtp.after_norm and trainer == "mindspeed",
        }
    mixers = config.stack[::2] if paired else config.stack
    flags |= {"num_layers": len(mixers)} | window_flags(_windows(config, mixers), trainer)
    if not paired:
        depths = f"/{block}" * flags.get("mtp_num_layers", 0)
        return flags | {"spec": MAMBA_SPECS[trainer], "hybrid_override_pattern": pattern + depths}
    deltas = [int(symbol == "G") for symbol in pattern[::2]]
    sparse = [int(symbol == "E") for symbol in pattern[1::2]]
    flags["moe_layer_freq"] = sparse if len(set(sparse)) > 1 else 1
    if trainer == "mindspeed":
        return flags | _mindspeed_gpt(config, values, deltas, sparse)
    if any(deltas):
        flags["experimental_attention_variant"] = "gated_delta_net"
        flags["linear_attention_freq"] = deltas
    return flags


def _symbols(stack: Sequence[LayerConfig]) -> str:
    return "".join(SYMBOL_OF[layer.name] for layer in stack)


def _windows(config: ModelConfig, layers: Sequence[LayerConfig]) -> list[int | None]:
    """A layer without attention gets the window of the last that has it, as MTP's does."""
    attentions = [*config.branches(AttentionConfig)] or branches_of(config, AttentionConfig)
    other = attentions[-1].window if attentions else None
    branches = (layer.branches[0] for layer in layers)
    return [b.window if isinstance(b, AttentionConfig) else other for b in branches]


def _mindspeed_gpt(
    config: ModelConfig, values: FlagValues, deltas: list[int], sparse: list[int]
) -> FlagValues:
    flags: FlagValues = {}
    if values.get("multi_latent_attention"):
        module = "deepseek_spec"
    elif any(deltas) or any(b.gate for b in branches_of(config, AttentionConfig)):
        module, interval = "qwen3_next_spec", [*deltas, 0].index(0) + 1
        flags = {"full_attention_interval": interval, "no_enable_linear_qkv": True}
    elif values.get("add_dense_bias"):
        module = "phi35_moe_spec"
    elif config.mtp:  # The spec shows that this is MindSpeed's multi-token prediction.
        module = "qwen3_spec"
    else:
        return {}
    # Under a spec, only this flag mixes dense layers with experts.
    if len(set(sparse)) > 1 and sparse == sorted(sparse):
        flags |= {"moe_layer_freq": 1, "first_k_dense_replace": sparse.index(1)}
    return flags | {"spec": mindspeed_spec(module)}
