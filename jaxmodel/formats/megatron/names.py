"""The map between our weights and the merged tensors of Megatron or MindSpeed.

A rank's shard holds a part of every fused section (such as gate and up), which `Link.blocks`
describes.
"""

import dataclasses
import re
from collections.abc import Iterable, Sequence

from jaxmodel.config import (
    AttentionConfig,
    DeltaConfig,
    LayerConfig,
    Mamba2Config,
    MLPConfig,
    ModelConfig,
    MoEConfig,
)
from jaxmodel.config.branches import BranchConfig
from jaxmodel.formats.megatron.keys import EMBEDDING, HEAD
from jaxmodel.formats.namemap import Link, NameMap, linear, mamba2_links, norm, under

_MINDSPEED_KEY = re.compile(
    r"self_attention\.(in_proj_qkvz|q_proj)\.weight$|^mtp\.final_layernorms"
)


@dataclasses.dataclass(frozen=True)
class Naming:
    """How a checkpoint's tensors are named and laid out.

    Attributes:
        paired: In the GPT stack, two of our layers are one of theirs.
        mindspeed: MindSpeed has modules of its own for latent and gated attention, the delta rule
            and multi-token prediction.
    """

    paired: bool
    mindspeed: bool
    tp: int = 1
    expert_shards: int = 1


def has_mindspeeds_modules(keys: Sequence[str]) -> bool:
    """Whether these keys need `Naming.mindspeed`. Both trainers name all other modules alike."""

    def has(part: str) -> bool:
        return any(part in key for key in keys)

    latent = has(".linear_kv_up_proj.") or has(".linear_kv_nope.")
    return any(map(_MINDSPEED_KEY.search, keys)) or (latent and has(".linear_qkv.weight"))


def latent_rows(config: ModelConfig, key: str) -> int | None:
    """The rows of a whole projection into a latent, or None for any other key.

    Megatron 0.12 shards these. MindSpeed and later releases give each rank a copy.
    """
    attention = config.branch(AttentionConfig) if ".self_attention." in key else None
    if not (attention and attention.latent):
        return None
    queries = attention.latent.q_rank or attention.heads * attention.head_dim
    keys = attention.latent.kv_rank + attention.latent.rope_dim
    rows = {
        "linear_q_down_proj": queries,
        "linear_kv_down_proj": keys,
        "linear_qkv": queries + keys,
    }
    return rows.get(key.split(".")[-2])


def name_map(config: ModelConfig, naming: Naming) -> NameMap:
    return NameMap(config, model_links(config, naming))


def model_links(config: ModelConfig, naming: Naming) -> list[Link]:
    links = [
        Link(EMBEDDING, "embedding"),
        Link("embedding.position_embeddings.weight", "positions"),
    ]
    for index, layer in enumerate(config.stack):
        theirs = f"decoder.layers.{index // 2 if naming.paired else index}."
        links += under(f"layers.{index}.", theirs, _layer(layer.branches[0], naming))
    links += norm("decoder.final_layernorm", "final_norm")
    for block in range(config.mtp.blocks if config.mtp else 0):
        links += under(f"mtp.{block}.", "mtp.", _mtp_block(block, config.mtp_stack, naming))
    return [*links, Link(HEAD, "head"), Link("output_layer.bias", "head_bias")]


def _mtp_block(block: int, stack: Iterable[LayerConfig], naming: Naming) -> list[Link]:
    links = [
        *norm("enorm", "embedding_norm"),
        *norm("hnorm", "hidden_norm"),
        Link("eh_proj.weight", ("embedding_proj", "hidden_proj"), on_inputs=True),
    ]
    for index, layer in enumerate(stack):
        theirs = "transformer_layer." + ("" if naming.paired else f"layers.{index}.")
        links += under(f"layers.{index}.", theirs, _layer(layer.branches[0], naming))
    last = f"final_layernorms.{block}" if naming.mindspeed else f"layers.{block}.final_layernorm"
    return [*under("", f"layers.{block}.", links), *norm(last, "final_norm")]


def _layer(branch: BranchConfig, naming: Naming) -> list[Link]:
    if isinstance(branch, AttentionConfig):
        pre_norm, module = "input_layernorm", "self_attention."
        links = (_latent if branch.latent else _attention)(branch, naming)
        links += linear("linear_proj", "out_proj")
    elif isinstance(branch, DeltaConfig):
        pre_norm, module, links = "input_layernorm", "self_attention.", _delta(branch, naming)
    elif isinstance(branch, Mamba2Config):
        pre_norm, module = "norm", "mixer."
        links = [dataclasses.replace(link, blocks=naming.tp) for link in mamba2_links()]
    else:
        assert isinstance(branch, MLPConfig | MoEConfig)  # `export.to_flags` refuses the others.
        pre_norm, module = "pre_mlp_layernorm", "mlp."
        links = _moe(branch, naming) if isinstance(branch, MoEConfig) else _mlp("", "", naming.tp)
    return [*norm(pre_norm, "norm"), *under(f"{branch.kind}.", module, links)]


def _attention(attention: AttentionConfig, naming: Naming) -> list[Link]:
    if attention.gate and naming.mindspeed:
        links = linear("q_proj", "q_proj", "gate_proj", blocks=attention.heads)
        links += [*linear("k_proj", "k_proj"), *linear("v_proj", "v_proj")]
    else:
        sections = ("q_proj", "gate_proj", "k_proj", "v_proj")
        links = linear("linear_qkv", *sections, blocks=attention.kv_heads)
    return [*links, *norm("q_layernorm", "q_norm"), *norm("k_layernorm", "k_norm")]


def _latent(attention: AttentionConfig, naming: Naming) -> list[Link]:
    assert attention.latent
    compressed = attention.latent.q_rank
    queries = "q_down" if compressed else "q_proj"
    if naming.mindspeed:
        links = linear("linear_qkv", queries, "kv_down", "k_rope")
    else:
        links = linear("linear_q_down_proj" if compressed else "linear_q_proj", queries)
        links += linear("linear_kv_down_proj", "kv_down", "k_rope")
    if compressed:
        links += linear("linear_q_up_proj", "q_proj")
    links += linear("linear_kv_up_proj", "k_proj", "v_proj", blocks=attention.heads)
    return [*links, *norm("q_layernorm", "q_norm"), *norm("kv_layernorm", "kv_norm")]


def _delta(delta: DeltaConfig, naming: Naming) -> list[Link]:
    """MindSpeed lays its projections out by key head, and Megatron by tensor rank."""
    wide, narrow = ("q_proj", "k_proj", "v_proj", "z_proj"), ("beta_proj", "dt_proj")
    if naming.mindspeed:
        links = linear("in_proj_qkvz", *wide, blocks=delta.key_heads)
        links += linear("in_proj_ba", *narrow, blocks=delta.key_heads)
    else:
        links = linear("in_proj", *wide, *narrow, blocks=naming.tp)
    return [
        *links,
        *linear("conv1d", "q_conv", "k_conv", "v_conv", blocks=naming.tp),
        *(Link(name, name) for name in ("dt_bias", "A_log")),
        *norm("norm" if naming.mindspeed else "out_norm", "norm"),
        *linear("out_proj", "out_proj"),
    ]


def _mlp(ours: str, theirs: str, shards: int, expert: int | None = None) -> list[Link]:
    first = linear("linear_fc1", "gate", "up", blocks=shards, expert=expert)
    return under(ours, theirs, [*first, *linear("linear_fc2", "down", expert=expert)])


def _moe(moe: MoEConfig, naming: Naming) -> list[Link]:
    links = [
        Link("router.weight", "router"),
        Link("router.expert_bias", "expert_bias"),
        *linear("fc1_latent_proj", "latent_down"),
        *linear("fc2_latent_proj", "latent_up"),
        Link("shared_experts.gate_weight", "shared_router"),
        *_mlp("shared_", "shared_experts.", naming.tp),
    ]
    for expert in range(moe.experts):
        theirs = f"experts.local_experts.{expert}."
        links += _mlp("experts_", theirs, naming.expert_shards, expert)
    return links
