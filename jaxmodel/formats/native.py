"""Our own model folder: a versioned `config.json`, and safetensors under our weight names."""

from pathlib import Path
from typing import Any

import numpy as np

from jaxmodel.config import ModelConfig
from jaxmodel.config.weights import weight_specs
from jaxmodel.errors import InputError, notice
from jaxmodel.files import require_version, write_json
from jaxmodel.formats.assets import read_assets, write_assets
from jaxmodel.formats.stored import StoredModel
from jaxmodel.formats.tensors import Shape, Tensors, open_tensors, write_tensors

VERSION = 1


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
    return StoredModel(config, lambda name: np.array(tensors.read(name)), read_assets(folder))


def write(stored: StoredModel, folder: Path) -> None:
    settings = {"format": "jaxmodel", "version": VERSION, "model": stored.config.to_dict()}
    write_json(folder / "config.json", settings)
    write_assets(stored.assets, folder)
    write_tensors(Tensors("the model", _shapes(stored.config), stored.read), folder)


def _shapes(config: ModelConfig) -> dict[str, Shape]:
    return {name: spec.shape for name, spec in weight_specs(config).items()}
