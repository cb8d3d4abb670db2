"""Our own model folder: a versioned `config.json`, and safetensors under our weight names."""

from pathlib import Path
from typing import Any

import numpy as np

from jaxmodel.config import DynamicScaling, ModelConfig
from jaxmodel.config.weights import weight_specs
from jaxmodel.formats.assets import read_assets, read_origin, write_assets
from jaxmodel.formats.hf.balance import upgrade_balance_weight
from jaxmodel.formats.stored import Assets, PartReader, StoredModel, pin_rope_length
from jaxmodel.formats.tensors import Shape, Tensors, open_tensors, write_tensors
from jaxmodel.support.errors import InputError, notice
from jaxmodel.support.files import require_version, write_json

VERSION = 2


def matches(settings: dict[str, Any]) -> bool:
    return settings.get("format") == "jaxmodel"


def read_config(settings: dict[str, Any]) -> ModelConfig:
    require_version("the folder", settings.get("version"), VERSION)
    if not isinstance(settings.get("model"), dict):
        raise InputError("the key 'model' must hold the model's config")
    if unknown := sorted(settings.keys() - {"format", "version", "model"}):
        notice(f"config.json has keys outside 'model', which have no effect: {', '.join(unknown)}")
    return ModelConfig.from_dict(settings["model"])


def read(folder: Path, settings: dict[str, Any], config: ModelConfig) -> StoredModel:
    tensors = open_tensors(folder)
    tensors.check(_shapes(config))
    assets = read_assets(folder)
    if settings["version"] == 1:
        config = upgrade_v1(config, assets)
    reader = PartReader(
        lambda name: np.array(tensors.read(name)), lambda name, slices: tensors.read(name)[slices]
    )
    return StoredModel(config, reader, assets)


def upgrade_v1(config: ModelConfig, assets: Assets, *, own_losses: bool = False) -> ModelConfig:
    """Upgrade a config of format version 1. `assets` are the files that were stored with it.

    `own_losses` says that a user chose the weights of its losses, and no importer did.
    """
    origin = read_origin(assets)
    if origin and not own_losses:
        config = upgrade_balance_weight(config, origin)
    return _upgrade_rope_length(config, imported="model_type" in origin)


def _upgrade_rope_length(config: ModelConfig, *, imported: bool) -> ModelConfig:
    """Version 1 always fixed the rotary tables: at `rope_length`, or else at `max_length`.

    A Hugging Face import got its original length there, which nobody chose, and with dynamic
    scaling also as its limit. Every other model stays pinned to the length that it had.
    """
    if not config.length_scalings:
        return config
    first = min(config.length_scalings, key=lambda scaling: scaling.original_length)
    original = first.original_length
    if imported and isinstance(first, DynamicScaling) and config.max_length == original:
        length = None if config.rope_length == original else config.rope_length
        return config.replace(rope_length=length, max_length=None)
    if imported and config.rope_length == original:
        return config.replace(rope_length=None)
    return pin_rope_length(config, config.rope_length or config.max_length or original)


def write(stored: StoredModel, folder: Path) -> None:
    settings = {"format": "jaxmodel", "version": VERSION, "model": stored.config.to_dict()}
    write_json(folder / "config.json", settings)
    write_assets(stored.assets, folder)
    write_tensors(Tensors("the model", _shapes(stored.config), stored.read), folder)


def _shapes(config: ModelConfig) -> dict[str, Shape]:
    return {name: spec.shape for name, spec in weight_specs(config).items()}
