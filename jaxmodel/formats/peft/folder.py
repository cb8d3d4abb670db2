"""Writing a PEFT adapter.

A module of theirs that fuses several of our matrices gets their adapters side by side, as one of
a higher rank. What PEFT cannot adapt is stored whole, in `modules_to_save`.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxmodel.config.compare import differences
from jaxmodel.config.specs import Specs
from jaxmodel.config.tuning import DOWN, UP
from jaxmodel.config.weights import weight_specs
from jaxmodel.formats.adapters import Adapter, Read
from jaxmodel.formats.adapting import adapted, resized
from jaxmodel.formats.assets import with_origin, write_assets
from jaxmodel.formats.hf.export import Attempt
from jaxmodel.formats.hf.family import HEAD
from jaxmodel.formats.hub import is_hub_id
from jaxmodel.formats.namemap import Link, NameMap
from jaxmodel.formats.peft.names import CONFIG, INNER, PREFIX, WEIGHTS, all_blocks, family_of
from jaxmodel.formats.stored import StoredModel
from jaxmodel.formats.tensors import Tensors, write_safetensors
from jaxmodel.support.errors import InputError, notice, require
from jaxmodel.support.files import write_json

# transformers hands these to a kernel without calling their module, so an adapter would be skipped.
_BYPASSED = (".mamba1.dt_proj", ".mamba1.out_proj", ".mamba1.dt_down", ".mamba2.out_proj")


def detect(folder: Path) -> bool:
    return (folder / CONFIG).exists()


def read(folder: Path) -> StoredModel:
    raise InputError(
        f"{folder} is a PEFT adapter; name its base model, and give this as --adapter (adapter=). "
        "To train on it, first merge the two with jaxmodel convert"
    )


def write(stored: StoredModel, folder: Path, *, family: str | None = None) -> None:
    adapter = stored.adapter
    if adapter is None or not adapter.scales:
        raise InputError(
            "the model has no LoRA adapters to write as peft; name a run that was trained with "
            "--lora-rank, or write the whole model with --to hf"
        )
    if adapter.base_config:
        stored = resized(stored, adapter.base_config.vocab_size)
    chosen = family_of(stored, family)
    names = chosen.family.names
    links = names.map(chosen.config, fused=all_blocks(names, chosen.config))
    specs = weight_specs(chosen.config)
    whole = _whole_modules(links, adapter, specs)
    low_rank = {
        key: link
        for key, link in links.links.items()
        if set(link.parts) & adapter.scales.keys() and not _within(key, whole)
    }
    require(low_rank, f"PEFT can adapt none of {_kinds(whole)}; write the model with --to hf")
    _report(stored, adapter, whole)

    ups = dataclasses.replace(stored, read=lambda name: adapter.read(name + UP))
    factors = functools.partial(_factors, adapter, adapted(ups, chosen.config).read, specs)
    arrays, ranks = _adapter_tensors(low_rank, factors)
    merged = links.tensors(adapted(stored, chosen.config).read)
    saved = {key: key for key in links.shapes if _within(key, whole)}
    if chosen.config.tied_head and names.embedding_key in saved:
        saved[HEAD], whole = names.embedding_key, [*whole, _module(HEAD)]
    shapes = {key: x.shape for key, x in arrays.items()}
    shapes |= {key: links.shapes[original] for key, original in saved.items()}
    tensors = Tensors(
        "the adapter", shapes, lambda k: arrays[k] if k in arrays else merged.read(saved[k])
    )
    rename = functools.partial(_in_transformers, chosen)
    tensors = tensors.renamed(lambda key: PREFIX + rename(key))
    write_assets(with_origin(stored.assets, {}), folder)
    write_safetensors(tensors, list(tensors.shapes), folder / WEIGHTS)
    ranks = {rename(key): rank for key, rank in ranks.items()}
    write_json(folder / CONFIG, _config(adapter, ranks, list(map(rename, whole))))


def _in_transformers(chosen: Attempt, key: str) -> str:
    """transformers renames Nemotron-H's root as it loads the hub's files, and PEFT sees that."""
    return re.sub("^backbone", "model", key) if chosen.family.model_type == "nemotron_h" else key


def _module(key: str) -> str:
    return key.rpartition(".")[0]


def _within(key: str, modules: Iterable[str]) -> bool:
    return key.startswith(tuple(f"{module}." for module in modules))


def _whole_modules(links: NameMap, adapter: Adapter, specs: Specs) -> list[str]:
    def needs_whole(name: str) -> bool:
        if name in adapter.scales:
            return specs[name].routes or name.endswith(_BYPASSED)
        return name in adapter.replaced

    keys = (key for key, link in links.links.items() if any(map(needs_whole, link.parts)))
    modules = dict.fromkeys(map(_module, keys))
    return [module for module in modules if not _within(module, modules)]


def _kinds(modules: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(re.sub(r".*layers\.\d+\.", "", name) for name in modules))


def _report(stored: StoredModel, adapter: Adapter, whole: list[str]) -> None:
    if whole:
        cause = (
            "trained in full, or has no adapter in PEFT"
            if adapter.replaced
            else "has no adapter in PEFT"
        )
        notice(f"what {cause} is stored whole: {_kinds(whole)}")
    if adapter.base is None:
        notice(
            "the adapter names no base: it fits only the weights that its training began with. "
            "If those were a run's, convert that run with --to hf, and load the adapter on that"
        )
    if any(name.startswith("mtp.") for name in (*adapter.scales, *adapter.replaced)):
        notice("transformers loads no multi-token prediction, so its adapters are left out")
    if base := adapter.base_config:
        for found in differences(base.replace(mtp=None), stored.without_mtp().config):
            notice(
                f"an adapter cannot hold the run's {found.setting} of {found.theirs}, where its "
                f"base has {found.ours}; set that when loading the base, or use --to hf"
            )


def _factors(
    adapter: Adapter, read_up: Read, specs: Specs, link: Link
) -> tuple[np.ndarray, np.ndarray]:
    """PEFT's A of (..., rank, inputs) and B of (..., outputs, rank), for one of their tensors."""
    downs, ups = [], []
    for name in link.parts:
        spec = specs[name]
        lead = spec.shape[: spec.per_expert]
        if name in adapter.scales:
            downs.append(adapter.read(name + DOWN).reshape(*lead, spec.fan_in, -1).mT)
            ups.append(read_up(name).reshape(*lead, -1, spec.fan_out).mT)
        else:
            downs.append(np.zeros((*lead, 0, spec.fan_in), np.float32))
            ups.append(np.zeros((*lead, spec.fan_out, 0), np.float32))
    edges = np.cumsum([0, *(up.shape[-1] for up in ups)])

    def spread(parts: list[np.ndarray], axis: int) -> np.ndarray:
        """Each part on its own ranks, with zeros on the others."""
        widths = [[(0, 0)] * part.ndim for part in parts]
        for index, width in enumerate(widths):
            width[axis] = (edges[index], edges[-1] - edges[index + 1])
        return link.join(list(map(np.pad, parts, widths)))

    if link.on_inputs:
        return spread(downs, -2), np.concatenate(ups, -1)
    return np.concatenate(downs, -2), spread(ups, -1)


def _adapter_tensors(
    links: Mapping[str, Link], factors: Callable[[Link], tuple[np.ndarray, np.ndarray]]
) -> tuple[dict[str, np.ndarray], dict[str, int]]:
    """The factors by their keys, and the rank of each tensor that they adapt."""
    arrays: dict[str, np.ndarray] = {}
    ranks = {}
    last = {_module(key): key for key in links}
    for key, link in links.items():
        a, b = factors(link)
        ranks[key] = b.shape[-1]
        if a.ndim == 3:
            a, b = a.reshape(-1, a.shape[-1]), b.transpose(1, 2, 0).reshape(b.shape[1], -1)
        module = _module(key) + INNER * (last[_module(key)] != key)
        arrays |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    return arrays, ranks


def _config(adapter: Adapter, ranks: Mapping[str, int], whole: list[str]) -> dict[str, Any]:
    (scale,), rank = set(adapter.scales.values()), min(ranks.values())
    targets = {key.removesuffix(".weight"): own for key, own in ranks.items()}
    others = {re.escape(target): own for target, own in targets.items() if own != rank}

    def alpha(rank: int) -> float:
        return int(scale * rank) if (scale * rank).is_integer() else scale * rank

    keys = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapter.base,
        "r": rank,
        "lora_alpha": alpha(rank),
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        "target_modules": [target for target in targets if target not in ranks],
        "rank_pattern": others,
        "alpha_pattern": {pattern: alpha(own) for pattern, own in others.items()},
        "modules_to_save": whole or None,
    }
    if adapter.base and is_hub_id(adapter.base):
        repository, _, revision = adapter.base.partition("@")
        keys |= {"base_model_name_or_path": repository, "revision": revision or None}
    parameters = [target for target in targets if target in ranks]
    return keys | ({"target_parameters": parameters} if parameters else {})
