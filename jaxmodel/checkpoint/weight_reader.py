"""A checkpoint's weights, read one at a time. No JAX backend is started."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from etils import epath

from jaxmodel.checkpoint.record import Record
from jaxmodel.config.weights import weight_specs


class WeightReader:
    """Layers that were stored in one chunk are read together, and held until each is asked for."""

    def __init__(
        self, reading: Callable[[], AbstractContextManager[epath.Path]], record: Record
    ) -> None:
        """`reading` yields the checkpoint's path, and translates the errors raised inside it."""
        self._reading = reading
        self._specs = record.config.tuning.apply(weight_specs(record.config.model))
        self._stacks = record.stacks
        self._stack_of = {name: key for key, names in record.stacks.items() for name in names}
        self._unread: dict[str, np.ndarray] = {}

    def __call__(self, name: str) -> np.ndarray:
        shape = self._specs[name].shape
        with self._reading() as checkpoint:
            if name not in self._stack_of:
                return self._open(checkpoint, name, shape).read().result()
            if name not in self._unread:
                names = self._stacks[self._stack_of[name]]
                stack = self._open(checkpoint, self._stack_of[name], (len(names), *shape))
                chunk_layers = stack.chunk_layout.read_chunk.shape[0]
                first = names.index(name) // chunk_layers * chunk_layers
                layers = slice(first, first + chunk_layers)
                self._unread.update(zip(names[layers], stack[layers].read().result(), strict=True))
        return self._unread.pop(name)

    @functools.cached_property
    def _context(self) -> Any:
        from orbax.checkpoint import type_handlers

        return type_handlers.get_ts_context()

    def _open(self, checkpoint: epath.Path, key: str, shape: tuple[int, ...]) -> Any:
        """Orbax's own reader would start JAX, which fails on a host whose TPU is training."""
        import tensorstore
        from orbax.checkpoint import type_handlers  # It is slow to import.

        info = type_handlers.ParamInfo(
            name=f"weights.{key}",
            parent_dir=checkpoint,
            use_zarr3=True,
            ts_context=self._context,
        )
        spec = type_handlers.get_json_tspec_read(info, use_ocdbt=True)
        array = tensorstore.open(spec, open=True, context=self._context).result()
        if array.shape != shape:
            raise ValueError(f"{key} is {array.shape}, and the config says {shape}")
        return array
