"""What reading and writing an adapter share: its files, and the names of what it adapts."""

from collections.abc import Collection

from jaxmodel.config import ModelConfig
from jaxmodel.formats.assets import read_origin
from jaxmodel.formats.hf.export import Attempt, choose_family
from jaxmodel.formats.hf.family import TensorNames
from jaxmodel.formats.stored import StoredModel
from jaxmodel.support.errors import InputError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
INNER = ".base_layer"
"""Where PEFT adapts two parameters of a module, the first one's adapter has this in its name."""


def family_of(stored: StoredModel, family: str | None = None) -> Attempt:
    origin = read_origin(stored.assets).get("model_type")
    try:
        return choose_family(stored.without_mtp().config, family, origin)
    except InputError as error:
        raise InputError(f"PEFT adapts Hugging Face models, and {error}") from None


def all_blocks(names: TensorNames, config: ModelConfig) -> Collection[str]:
    return {f"{names.root}layers.{index}." for index in range(len(config.stack))}
