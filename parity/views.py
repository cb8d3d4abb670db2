"""Reading someone else's array as (batch, seq, width), whatever the order of its tokens."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from parity.metrics import token_errors


class View(NamedTuple):
    """One reading of an array.

    Attributes:
        rows: Where each token is in the array, once that is flattened to (tokens, width).
        scale: A constant factor that the array has yet to be multiplied by.
    """

    rows: Int[np.ndarray, "batch seq"]
    channels_first: bool = False
    scale: float = 1

    def read(self, array: np.ndarray) -> np.ndarray:
        array = self._channels_last(array)
        return array.reshape(-1, array.shape[-1])[self.rows] * self.scale

    def written(
        self,
        array: np.ndarray,
        values: Float[np.ndarray, "batch seq width"],
        real: Bool[np.ndarray, "batch seq"],
    ) -> np.ndarray:
        """A copy of the array whose real tokens have these values."""
        copy = np.array(self._channels_last(array), order="C")
        copy.reshape(-1, copy.shape[-1])[self.rows[real]] = values[real] / self.scale
        return self._channels_last(copy)

    def _channels_last(self, array: np.ndarray) -> np.ndarray:
        return array.swapaxes(1, 2) if self.channels_first else array


def views(
    shape: tuple[int, ...], width: int, real: Bool[np.ndarray, "batch seq"], *, inner: bool = False
) -> Iterator[View]:
    """The readings that an array of this shape allows, the usual one first.

    An `inner` array, which no caller sees, may also have its padding removed or moved to the end.
    """
    (batch, seq), size, count = real.shape, real.size, int(real.sum())
    order, leading = np.arange(size).reshape(batch, seq), shape[:-1]
    if shape[-1:] == (width,):
        if leading in ((batch, seq), (size,), (1, size)):
            yield View(order)
        if leading in ((seq, batch), (size,), (size, 1)):
            yield View(order.reshape(seq, batch).T)
        if inner and count < size and leading == (batch, seq):
            yield View(order[:, :1] + real * (real.cumsum(1) - 1))
        if inner and count < size and leading in ((count,), (1, count)):
            yield View(real * (real.cumsum().reshape(batch, seq) - 1))
    if shape == (batch, width, seq):
        yield View(order, channels_first=True)


def best_reading(
    readings: Sequence[tuple[np.ndarray, View]],
    want: np.ndarray,
    real: Bool[np.ndarray, "batch seq"],
) -> tuple[np.ndarray, View]:
    """The first reading, unless another is at least twice as near to what JAX computed."""
    if len(readings) == 1:
        return readings[0]
    errors = [token_errors(view.read(array), want, real).mean() for array, view in readings]
    return readings[int(np.argmin([errors[0] / 2, *errors[1:]]))]
