"""`load` and `save`."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxmodel import formats
from jaxmodel.checkpoint.sources import on_newest_checkpoint, open_source
from jaxmodel.config import ModelConfig
from jaxmodel.formats.stored import StoredModel
from jaxmodel.layers.module import weight_locations
from jaxmodel.model import Model
from jaxmodel.model.weights import from_stored, host_reader, to_stored
from jaxmodel.support.errors import InputError, require
from jaxmodel.support.files import PathLike

_WRITTEN, _FAILED = -1, -2


def load(
    source: PathLike,
    *,
    dtype: DTypeLike = "float32",
    weight_dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
    max_length: int | None = None,
    rope_length: int | None = None,
    kernels: Literal["auto", "reference"] | None = None,
    step: int | None = None,
    adapter: PathLike | None = None,
    **options: Any,
) -> Model:
    """Load a run folder, a model folder of any format, or a Hugging Face hub id.

    Args:
        dtype: The type of the computation.
        weight_dtype: That of the weights, which is `dtype` by default. Train them in "float32".
        mesh: Weights go straight into their shards on it.
        max_length: Replaces the config's field of that name, as `rope_length` does.
        kernels: Replaces the stored choices. `jax.jvp` and second derivatives need "reference".
        step: A run's checkpoint other than the newest.
        adapter: A PEFT folder of LoRA weights, which are merged in. A run's own always are.
        options: `base`, where the base model of a LoRA run has moved to; or the settings that a
            Megatron checkpoint does not store, for which see docs/megatron.md.
    """

    def read() -> Model:
        stored = open_source(source, step=step, adapter=adapter, **options)
        config = _with_max_length(stored.with_rope_length(rope_length).config, max_length)
        config = config.with_kernels(kernels) if kernels else config
        stored = dataclasses.replace(stored, config=config)
        return from_stored(stored, dtype=dtype, weight_dtype=weight_dtype, mesh=mesh)

    return on_newest_checkpoint(read)


def _with_max_length(config: ModelConfig, max_length: int | None) -> ModelConfig:
    if max_length in (None, config.max_length):
        return config
    require(
        not config.learned_positions,
        f"the model has learned {config.max_length} positions, so max_length cannot change",
    )
    return config.replace(max_length=max_length)


def save(
    model: Model,
    folder: PathLike,
    *,
    format: str = "native",
    overwrite: bool = False,
    **options: Any,
) -> None:
    """Write a model folder, atomically, as "native", "hf", "megatron" or "blackmamba".

    LoRA adapters are merged in, or with "peft" are written alone.

    `overwrite` replaces a model in the folder, and leaves its other files. With several hosts, all
    call this: the first writes each weight as it is gathered, and all return once it is done.
    """
    if not isinstance(model, Model):
        raise InputError(
            f"save takes a jaxmodel.Model, not a {type(model).__name__}; a model folder needs the "
            "embedding and the head, so keep other modules with Orbax, from nnx.state(module)"
        )

    def write(stored: StoredModel) -> None:
        formats.write_model(stored, folder, format=format, overwrite=overwrite, **options)

    if jax.process_count() == 1:
        write(to_stored(model))
    else:
        _write_on_first_host(model, write)


def _write_on_first_host(model: Model, write: Callable[[StoredModel], None]) -> None:
    """Gathering is collective, so the writer announces each weight that it is about to read."""
    names, fetch = list(weight_locations(model)), host_reader(model)

    def announce(number: int) -> int:
        return int(multihost_utils.broadcast_one_to_all(np.int32(number)))

    if jax.process_index() > 0:
        while (number := announce(0)) >= 0:
            fetch(names[number])
        if number == _FAILED:
            raise InputError("process 0 could not write the model; its output says why")
        return

    def read(name: str) -> np.ndarray:
        announce(names.index(name))
        return fetch(name)

    outcome = _FAILED
    try:
        write(to_stored(model, read))
        outcome = _WRITTEN
    finally:
        announce(outcome)
