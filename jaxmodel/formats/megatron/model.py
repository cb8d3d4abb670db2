"""The model flags as a `ModelConfig`."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from jaxmodel.config import (
    AttentionConfig,
    InitConfig,
    LayerConfig,
    MLPConfig,
    ModelConfig,
    MTPConfig,
    NormConfig,
)
from jaxmodel.config.branches import BranchConfig
from jaxmodel.config.branches.mlp import Activation
from jaxmodel.config.model import SomeBranch
from jaxmodel.config.patterns import SYMBOLS
from jaxmodel.formats.megatron.attention import read_attention, read_windows
from jaxmodel.formats.megatron.flags import Flags, errors_as_flags
from jaxmodel.formats.megatron.mixers import read_delta, read_mamba2
from jaxmodel.formats.megatron.moe import read_moe
from jaxmodel.formats.megatron.mtp import read_mtp
from jaxmodel.formats.megatron.rope import position_type
from jaxmodel.formats.megatron.stacks import Trainer, is_gpt_stack, layer_symbols
from jaxmodel.formats.megatron.vocabulary import padded_size
from jaxmodel.support.errors import require

__all__ = ["Trainer", "branches_of", "model_config", "read_model"]


def model_config(flags: Sequence[str]) -> ModelConfig:
    """The model that these command-line arguments describe. Other flags may be among them."""
    return read_model(Flags(flags))


def branches_of(config: ModelConfig, kind: type[SomeBranch]) -> list[SomeBranch]:
    """The distinct branches of one kind, those of multi-token prediction among them."""
    return [branch for branch in config.distinct_branches if isinstance(branch, kind)]


def read_model(flags: Flags, *, vocab_size: int | None = None) -> ModelConfig:
    """The model of these flags. A checkpoint knows its `vocab_size` from the embedding."""
    hidden = flags.needed("hidden_size", "the model")
    layers, skipped = layer_symbols(flags), set(flags.noop_layers or ())
    require(
        skipped < set(range(len(layers))),
        f"--noop-layers must name some, and not all, of the layers 0 to {len(layers) - 1}",
    )
    kept = {index: symbols for index, symbols in enumerate(layers) if index not in skipped}
    mtp = read_mtp(flags, layers)
    rms = flags.normalization == "RMSNorm"
    norm = NormConfig(
        type="rms" if rms else "layer",
        eps=flags.norm_epsilon,
        zero_centered=flags.apply_layernorm_1p or (rms and flags.add_rmsnorm_offset),
    )
    branches = _branches(flags, "".join(kept.values()) + (mtp.pattern if mtp else ""), hidden, norm)
    learned = position_type(flags) == "learned_absolute"
    if learned:
        flags.needed("max_position_embeddings", "--position-embedding-type learned_absolute")
    windows = read_windows(flags, len(layers)) if "*" in branches else []
    return ModelConfig(
        **_stack(kept, branches, windows, mtp),
        **_scales(flags, hidden, learned=learned, mtp=bool(mtp)),
        hidden_size=hidden,
        vocab_size=vocab_size or padded_size(flags),
        norm=norm,
        tied_head=not flags.untie_embeddings_and_output_weights,
        head_bias=flags.add_output_layer_bias,
        max_length=flags.max_position_embeddings,
        learned_positions=learned,
        rope_length=flags.seq_length if _follows_length(branches.values()) else None,
        mtp=mtp,
        dropout=flags.hidden_dropout,
        residual_fp32=flags.fp32_residual_connection,
        init=InitConfig(std=flags.init_method_std),
    )


def _branches(flags: Flags, symbols: str, hidden: int, norm: NormConfig) -> dict[str, BranchConfig]:
    """The branch that each of these symbols stands for."""
    branches: dict[str, BranchConfig] = {}
    if "M" in symbols:
        branches["M"] = read_mamba2(flags, hidden)
    if "G" in symbols:
        branches["G"] = read_delta(flags, norm)
    if "*" in symbols:
        branches["*"] = read_attention(flags, hidden, norm)
    if "-" in symbols:
        branches["-"] = _mlp(flags, hidden)
    if "E" in symbols:
        width = flags.moe_intermediate_size or flags.moe_ffn_hidden_size
        branches["E"] = read_moe(flags, _mlp(flags, hidden, width))
    if not flags.scale_depth:
        return branches
    require(
        is_gpt_stack(flags) and flags.disable_bias_linear,
        "--scale-depth needs the GPT stack and --disable-bias-linear, since MindSpeed scales "
        "neither Mamba layers nor biases",
    )
    scale = flags.scale_depth / math.sqrt(flags.num_layers)
    return {symbol: branch.replace(output_scale=scale) for symbol, branch in branches.items()}


def _follows_length(branches: Iterable[BranchConfig]) -> bool:
    scalings = (rope.scaling for branch in branches for rope in branch.ropes)
    return any(scaling and scaling.kind in ("longrope", "dynamic") for scaling in scalings)


def _stack(
    kept: dict[int, str],
    branches: dict[str, BranchConfig],
    windows: list[int | None],
    mtp: MTPConfig | None,
) -> dict[str, Any]:
    """The fields that give the layers: a pattern, unless the windows differ between them."""
    pattern = "".join(kept.values())
    used = [windows[index] for index, symbols in kept.items() if "*" in symbols] or windows[:1]
    if mtp and "*" in mtp.pattern:
        paired = len(pattern) > len(kept)
        require(
            _mtp_windows(windows, mtp, paired=paired) <= {used[-1]},
            "--window-attn-skip-freq gives the attention of multi-token prediction another "
            "window than the stack's last attention, which is not supported; change it",
        )

    def branch(symbol: str, window: int | None) -> BranchConfig:
        found = branches[symbol]
        return found.replace(window=window) if isinstance(found, AttentionConfig) else found

    if len(set(used)) < 2:
        window = used[0] if used else None
        return {"pattern": pattern} | {SYMBOLS[s]: branch(s, window) for s in branches}
    require(
        branches.keys() == set(pattern),
        "with --window-attn-skip-freq, multi-token prediction may have only the kinds of layer "
        "that the stack has; change its pattern",
    )
    return {
        "layers": [
            LayerConfig(branches=(branch(symbol, windows[index]),))
            for index, symbols in kept.items()
            for symbol in symbols
        ]
    }


def _mtp_windows(windows: list[int | None], mtp: MTPConfig, *, paired: bool) -> set[int | None]:
    """Megatron numbers these layers anew: by their depth, or in a Mamba stack within a depth."""
    if paired:
        return set(windows[: mtp.blocks])
    return {window for window, symbol in zip(windows, mtp.pattern, strict=False) if symbol == "*"}


def _scales(flags: Flags, hidden: int, *, learned: bool, mtp: bool) -> dict[str, Any]:
    """MindSpeed's factors on the embedding and on the logits."""
    outer = {
        "--scale-emb": flags.scale_emb or 1.0,
        "--dim-model-base": (flags.dim_model_base or hidden) / hidden,
        "--output-multiplier-scale": flags.output_multiplier_scale or 1.0,
    }
    for name in (name for name, scale in outer.items() if scale != 1):
        require(
            is_gpt_stack(flags),
            f"{name} goes only with the GPT stack, since MindSpeed runs a Mamba stack without "
            f"it; remove it, or give {name} 0",
        )
        require(
            not mtp,
            f"{name} cannot go with --mtp-num-layers, since MindSpeed leaves it out of "
            "multi-token prediction; remove one of them",
        )
    embedding, base, logits = outer.values()
    require(
        embedding == 1 or not learned,
        "--scale-emb cannot go with learned positions; give --position-embedding-type rope",
    )
    require(
        base == 1 or not flags.add_output_layer_bias,
        "--dim-model-base cannot go with --add-output-layer-bias; remove one of them",
    )
    return {
        "embedding_scale": (flags.embedding_multiplier_scale or 1.0) * embedding,
        "logit_scale": base * logits,
    }


def _mlp(flags: Flags, hidden: int, width: int | None = None) -> MLPConfig:
    gated, bias = flags.swiglu, not flags.disable_bias_linear
    require(not (gated and flags.squared_relu), "give --swiglu or --squared-relu, not both")
    activation: Activation
    if gated or flags.squared_relu:
        activation = "silu" if gated else "relu2"
    else:
        activation = "gelu_tanh" if bias and not flags.no_bias_gelu_fusion else "gelu"
    default = 8 * hidden // 3 // 64 * 64 if gated else 4 * hidden
    width = width or flags.ffn_hidden_size or default
    with errors_as_flags(width="--ffn-hidden-size"):
        return MLPConfig(width=width, activation=activation, gated=gated, bias=bias)
