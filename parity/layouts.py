"""The ways in which the same tokens are run: plain, with padding, and as packed documents."""

import dataclasses

import numpy as np
from jaxtyping import Bool, Int
from numpy.typing import ArrayLike

from jaxmodel.support.errors import InputError

_RIGHT_PADDING = 3  # Fewer than the decoded tokens, so that a row ends while it decodes.
_SHORT_DOCUMENT = 2  # Shorter than a conv's window.


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """The padding and the documents of a batch, as both frameworks' models take them."""

    mask: Bool[np.ndarray, "batch seq"] | None = None
    segment_ids: Int[np.ndarray, "batch seq"] | None = None

    @property
    def name(self) -> str:
        if self.segment_ids is not None:
            return "packed"
        return "plain" if self.mask is None else "padded"

    def arguments(self, span: slice = slice(None)) -> dict[str, np.ndarray]:
        """The keywords of a call on this part of the sequence."""
        return {name: x[:, span] for name, x in vars(self).items() if x is not None}

    def real(self, shape: tuple[int, ...]) -> Bool[np.ndarray, "batch seq"]:
        return np.ones(shape[:2], bool) if self.mask is None else self.mask

    def positions(self, shape: tuple[int, ...]) -> Int[np.ndarray, "batch seq"]:
        """Each real token's place in its document, and 0 for padding."""
        positions = np.zeros(shape[:2], np.int32)
        for row, real in enumerate(self.real(shape)):
            steps = np.arange(real.sum())
            ids = 0 * steps if self.segment_ids is None else self.segment_ids[row, real]
            begins = np.diff(ids, prepend=ids[:1]) != 0
            positions[row, real] = steps - np.maximum.accumulate(steps * begins)
        return positions


PLAIN = Layout()


def own_layouts(batch: int, length: int) -> list[Layout]:
    """Padding on the left and the right, and documents that end in and at a chunk's edge."""
    mask, begins = np.ones((batch, length), bool), np.zeros((batch, length), bool)
    for row in range(batch):
        if row % 2 == 0:
            mask[row, : max(length // (4 + row), 1)] = False
        if row % 2 or batch == 1:
            mask[row, length - min(_RIGHT_PADDING, length // 3) :] = False
        inside, edge = length // (3 + row) | 1, 1 << (length - 1).bit_length() - 1
        cuts = {inside + _SHORT_DOCUMENT} if row % 2 == 0 else set()
        cuts |= {inside, edge} if row % 2 or batch == 1 else {inside}
        begins[row, [cut for cut in cuts if cut < length]] = True
    return [Layout(mask=mask), Layout(segment_ids=begins.cumsum(1, dtype=np.int32))]


def given_layouts(
    shape: tuple[int, ...], mask: ArrayLike | None, segment_ids: ArrayLike | None
) -> list[Layout]:
    """The one layout that a caller's arrays describe, if there are any."""

    def checked(name: str, value: ArrayLike) -> np.ndarray:
        try:
            array = np.asarray(value)
        except ValueError:
            raise InputError(f"the rows of {name} must be equally long") from None
        if array.shape != shape or array.dtype.kind not in "biu":
            raise InputError(
                f"{name} must be integers or booleans with the shape of tokens, {shape}, "
                f"not {array.dtype} {array.shape}"
            )
        return array

    real = None if mask is None else checked("mask", mask).astype(bool)
    if real is not None and not real.any():
        raise InputError("mask must be true on real tokens, and it is false on all")
    ids = None if segment_ids is None else checked("segment_ids", segment_ids).astype(np.int32)
    return [] if real is None and ids is None else [Layout(real, ids)]
