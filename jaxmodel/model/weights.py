"""Between a model and a stored one."""

import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxmodel.config.weights import weight_specs
from jaxmodel.formats.adapters import Adapter, Read
from jaxmodel.formats.stored import StoredModel
from jaxmodel.layers.module import weight_locations
from jaxmodel.model.language import Model
from jaxmodel.ops.kernels import portable


def from_stored(
    stored: StoredModel,
    *,
    dtype: DTypeLike = "float32",
    weight_dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
) -> Model:
    """Read one array at a time, straight into its shards. `weight_dtype` is `dtype` by default."""
    return Model.from_arrays(
        portable(stored.config),
        stored.read,
        weight_dtype=weight_dtype or dtype,
        mesh=mesh,
        dtype=dtype,
        assets=stored.assets,
    )


def host_reader(model: Model) -> Read:
    """Fetches one weight, or an adapter's factor. With several hosts, all must read alike."""
    locations = weight_locations(model)

    def read(name: str) -> np.ndarray:
        weight = locations[name].read()
        if weight.is_fully_addressable:
            return np.asarray(weight)
        return multihost_utils.process_allgather(weight, tiled=True)

    return read


def to_stored(model: Model, read: Read | None = None) -> StoredModel:
    """A view that fetches one weight at a time through `read`, with any adapter merged in."""
    read = read or host_reader(model)
    if not model.tuning.lora:
        return StoredModel(model.config, read, model.assets)
    specs = model.tuning.apply(weight_specs(model.config))
    adapter = Adapter.of(specs, read)
    return StoredModel(model.config, adapter.merged(read, specs), model.assets, adapter)
