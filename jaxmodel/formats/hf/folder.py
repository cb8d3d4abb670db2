"""Reading and writing a Hugging Face model folder."""

import collections
import math
import re
from pathlib import Path
from typing import Any

from jaxmodel.config import ModelConfig
from jaxmodel.formats.adapting import adapted
from jaxmodel.formats.assets import asset_json, read_assets, read_origin, with_origin, write_assets
from jaxmodel.formats.hf.compatibility import can_use_cache, compatibility_notices
from jaxmodel.formats.hf.export import FAMILIES, choose_family
from jaxmodel.formats.hf.family import HEAD, TensorNames
from jaxmodel.formats.hf.mtp import holds_mtp, with_copies, without_copies
from jaxmodel.formats.namemap import require_room_for_experts, without_tied_head
from jaxmodel.formats.settings import Settings
from jaxmodel.formats.stored import StoredModel
from jaxmodel.formats.tensors import Tensors, open_tensors, write_tensors
from jaxmodel.formats.tokenizer import Tokenizer, token_ids
from jaxmodel.support.errors import notice, require
from jaxmodel.support.files import write_json

_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
_NO_EFFECT = (
    *_TOKEN_KEYS,
    *("architectures", "auto_map", "_name_or_path", "_attn_implementation_autoset", "dtype"),
    *("torch_dtype", "transformers_version", "transformers.js_config", "unsloth_version"),
    *("use_cache", "num_logits_to_keep", "output_router_logits", "use_mamba_kernels"),
    *("use_mambapy", "use_associative_scan", "mamba_chunk_size", "id2label", "label2id"),
    *("output_hidden_states", "output_attentions", "return_dict", "chunk_size_feed_forward"),
    *("is_encoder_decoder", "problem_type"),
)
_VISION_KEY = re.compile(r"(text|vision)_config|(image|video|vision_\w+)_token_id")
_STACKED_EXPERTS = re.compile(r"(.*layers\.\d+\.).*experts\.down_proj$")
_REFUSED = {
    "kimi_linear": "a delta rule with a decay for each channel",
    "lfm": "LFM's short convolution",
    "zamba": "Zamba's shared block",
    "gemma": "Gemma's block",
    "deepseek_v32|deepseek_v4|glm_moe_dsa": "sparse attention",
}


def matches(settings: dict[str, Any]) -> bool:
    return "model_type" in settings


def _text_keys(keys: dict[str, Any]) -> dict[str, Any]:
    """The keys of the language model, under its family's type, if it is wrapped or text only."""
    name = keys.get("model_type")
    family = FAMILIES.get(name.removesuffix("_text")) if isinstance(name, str) else None
    if not (family and family.wrapped):
        return keys
    if name == family.model_type:
        text = keys.get("text_config") or {}
        require(isinstance(text, dict), "text_config must be an object")
        tied = text.get("tie_word_embeddings") or keys.get("tie_word_embeddings", False)
        outer = {key: value for key, value in keys.items() if not _VISION_KEY.match(key)}
        keys = outer | text | {"tie_word_embeddings": tied}
    return keys | {"model_type": family.model_type}


def read_config(keys: dict[str, Any]) -> ModelConfig:
    settings = Settings(_text_keys(keys))
    for pattern, what in _REFUSED.items():
        if re.match(pattern, str(keys.get("model_type"))):
            settings.refuse("model_type", what)
    family = FAMILIES[settings.choice("model_type", sorted(FAMILIES))]
    for key in ("quantization_config", "quantization", "compression_config"):
        settings.only(key, what="a quantised model")
    settings.only("is_causal", True, what="attention to later tokens")
    settings.only("per_layer_config", {}, what="a config for each layer")
    config = family.read_config(settings)
    settings.ignore(*_NO_EFFECT)
    settings.report(f"transformers' {family.model_type}")
    return config


def read(folder: Path, keys: dict[str, Any], config: ModelConfig) -> StoredModel:
    keys = _text_keys(keys)
    family = FAMILIES[keys["model_type"]]
    names = family.names
    tensors = _with_hub_names(open_tensors(folder), names)
    if not holds_mtp(tensors, names, config):
        config = config.replace(mtp=None)
    elif names.mtp and not config.mtp:  # Qwen3-Next's config does not name its block.
        config = family.read_config(Settings(keys | {"num_mtp_layers": 1, names.mtp.count_key: 1}))
    if config.tied_head:
        tensors = without_tied_head(tensors, names.embedding_key, HEAD)
    tensors = without_copies(tensors, names, config)
    fused = {found[1] for key in tensors.shapes if (found := _STACKED_EXPERTS.match(key))}
    if not fused:
        require_room_for_experts(config, tensors)
    origin = {"model_type": keys["model_type"]}
    origin |= {key: keys[key] for key in _TOKEN_KEYS if token_ids(keys.get(key))}
    reader = names.map(config, fused=fused).reader(tensors)
    return StoredModel(config, reader, with_origin(read_assets(folder), origin))


def _with_hub_names(tensors: Tensors, names: TensorNames) -> Tensors:
    """The language model's tensors under their hub names, without those that hold nothing."""
    left_out = {"model.visual.": "the vision tower", "visual.": "the vision tower"}
    left_out |= {} if names.mtp else {"mtp.": "multi-token prediction, which this family lacks"}
    for start, what in left_out.items():
        if any(key.startswith(start) for key in tensors.shapes):
            notice(f"the tensors {start}* of {what} are left out")

    def rename(key: str) -> str | None:
        empty = ".shared_" in key and 0 in tensors.shapes[key]
        if empty or key.startswith(tuple(left_out)) or key.endswith("rotary_emb.inv_freq"):
            return None
        inner = re.sub(r"^(model|backbone)\.(language_model\.)?", "", key)
        if inner == "embedding.weight":
            return names.embedding_key
        ours = inner != key or key.startswith(("layers.", names.embedding, names.final_norm))
        return names.root + inner if ours else key

    return tensors.renamed(rename)


def write(stored: StoredModel, folder: Path, *, family: str | None = None) -> None:
    """Write the model as `family`: by default the one it came from, or the nearest that fits."""
    origin = read_origin(stored.assets)
    chosen = choose_family(stored.config, family, origin.get("model_type"))
    if chosen.changes:
        notice(
            f"{chosen.family.model_type} differs in {', '.join(chosen.changes)}; "
            "the weights were rewritten to compute the same"
        )
    if (mtp := stored.config.mtp) and mtp.depth > mtp.blocks:
        notice(f"the config names one depth of prediction; its block was trained for {mtp.depth}")
    for text in compatibility_notices(stored.config, chosen.family):
        notice(text)
    tokens = _token_keys(stored, origin)
    write_assets(with_origin(stored.assets, {}), folder)
    tensors = chosen.family.names.map(chosen.config).tensors(adapted(stored, chosen.config).read)
    tensors = with_copies(tensors, chosen.family.names, chosen.config)
    sizes: collections.Counter[str] = collections.Counter()
    for key, dtype in write_tensors(tensors, folder).items():
        sizes[dtype.name] += math.prod(tensors.shapes[key])
    types = dict.fromkeys(("dtype", "torch_dtype"), sizes.most_common(1)[0][0])
    keys = chosen.keys | tokens | types
    if not can_use_cache(stored.config, chosen.family):
        keys["use_cache"] = False
    write_json(folder / "config.json", dict(sorted(keys.items())))


def _token_keys(stored: StoredModel, origin: dict[str, Any]) -> dict[str, Any]:
    """The special tokens. All are written, since a default id may lie outside the vocabulary."""
    given = asset_json(stored.assets, "generation_config.json") | origin
    if "eos_token_id" not in given and stored.assets.get("tokenizer.json"):
        given["eos_token_id"] = Tokenizer(stored.assets).eos_id
    keys: dict[str, Any] = {}
    for key in _TOKEN_KEYS:
        ids = [i for i in token_ids(given.get(key)) if i < stored.config.vocab_size]
        keys[key] = ids if len(ids) > 1 else next(iter(ids), None)
    return keys
