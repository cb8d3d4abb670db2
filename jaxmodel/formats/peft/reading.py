"""Merging a PEFT adapter into a model, as its weights are read."""

import dataclasses
import math
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxmodel.formats.adapting import adapted
from jaxmodel.formats.assets import ASSET_NAMES, read_assets
from jaxmodel.formats.hf.family import HEAD, TensorNames
from jaxmodel.formats.hub import locate
from jaxmodel.formats.peft.names import CONFIG, INNER, PREFIX, WEIGHTS, all_blocks, family_of
from jaxmodel.formats.retokenizing import with_tokenizer
from jaxmodel.formats.run_paths import is_run
from jaxmodel.formats.settings import Settings
from jaxmodel.formats.stored import PartReader, StoredModel
from jaxmodel.formats.tensors import Shape, Tensors, open_pickle, open_safetensors
from jaxmodel.support.errors import InputError, require
from jaxmodel.support.files import PathLike, read_json

_PICKLE = "adapter_model.bin"
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?A(\.weight)?")
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "fan_in_fan_out", "arrow_config"),
    *("kasa_config", "alora_invocation_tokens", "layer_replication", "trainable_token_indices"),
)
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


class _Change(NamedTuple):
    """The keys of an adapter's two factors, and the module that it lies in."""

    a: str
    b: str
    module: str


def merged(stored: StoredModel, source: PathLike) -> StoredModel:
    """The model with the adapter's changes, and with its tokenizer if it has one."""
    folder = locate(source, ["adapter_*", *ASSET_NAMES])
    keys, tensors = _read_config(folder), _open_tensors(folder)
    chosen = family_of(stored)
    names = chosen.family.names
    tensors = tensors.renamed(lambda key: _hub_name(key, names))
    changes = [
        _Change(key, re.sub(r"_A(?=(\.weight)?$)", "_B", key), found[1])
        for key in tensors.shapes
        if (found := _FACTOR.fullmatch(key))
    ]
    factors = {key for change in changes for key in change[:2]}
    whole = {key.replace(INNER, ""): key for key in tensors.shapes if key not in factors}

    config = chosen.config.replace(mtp=stored.config.mtp) if chosen.changes else stored.config
    vocabulary = tuple(key.removesuffix("weight") for key in (HEAD, names.embedding_key))
    if any(key.startswith(vocabulary) for key in tensors.shapes):
        config = config.replace(tied_head=False)
    base = stored if config == stored.config else adapted(stored, config)
    model = config.replace(mtp=None)
    # transformers 5 stacks the experts, and adapters from before have a module for each.
    known = names.map(model).shapes
    unknown = [k for k in (*whole, *(f"{c.module}.weight" for c in changes)) if k not in known]
    fused = [b for b in all_blocks(names, model) if any(key.startswith(b) for key in unknown)]
    links = names.map(model, fused=fused)
    targets = {_target(change, links.shapes, keys): change for change in changes}
    _check(tensors, links.shapes, whole, targets)
    scales = {
        key: _scale(keys, key, _rank(tensors, x, links.shapes[key])) for key, x in targets.items()
    }
    theirs = links.tensors(base.read)

    def changed(key: str) -> np.ndarray:
        weight = (tensors.read(whole[key]) if key in whole else theirs.read(key)).astype(np.float32)
        if key in targets:
            weight += scales[key] * _product(tensors, targets[key], weight.shape)
        return weight

    tuned = StoredModel(config, links.reader(Tensors(tensors.source, links.shapes, changed)))
    touched = {name for key in (*whole, *targets) for name in links.links[key].parts}
    reader = PartReader(
        lambda name: (tuned if name in touched else base).read(name),
        lambda name, slices: (tuned if name in touched else base).read_part(name, slices),
    )
    own = read_assets(folder)
    return dataclasses.replace(
        base,
        read=reader,
        assets=with_tokenizer(base.assets, own) if own.get("tokenizer.json") else base.assets,
        # A run's own adapter no longer says what changed, but its base must still be spared.
        adapter=stored.adapter and dataclasses.replace(stored.adapter, scales={}),
    )


def _read_config(folder: Path) -> dict[str, Any]:
    path = folder / CONFIG
    require(
        path.exists() or not is_run(folder),
        f"{folder} is a training run; make an adapter of it with: "
        f"jaxmodel convert {shlex.quote(str(folder))} ADAPTER --to peft",
    )
    require(path.exists(), f"{folder} is not a PEFT adapter: it has no {CONFIG}")
    keys = read_json(path)
    settings = Settings(keys)
    try:
        settings.choice("peft_type", ["LORA"])
        for key in _VARIANTS:
            if keys.get(key):
                settings.refuse(key, "this variant of LoRA")
        if str(keys.get("init_lora_weights")).startswith(_CHANGES_THE_BASE):
            settings.refuse("init_lora_weights", "an adapter of a base that PEFT rewrote")
        patterns = keys.get("alpha_pattern") or {}
        require(isinstance(patterns, dict), "alpha_pattern must be an object")
        alphas = {re.compile(rf"(.*\.)?({k})"): Settings(patterns).number(k, 1) for k in patterns}
        return keys | {"lora_alpha": settings.number("lora_alpha", 8), "alpha_pattern": alphas}
    except (InputError, re.error) as error:
        raise InputError(f"{path}: {error}") from None


def _open_tensors(folder: Path) -> Tensors:
    if (folder / WEIGHTS).exists():
        return open_safetensors(folder / WEIGHTS)
    require((folder / _PICKLE).exists(), f"{folder} has neither {WEIGHTS} nor {_PICKLE}")
    return open_pickle(folder / _PICKLE)


def _hub_name(key: str, names: TensorNames) -> str:
    return re.sub(r"^(model|backbone)\.(language_model\.)?", names.root, key.removeprefix(PREFIX))


def _target(change: _Change, shapes: Mapping[str, Shape], keys: Mapping[str, Any]) -> str:
    """The key of the tensor that an adapter changes."""
    module = change.module.removesuffix(INNER)
    named = {str(name).rpartition(".")[2] for name in keys.get("target_parameters") or ()}
    own = [f"{module}.{name}" for name in ("gate_up_proj", "up_proj", "down_proj") if name in named]
    own = [key for key in own if key in shapes] or [f"{module}.weight"]
    return own[0] if change.module.endswith(INNER) else own[-1]


def _rank(tensors: Tensors, change: _Change, shape: Shape) -> int:
    return tensors.shapes[change.a][0] // math.prod(shape[:-2])


def _check(
    tensors: Tensors,
    shapes: Mapping[str, Shape],
    whole: Mapping[str, str],
    targets: Mapping[str, _Change],
) -> None:
    def refuse(cause: str) -> InputError:
        return InputError(f"{tensors.source}: {cause}; check that it is an adapter of this model")

    if not targets:
        raise refuse("it holds no LoRA weights")
    if unknown := next((key for key in (*targets, *whole) if key not in shapes), None):
        raise refuse(f"the model has no {unknown}")
    expected = {stored: shapes[key] for key, stored in whole.items()}
    for key, change in targets.items():
        if len(shapes[key]) < 2 or len(tensors.shapes[change.a]) != 2 or "conv" in key:
            raise refuse(f"an adapter of {key} is not supported")
        outputs, inputs = shapes[key][-2:][:: -1 if "embedding_A" in change.a else 1]
        width = max(_rank(tensors, change, shapes[key]), 1) * math.prod(shapes[key][:-2])
        expected |= {change.a: (width, inputs), change.b: (outputs, width)}
    for key, shape in expected.items():
        if (found := tensors.shapes.get(key, "missing")) != shape:
            raise refuse(f"{key} is {found}, and the model needs {shape}")


def _scale(keys: Mapping[str, Any], target: str, rank: int) -> float:
    # PEFT matches its patterns against the names in transformers, whose root may be another.
    inner = target.partition(".")[2]
    names = [target, *(f"{root}.{inner}" for root in ("model", "model.language_model"))]
    names += [name.removesuffix(".weight") for name in names]
    patterns = keys["alpha_pattern"]
    matching = (patterns[p] for p in patterns if any(map(p.fullmatch, names)))
    return next(matching, keys["lora_alpha"]) / (
        math.sqrt(rank) if keys.get("use_rslora") else rank
    )


def _product(tensors: Tensors, change: _Change, shape: Shape) -> np.ndarray:
    a, b = (tensors.read(key).astype(np.float32) for key in change[:2])
    if len(shape) == 3:
        a = a.reshape(shape[0], -1, shape[2])
        b = b.reshape(shape[1], -1, shape[0]).transpose(2, 0, 1)
    return (b @ a).T if "embedding_A" in change.a else b @ a
