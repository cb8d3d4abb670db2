"""Giving a layout to someone else's code, under the argument names that it declares."""

import inspect
from collections.abc import Callable

import numpy as np

from parity.layouts import Layout

_MASKS = ("mask", "attention_mask", "key_padding_mask", "src_key_padding_mask")
_DOCUMENTS = ("segment_ids", "seq_idx", "document_ids")
_POSITIONS = ("positions", "position_ids")


class Arguments:
    """What a function takes after its input. `**kwargs` does not count: it may ignore them.

    Args:
        skip: How many leading arguments the caller fills itself.
        also: Names that the function is known to honour in its `**kwargs`.
    """

    def __init__(self, function: Callable, *, skip: int = 1, also: tuple[str, ...] = ()) -> None:
        declared = list(inspect.signature(function).parameters.values())[skip:]
        self.names = {one.name for one in declared} | set(also)
        self._required = {one.name for one in declared if one.default is one.empty}

    def refusal(self, layout: Layout) -> str | None:
        """Why the function cannot be given this layout, as a sentence without its subject."""
        for array, names in ((layout.mask, _MASKS), (layout.segment_ids, _DOCUMENTS)):
            if array is not None and self.names.isdisjoint(names):
                return f"has no argument named {', '.join(names[:-1])} or {names[-1]}"
        return None

    def of(self, layout: Layout, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
        """The arrays that the layout needs, and neutral ones where the function has no default."""
        real, ids = layout.real(shape), layout.segment_ids
        masks = dict(zip(_MASKS, (real, real.astype(np.int64), ~real, ~real), strict=True))
        documents = dict.fromkeys(
            _DOCUMENTS, np.zeros(real.shape, np.int32) if ids is None else ids
        )
        positions = dict.fromkeys(_POSITIONS, layout.positions(shape).astype(np.int64))
        return {
            name: array.copy()
            for arrays, needed in (
                (masks, layout.mask is not None),
                (documents, ids is not None),
                (positions, layout.name != "plain"),
            )
            for name, array in arrays.items()
            if name in (self.names if needed else self._required)
        }
