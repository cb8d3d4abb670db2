"""Opening a model folder of any format, and writing one."""

import dataclasses
import functools
import inspect
import shlex
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from jaxmodel.config import ModelConfig
from jaxmodel.config.weights import weight_specs
from jaxmodel.formats.adapters import Read
from jaxmodel.formats.assets import ASSET_NAMES
from jaxmodel.formats.destination import model_folder
from jaxmodel.formats.dtypes import DTYPES, numpy_dtype
from jaxmodel.formats.hub import is_hub_id, locate
from jaxmodel.formats.registry import FORMATS
from jaxmodel.formats.run_paths import enclosing_run, is_run
from jaxmodel.formats.stored import StoredModel
from jaxmodel.formats.tensors import has_tensors
from jaxmodel.support.errors import InputError, Notice, require, suggestion
from jaxmodel.support.files import PathLike, read_json, real_path

WRITABLE = tuple(name for name, format in FORMATS.items() if format.writable)


def open_model(source: PathLike, *, adapter: PathLike | None = None, **options: Any) -> StoredModel:
    """Open a model folder of any format, or a hub id such as `owner/name[@revision]`.

    The config, and every tensor's name and shape, are checked now; weights are read on demand.
    `options` give the settings that a Megatron or BlackMamba checkpoint does not store.
    `adapter` is a PEFT folder or hub id, whose LoRA weights are merged in.
    """
    return with_adapter(_open(source, options), adapter)


def with_adapter(stored: StoredModel, adapter: PathLike | None) -> StoredModel:
    if adapter is None:
        return stored
    from jaxmodel.formats.peft.reading import merged

    return merged(stored, adapter)


def _open(source: PathLike, options: Mapping[str, Any]) -> StoredModel:
    folder, format = _detect(source)
    module = FORMATS[format].module
    if not FORMATS[format].has_config_json:
        return _call(module.read, format, options, folder)
    settings, config = _read_config(module, folder)
    if is_hub_id(source):  # only now, so that a model we cannot run is refused before its download
        folder = locate(source, ["config.json", *ASSET_NAMES, "model*.safetensors*"])
        if not any(folder.glob("model*.safetensors")):
            folder = locate(source, ["pytorch_model*.bin*"])
    return _call(module.read, format, options, folder, settings, config)


def open_config(source: PathLike, **options: Any) -> tuple[str, ModelConfig]:
    """A model's format and config. `config.json` is enough, and all that a hub model fetches."""
    folder, format = _detect(source)
    if is_hub_id(source) and not options:
        return format, _read_config(FORMATS[format].module, folder)[1]
    if FORMATS[format].has_config_json and not options and not has_tensors(folder):
        config = _read_config(FORMATS[format].module, folder)[1]
        return format, config.replace(mtp=None) if format == "hf" else config
    return format, open_model(source, **options).config


def write_model(
    stored: StoredModel,
    folder: PathLike,
    *,
    format: str = "native",
    overwrite: bool = False,
    drop_mtp: bool = False,
    **options: Any,
) -> None:
    """Write a model as "native", "hf", "megatron" or "blackmamba", or its adapter as "peft".

    That is atomic. `overwrite` replaces a model in the folder, and leaves its other files.
    `drop_mtp` leaves out multi-token prediction, for a format that has no place for it.
    `options` are the format's own, such as `family` for "hf".
    """
    if format not in WRITABLE:
        raise InputError(f"cannot write the format {format!r}; {suggestion(format, WRITABLE)}")
    if (base := stored.adapter and stored.adapter.base) and real_path(base) == real_path(folder):
        raise InputError(f"{folder} holds the frozen weights that the run needs; name a new folder")
    if drop_mtp:
        stored = stored.without_mtp()
    elif stored.config.mtp and not _fits(format, stored.config, options):
        require(
            not _fits(format, stored.without_mtp().config, options),
            f"as {options.get('family') or format}, this model has no place for its multi-token "
            "prediction; leave that out with --drop-mtp (drop_mtp=True)",
        )
    with model_folder(folder, overwrite=overwrite, holds_model=_holds_model) as scratch:
        _call(FORMATS[format].module.write, format, options, stored, scratch)


def _holds_model(folder: Path) -> bool:
    try:
        detect_format(folder)
    except InputError:
        return False
    return True


def fitting_formats(config: ModelConfig) -> list[str]:
    """The formats that `write_model` can write this model in."""
    return [format for format in WRITABLE if FORMATS[format].whole and _fits(format, config, {})]


def _fits(format: str, config: ModelConfig, options: Mapping[str, Any]) -> bool:
    try:
        with warnings.catch_warnings(action="ignore", category=Notice):
            family = {"family": options.get("family")} if format == "hf" else {}
            FORMATS[format].check_export(config, **family)
    except InputError:
        return False
    return True


def cast(stored: StoredModel, dtype: str) -> StoredModel:
    """The model in another type. Routers and the scan's small weights stay float32."""
    known = DTYPES.values()
    if dtype not in known:
        raise InputError(f"there is no weight type {dtype!r}; {suggestion(dtype, known)}")
    specs = weight_specs(stored.config)

    def narrowed(read: Read, name: str) -> np.ndarray:
        weight, keeps = read(name), name in specs and specs[name].float32
        try:
            with np.errstate(over="raise"):
                return weight.astype(numpy_dtype("float32" if keeps else dtype))
        except FloatingPointError:
            raise InputError(f"{name} has values too large for {dtype}; use bfloat16") from None

    if adapter := stored.adapter:
        adapter = dataclasses.replace(adapter, read=functools.partial(narrowed, adapter.read))
    return dataclasses.replace(
        stored, read=functools.partial(narrowed, stored.read), adapter=adapter
    )


def _detect(source: PathLike) -> tuple[Path, str]:
    if is_run(source):
        raise InputError(
            f"{source} is a training run; make a model folder of it with: "
            f"jaxmodel convert {shlex.quote(str(source))} MODEL"
        )
    folder = locate(source, ["config.json"])
    return folder, detect_format(folder)


def detect_format(folder: Path) -> str:
    """The name of a folder's format."""
    path = folder / "config.json"
    if path.exists() or path.is_symlink():
        settings = read_json(path)
        for name, format in FORMATS.items():
            if format.has_config_json and format.module.matches(settings):
                return name
    for name, format in FORMATS.items():
        if not format.has_config_json and format.module.detect(folder):
            return name
    if path.exists():
        raise InputError(f"{path} is of no known format; a Hugging Face one needs a 'model_type'")
    if run := enclosing_run(folder):
        raise InputError(
            f"{folder} is part of a run; name {run}, and for an older checkpoint "
            "use jaxmodel convert --step"
        )
    raise InputError(
        f"{folder} is not a model folder: it has neither a config.json nor a Megatron checkpoint"
    )


def _read_config(module: ModuleType, folder: Path) -> tuple[dict[str, Any], ModelConfig]:
    settings = read_json(folder / "config.json")
    try:
        return settings, module.read_config(settings)
    except InputError as error:
        raise InputError(f"{folder / 'config.json'}: {error}") from None


def _call(function: Callable[..., Any], format: str, options: Mapping[str, Any], *args: Any) -> Any:
    """Call a format's `read` or `write`, refusing an option that it does not take."""
    parameters = inspect.signature(function).parameters.values()
    known = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    for name in options:
        if name not in known:
            fix = suggestion(name, known) if known else "leave it out"
            verb = "reading" if function.__name__ == "read" else "writing"
            raise InputError(f"{verb} the {format} format takes no option {name!r}; {fix}")
    return function(*args, **options)
