"""Assembling a global, sharded batch from the rows that each host reads."""

from collections.abc import Mapping

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxmodel.sharding import sharding
from jaxmodel.support.errors import InputError


def batch_sharding(mesh: Mesh | None, batch_size: int) -> NamedSharding | None:
    """Rows are sharded over the data axes. The sequence axis is not, since token ids are small."""
    return sharding(mesh, ("batch",), (batch_size,))


def host_rows(mesh: Mesh | None, batch_size: int) -> list[int]:
    """The rows of each batch that this host's devices hold. It need not read the others."""
    layout = batch_sharding(mesh, batch_size)
    rows = range(batch_size)
    if layout is None:
        return list(rows)
    indices = layout.addressable_devices_indices_map((batch_size,)).values()
    return sorted({row for index in indices if index for row in rows[index[0]]})


def shard_batch(
    batch: Mapping[str, np.ndarray], mesh: Mesh | None, *, batch_size: int | None = None
) -> dict[str, jax.Array]:
    """Place a batch on the mesh. Given `batch_size`, `batch` holds only the `host_rows`."""
    given = len(next(iter(batch.values())))
    rows = host_rows(mesh, batch_size) if batch_size else list(range(given))
    if given != len(rows):
        raise InputError(f"this host holds {len(rows)} rows of the batch, and was given {given}")
    size = batch_size or given
    layout = batch_sharding(mesh, size)
    if layout is None:
        return jax.device_put(dict(batch))

    def place(local: np.ndarray) -> jax.Array:
        def shard(index: tuple[slice, ...] | None) -> np.ndarray:
            return local[np.searchsorted(rows, np.arange(size)[index[0] if index else ...])]

        return jax.make_array_from_callback((size, *local.shape[1:]), layout, shard)

    return {name: place(np.asarray(array)) for name, array in batch.items()}
