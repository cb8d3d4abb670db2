"""Opening what the user names as a model: a run folder, a model folder or a hub id."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

from jaxmodel.checkpoint.errors import CheckpointRemoved
from jaxmodel.checkpoint.frozen import FrozenWeights, base_name
from jaxmodel.checkpoint.runs import RECORD, RunFolder
from jaxmodel.checkpoint.weight_reader import WeightReader
from jaxmodel.config import ModelConfig
from jaxmodel.config.weights import weight_specs
from jaxmodel.formats import folders
from jaxmodel.formats.adapters import Adapter
from jaxmodel.formats.run_paths import is_run
from jaxmodel.formats.stored import StoredModel
from jaxmodel.support.errors import InputError, notice, require
from jaxmodel.support.files import PathLike, is_remote

Result = TypeVar("Result")
_RETRIES = 3


def open_source(
    source: PathLike,
    *,
    step: int | None = None,
    base: PathLike | None = None,
    adapter: PathLike | None = None,
    **options: Any,
) -> StoredModel:
    """A run's checkpoint of `step`, by default its newest, or what `formats.open_model` opens."""
    if not is_run(source):
        for what, value in (("a step", step), ("a base", base)):
            require(value is None, f"{what} needs a run folder, and {source} is none; leave it out")
        return folders.open_model(source, adapter=adapter, **options)
    if options:
        raise InputError(f"{source} is a run folder, which takes no {', '.join(options)}")
    return folders.with_adapter(open_run(source, step=step, base=base), adapter)


def open_run(
    path: PathLike, *, step: int | None = None, base: PathLike | None = None
) -> StoredModel:
    """The weights of a checkpoint, with any adapter merged. `base` is where its base lies now."""
    folder = RunFolder(path)
    if is_remote(path) and not folder.has_record():
        raise InputError(
            f"{folder} has no {RECORD}, and only run folders are read from a bucket; "
            "check the path, or copy the model to a disk"
        )
    record = folder.read_record()
    model, assets = record.config.model, folder.read_assets()
    trained = WeightReader(functools.partial(folder.reading, folder.chosen_step(step)), record)
    require(
        base is None or record.needs_base, f"{folder} holds all its weights; leave out the base"
    )
    if not record.base:
        return StoredModel(model, trained, assets)
    frozen = FrozenWeights(folder, record, [os.fspath(base)] if base else ())
    specs = record.config.tuning.apply(weight_specs(model))
    original = record.ancestor.model if record.ancestor else None
    if original and record.base.vocab_size:
        original = original.replace(vocab_size=record.base.vocab_size)
    adapter = dataclasses.replace(
        Adapter.of(specs, trained),
        base=base_name(frozen.names) if record.needs_base else None,
        base_config=original,
    )
    return StoredModel(model, adapter.merged(frozen, specs), assets, adapter)


def open_config(source: PathLike, **options: Any) -> tuple[str, ModelConfig]:
    """A source's format and config. Of a hub model, this fetches only `config.json`."""
    if is_run(source) or {"step", "base"} & set(options):
        return "run", open_source(source, **options).config
    return folders.open_config(source, **options)


def on_newest_checkpoint(open_and_read: Callable[[], Result]) -> Result:
    """Call the function, and retry if a live run deletes the checkpoint that it is reading."""
    for _ in range(_RETRIES):
        try:
            return open_and_read()
        except CheckpointRemoved as error:
            notice(f"{error.checkpoint} was deleted while it was read, so the newest is taken")
    return open_and_read()
