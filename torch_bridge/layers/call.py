"""The padding, documents, positions and cache slots of one call, in the form that branches use.

Real tokens move to the front of their row during a call. Left padding, right padding
and holes then all look alike, and no causal branch needs a padding mask. A call with a mask and
a cache reads the rows' lengths on the host, once, before the first layer. No layer does.
"""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from jaxmodel.support.errors import InputError
from torch_bridge.cache import Cache
from torch_bridge.tensors import to_tensor


class Call:
    """One call of a model or a layer. Making it advances the cache's counters.

    Args:
        span: Makes it a step that can be captured: one token a row, which attends to this many
            cache slots under a mask. Nothing then depends on the host's copy of the lengths, and
            the caller checks and advances that copy.

    Attributes:
        lengths: Each row's number of real tokens, which come first. None means no padding.
        segment_ids: They never decrease along a row, and padding repeats the last real id. The
            first document of a row continues the cache, unless `restarts` marks the row.
        restarts: True for rows whose first token starts a new document. None means no row.
        offset: The cache slot of the first token, if all rows agree on it.
        kv_length: How many cache slots this call attends to.
        longest_past: No row of the cache has more earlier tokens that this call could attend to.
        starts: The index of the first token of each token's document. None means 0.
        shared: Tensors that layers compute once and share, such as rotary tables.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        device: torch.device,
        *,
        mask: Any = None,
        segment_ids: Any = None,
        positions: Any = None,
        cache: Cache | None = None,
        taps: bool = False,
        position_limit: int | None = None,
        span: int | None = None,
    ) -> None:
        self.batch, self.seq = shape[:2]
        if self.batch == 0 or self.seq == 0:
            raise InputError(f"the input is empty, with {self.batch} rows of {self.seq} tokens")
        self.device, self.cache, self.taps = device, cache, taps
        self.shared: dict[object, Any] = {}
        self.lengths: Tensor | None = None
        self.segment_ids: Tensor | None = None
        self.restarts: Tensor | None = None
        self.offset: int | None = 0
        self.kv_length, self.longest_past = self.seq, 0
        self._order: Tensor | None = None
        self.starts: Tensor | None = None
        self._past: Tensor | None = None
        self._positions: Tensor | None = None

        if cache is not None and span is not None:
            self._place(cache, span - 1, None)
            self._advance_cache(cache, None)
            return
        mask = self._checked("mask", mask)
        segment_ids = self._checked("segment_ids", segment_ids)
        positions = self._checked("positions", positions)
        lengths = None if cache is None else self._read_cache(cache, mask)
        if mask is not None:
            mask = mask.to(device).bool()
            self.lengths = mask.sum(1)
            # Float keys, since an NPU sorts integers on its slow cores.
            self._order = torch.argsort((~mask).float(), dim=1, stable=True)
        if segment_ids is not None:
            segment_ids = self.compact(segment_ids.to(device).long())
            self._find_documents(segment_ids, cache)
        if positions is not None:
            self._positions = self.compact(positions.to(device).long())
        if position_limit:
            self._check_positions(position_limit)
        if cache is not None and lengths is not None:  # Last, so that an error changes nothing.
            cache.host_length[:] = lengths
            self._advance_cache(cache, segment_ids)

    def _checked(self, name: str, value: Any) -> Tensor | None:
        if value is None:
            return None
        tensor = to_tensor(value)
        if tensor.shape != (self.batch, self.seq):
            raise InputError(
                f"{name} must have the shape (batch, seq) = {(self.batch, self.seq)}, "
                f"not {tuple(tensor.shape)}; causality needs no mask"
            )
        return tensor

    def _read_cache(self, cache: Cache, mask: Tensor | None) -> np.ndarray:
        """Find where the new tokens go in the cache. Returns the rows' lengths with them."""
        before = cache.host_length
        counts = np.full(self.batch, self.seq) if mask is None else mask.bool().sum(1).cpu().numpy()
        after = cache.lengths_after(counts)
        longest = int(before.max())
        self._place(cache, longest, longest if longest == before.min() and mask is None else None)
        return after

    def _place(self, cache: Cache, longest_past: int, offset: int | None) -> None:
        self.longest_past, self.offset = longest_past, offset
        # Padding that lies past the end lands in one spare slot.
        self.kv_length = min(longest_past + self.seq, cache.max_length + 1)
        if offset is None:
            self._past = cache.length.clone()
        if cache.has_documents:
            self.starts = cache.start[:, None]

    def _find_documents(self, ids: Tensor, cache: Cache | None) -> None:
        """Number each row's documents, and find the slot at which each token's began."""
        previous = ids[:, :1] if cache is None else cache.segment[:, None]
        is_first = ids != torch.cat([previous, ids[:, :-1]], dim=1)
        if self.mask is not None:
            is_first &= self.mask
        self.segment_ids = is_first.cumsum(1, dtype=torch.int32)
        # A document's first token writes its slot under the document's number. Others add zero.
        # In int32, since an NPU scatters int64 on its slow cores.
        firsts = self.segment_ids.new_zeros(self.batch, self.seq + 1)
        if self.starts is not None:
            firsts[:, :1] = self.starts
        numbers = self.segment_ids.long()
        firsts.scatter_add_(1, numbers, (self.indices * is_first).int())
        self.starts = firsts.gather(1, numbers).long()
        self.restarts = is_first[:, 0]

    def _check_positions(self, limit: int) -> None:
        if self._positions is None and self.kv_length <= limit:
            return
        used = self.positions if self.mask is None else self.positions * self.mask
        for position in (int(used.min()), int(used.max())):
            if not 0 <= position < limit:
                raise InputError(
                    f"the position {position} is outside the model's max_length of {limit}"
                )

    def _advance_cache(self, cache: Cache, ids: Tensor | None) -> None:
        cache.length.add_(self.seq if self.lengths is None else self.lengths)
        if ids is not None and self.starts is not None:
            last = self.last(ids)[:, 0]
            if self.lengths is not None:
                last = torch.where(self.lengths > 0, last, cache.segment)
            cache.start.copy_(self.starts[:, -1])
            cache.segment.copy_(last)
            cache.has_documents = True

    @cached_property
    def indices(self) -> Int[Tensor, "#batch seq"]:
        """How many real tokens of its row come before each token."""
        first = self.offset or 0
        steps = torch.arange(first, first + self.seq, device=self.device)[None]
        return steps if self._past is None else self._past[:, None] + steps

    @cached_property
    def slots(self) -> Int[Tensor, "#batch seq"]:
        """Where each token's key goes in the cache."""
        return self.indices.clamp(max=self.kv_length - 1)

    @cached_property
    def positions(self) -> Int[Tensor, "#batch seq"]:
        """The caller's, or else a count of real tokens that restarts with each document."""
        if self._positions is not None:
            return self._positions
        return self.indices if self.starts is None else self.indices - self.starts

    @cached_property
    def sequence_lengths(self) -> int | Int[Tensor, "batch #seq"]:
        """How long the sequence is that each token belongs to.

        On a cache that is how long it may grow, since the keys there cannot be rotated again.
        """
        if (cache := self.cache) is not None:
            return cache.max_length if cache.rope_lengths is None else cache.rope_lengths[:, None]
        if self.segment_ids is not None:
            numbers = self.segment_ids.long()
            real = torch.ones_like(self.segment_ids) if self.mask is None else self.mask.int()
            counts = real.new_zeros(self.batch, self.seq + 1).scatter_add_(1, numbers, real)
            return counts.gather(1, numbers)
        if self.mask is None and self._positions is None:
            return self.seq
        used = self.positions if self.mask is None else self.positions * self.mask
        return used.amax(1, keepdim=True) + 1

    @cached_property
    def mask(self) -> Bool[Tensor, "batch seq"] | None:
        """True on real tokens."""
        if self.lengths is None:
            return None
        return torch.arange(self.seq, device=self.device) < self.lengths[:, None]

    @cached_property
    def visible(self) -> Bool[Tensor, "batch seq kv_length"] | None:
        """The keys that each token may see, itself among them. None means plainly causal."""
        if self.offset is not None and self.starts is None:
            return None
        keys = torch.arange(self.kv_length, device=self.device)
        visible = keys <= self.slots.expand(self.batch, -1)[..., None]
        if self.starts is None:
            return visible
        return visible & (keys >= self.starts[..., None])

    def compact(self, x: Shaped[Tensor, "batch seq ..."]) -> Shaped[Tensor, "batch seq ..."]:
        """Move each row's real tokens to its front."""
        return x if self._order is None else _gather_tokens(x, self._order)

    def restore(self, x: Shaped[Tensor, "batch seq ..."]) -> Shaped[Tensor, "batch seq ..."]:
        """Undo `compact`: put tokens back where the caller had them."""
        if self._order is None:
            return x
        return _gather_tokens(x, self._inverse_order)

    def restore_aux(self, aux: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: self.restore(x) if x.ndim else x for name, x in aux.items()}

    @cached_property
    def _inverse_order(self) -> Int[Tensor, "batch seq"]:
        assert self._order is not None
        return torch.argsort(self._order.float(), dim=1)

    def last(self, x: Shaped[Tensor, "batch seq ..."]) -> Shaped[Tensor, "batch 1 ..."]:
        """The last real token of each row."""
        if self.lengths is None:
            return x[:, -1:]
        return _gather_tokens(x, (self.lengths[:, None] - 1).clamp(min=0))


def _gather_tokens(
    x: Shaped[Tensor, "batch seq ..."], indices: Int[Tensor, "batch taken"]
) -> Shaped[Tensor, "batch taken ..."]:
    """`x[row, indices[row]]` for each row."""
    spread = indices.view(*indices.shape, *[1] * (x.ndim - 2)).expand(-1, -1, *x.shape[2:])
    return x.gather(1, spread)
