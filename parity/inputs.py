"""What a comparison is given: a model in any of its forms, and tokens."""

import math
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from jaxmodel import formats
from jaxmodel.checkpoint.sources import open_source
from jaxmodel.config import ModelConfig
from jaxmodel.formats.folders import detect_format
from jaxmodel.formats.hub import locate
from jaxmodel.formats.stored import StoredModel
from jaxmodel.support.errors import InputError
from jaxmodel.support.files import PathLike
from jaxmodel.support.memory import host_memory, require_memory
from parity.layouts import Layout, given_layouts, own_layouts
from parity.taps import tap_points

if TYPE_CHECKING:
    import jaxmodel
    import torch_bridge

AnyModel: TypeAlias = "PathLike | StoredModel | jaxmodel.Model | torch_bridge.Model"

BATCH_SIZE = 2
SEQ_LEN = 75  # More than a CPU's chunk, and a multiple of none.
_TRACES_AT_ONCE = 17  # Both sides' runs, and float64 copies for the errors.
_PACKAGES = ("jaxmodel", "torch_bridge", "flax", "torch")
_PATCHES = ("forward", "_forward_hooks", "_forward_pre_hooks")


def is_model_of(model: object, module: str) -> bool:
    """Whether this is that module's `Model`, without importing its framework to find out."""
    return module in sys.modules and isinstance(model, sys.modules[module].Model)


def is_torch_module(model: object) -> bool:
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def is_transformers_model(model: object) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(model, library.PreTrainedModel)


def require_no_custom_code(model: Any, reason: str) -> None:
    """Refuse to take only the weights of a live model that has subclasses, patches or hooks.

    The module of a registered kind is not custom: a rebuilt model has it too.
    """
    if is_model_of(model, "torch_bridge.model"):
        modules, kinds = list(model.modules()), sys.modules["torch_bridge.layers.kinds"].MODULES
    elif is_model_of(model, "jaxmodel.model"):
        modules = [module for _, module in sys.modules["flax.nnx"].iter_modules(model)]
        kinds = sys.modules["jaxmodel.model.kinds"].MODULES
    else:
        return
    for module in modules:
        built_in = type(module).__module__.partition(".")[0] in _PACKAGES
        patched = any(vars(module).get(name) for name in _PATCHES)
        if patched or not (built_in or type(module) in kinds.values()):
            raise InputError(f"this {type(module).__name__}'s own code would not run {reason}")


def float_weights(model: "torch_bridge.Model") -> StoredModel:
    """What the weights of a quantised model stand for."""
    return StoredModel(
        model.config, lambda name: model.float_weight(name).cpu().numpy(), model.assets
    )


def is_quantized(model: object) -> bool:
    return is_model_of(model, "torch_bridge.model") and bool(getattr(model, "quantize", None))


def open_second(model: Any, *, runs: bool = True) -> StoredModel:
    """`open_any` for the model that PyTorch runs, which may be quantised."""
    return float_weights(model) if is_quantized(model) else open_any(model, runs=runs)


def open_any(model: Any, *, runs: bool = True) -> StoredModel:
    """The config and weights of any model. `runs` allows run folders, which need JAX."""
    if isinstance(model, StoredModel):
        return model
    if is_model_of(model, "torch_bridge.model"):
        if is_quantized(model):
            raise InputError("an int8 model is compared with its original; give that one first")
        return model.to_stored()
    if is_model_of(model, "jaxmodel.model"):
        from jaxmodel.model.weights import to_stored

        return to_stored(model)
    if not isinstance(model, str | os.PathLike):
        advice = "; a port goes second, after its original" if is_torch_module(model) else ""
        raise InputError(
            f"expected a folder, a hub id or a whole model, not a {type(model).__name__}{advice}"
        )
    return open_source(model) if runs else formats.open_model(model)


def hugging_face_folder(model: object) -> Path | None:
    if not isinstance(model, str | os.PathLike):
        return None
    folder = locate(model, ["config.json"])
    return folder if (folder / "config.json").exists() and detect_format(folder) == "hf" else None


def _require_fit(config: ModelConfig, batch_size: int, length: int) -> None:
    if batch_size < 1 or not 2 <= length <= (config.max_length or math.inf):
        most = f" and at most the model's {config.max_length}" if config.max_length else ""
        raise InputError(f"the input needs rows of at least 2 tokens{most}, not {length}")
    width = config.vocab_size + config.hidden_size * len(list(tap_points(config)))
    size = 4 * _TRACES_AT_ONCE * batch_size * length * width
    require_memory(size, host_memory(), "the taps", "use fewer tokens")


class Input(NamedTuple):
    """Tokens, and the layouts in which they run besides the plain one. `own` is parity's own."""

    tokens: np.ndarray
    layouts: list[Layout]
    own: bool


def choose_input(
    config: ModelConfig,
    tokens: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    **random: int | None,
) -> Input:
    """The caller's arrays, or else tokens of a `batch_size`, `seq_len` and `seed`."""
    given = {name: value for name, value in random.items() if value is not None}
    if tokens is not None:
        for name in given:
            raise InputError(f"{name} has no effect with tokens; drop one of them")
        array = _checked_tokens(tokens, config)
        return Input(array, given_layouts(array.shape, mask, segment_ids), own=False)
    if mask is not None or segment_ids is not None:
        raise InputError("mask and segment_ids describe your own input; give tokens too")
    for name, value in given.items():
        least = int(name != "seed")
        if not isinstance(value, int | np.integer) or value < least:
            raise InputError(f"{name} must be a whole number from {least}, not {value!r}")
    length = given.get("seq_len", min(SEQ_LEN, config.max_length or SEQ_LEN))
    shape = given.get("batch_size", BATCH_SIZE), length
    _require_fit(config, *shape)
    array = np.random.default_rng(given.get("seed", 0)).integers(config.vocab_size, size=shape)
    return Input(array.astype(np.int32), own_layouts(*shape), own=True)


def _checked_tokens(tokens: ArrayLike, config: ModelConfig) -> np.ndarray:
    try:
        array = np.asarray(tokens)
    except ValueError:
        raise InputError("the rows of tokens must be equally long") from None
    if array.ndim != 2 or array.dtype.kind not in "iu":
        raise InputError(f"tokens must be integers (batch, seq), not {array.dtype} {array.shape}")
    _require_fit(config, *array.shape)
    if not (array.min() >= 0 and array.max() < config.vocab_size):
        raise InputError(f"token ids must be from 0 to {config.vocab_size - 1} for this model")
    return array.astype(np.int32)
