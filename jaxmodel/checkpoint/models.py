"""`load` and `save`."""

from typing import Any

import jax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxmodel import formats
from jaxmodel.checkpoint.sources import open_source
from jaxmodel.config.weights import weight_specs
from jaxmodel.files import PathLike
from jaxmodel.formats.stored import StoredModel
from jaxmodel.model import Model
from jaxmodel.model.weights import from_stored, to_stored


def load(
    source: PathLike,
    *,
    dtype: DTypeLike = "float32",
    mesh: Mesh | None = None,
    rope_length: int | None = None,
    step: int | None = None,
    **options: Any,
) -> Model:
    """Load a run folder, a model folder of any format, or a Hugging Face hub id.

    Args:
        dtype: The type of the weights and of the computation.
        mesh: Weights go straight into their shards on it.
        rope_length: Replaces the config's field of that name.
        step: A run's checkpoint other than the newest.
        options: What a Megatron checkpoint cannot tell by itself; see docs/megatron.md.
    """
    stored = open_source(source, step=step, **options).with_rope_length(rope_length)
    return from_stored(stored, dtype=dtype, mesh=mesh)


def save(
    model: Model,
    folder: PathLike,
    *,
    format: str = "native",
    overwrite: bool = False,
    **options: Any,
) -> None:
    """Write a model folder, whole or not at all, as "native", "hf", "megatron" or "blackmamba".

    With several hosts, all call this: the weights are gathered, and the first host writes them.
    """
    stored = to_stored(model)
    if jax.process_count() > 1:
        # Gathering is collective, so it cannot follow the order in which one host writes.
        writes = jax.process_index() == 0
        gathered = ((name, stored.read(name)) for name in weight_specs(model.config))
        arrays = {name: array for name, array in gathered if writes}
        if not writes:
            return
        stored = StoredModel(stored.config, arrays.__getitem__, stored.assets)
    formats.write_model(stored, folder, format=format, overwrite=overwrite, **options)
