"""The keys that a call attends to: its own and the cache's, within a sliding window or not."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from torch_bridge.cache import State
from torch_bridge.layers.call import Call
from torch_bridge.ops import Operators

_BLOCK = 256
"""With a window, this many queries at a time attend to the keys that any of them sees."""

Stored = Float[Tensor, "batch slots heads width"]


class Block(NamedTuple):
    """Some queries, and the first `length` of the `keys` that they attend to.

    Attributes:
        visible: True where a query sees one of those. None means plainly causal.
    """

    queries: slice
    keys: slice
    length: int
    visible: Bool[Tensor, "batch queries length"] | None


def keys_seen(
    new: State, state: State | None, call: Call, window: int | None, ops: Operators
) -> tuple[State, list[Block]]:
    """The tensors to attend to, by name, and the blocks to do it in. `new` enters the state."""
    every = slice(None)
    if not window or window >= (call.cache.max_length if call.cache else call.seq):
        # Without a cache, padding comes after the real tokens, where causality hides it.
        if state:
            _append(ops, state, new, call)
        return state or new, [Block(every, every, call.kv_length, call.visible)]
    if not state:
        return new, _window_blocks(call, window, 0)
    past = min(call.longest_past, window)
    if call.seq == 1:  # It replaces the one key that it no longer sees, so the ring is read as is.
        _write_ring(ops, state, new, call, window)
        length = min(past + 1, window)
        return state, [Block(every, every, length, _visible_in_ring(call, window, length))]
    slots = (call.indices[:, :1] + torch.arange(-past, 0, device=call.device)) % window
    seen = {
        name: torch.cat([state[name].gather(1, _spread(slots, x)), x], 1) for name, x in new.items()
    }
    _write_ring(ops, state, new, call, window)
    return seen, _window_blocks(call, window, past)


def _visible_in_ring(call: Call, window: int, length: int) -> Bool[Tensor, "batch 1 length"] | None:
    if call.offset is not None and call.starts is None:
        return None
    key = "visible in ring", window
    if key not in call.shared:
        ages = (call.indices - torch.arange(length, device=call.device)) % window
        visible = call.indices - ages >= _starts(call)
        call.shared[key] = visible.expand(call.batch, -1).unsqueeze(1)
    return call.shared[key]


def _window_blocks(call: Call, window: int, past: int) -> list[Block]:
    """The keys are `past` earlier ones in their order, and then the call's own."""
    key = "window", window, past
    if key not in call.shared:
        blocks = call.shared[key] = []
        for first in range(0, call.seq, _BLOCK):
            queries = slice(first, min(first + _BLOCK, call.seq))
            low, high = max(past + first - window + 1, 0), past + queries.stop
            own = call.indices[:, queries, None]
            keys = call.indices[:, :1, None] + torch.arange(
                low - past, queries.stop, device=call.device
            )
            visible = (keys <= own) & (keys > own - window)
            visible = visible & (keys >= _starts(call).expand(-1, call.seq)[:, queries, None])
            blocks.append(
                Block(queries, slice(low, high), high - low, visible.expand(call.batch, -1, -1))
            )
    return call.shared[key]


def _starts(call: Call) -> Int[Tensor, "#batch #seq"]:
    return call.indices.new_zeros(1, 1) if call.starts is None else call.starts


def _write_ring(ops: Operators, state: State, new: State, call: Call, window: int) -> None:
    """Token i goes to slot `i % window`. Padding, and what would be overwritten, go to a spare."""
    key = "ring slots", window
    if key not in call.shared:
        slots = call.indices % window
        if call.lengths is not None or call.seq > window:
            count = call.seq if call.lengths is None else call.lengths[:, None]
            steps = torch.arange(call.seq, device=call.device)
            slots = torch.where((steps < count) & (steps >= count - window), slots, window)
        call.shared[key] = _flat_slots(slots, state)
    _write(ops, state, new, call.shared[key])


def _append(ops: Operators, state: State, new: State, call: Call) -> None:
    if call.offset is not None:
        for name, x in new.items():
            state[name].narrow(1, call.offset, call.seq).copy_(x)
        return
    if "slots" not in call.shared:
        call.shared["slots"] = _flat_slots(call.slots, state)
    _write(ops, state, new, call.shared["slots"])


def _flat_slots(slots: Int[Tensor, "#batch seq"], state: State) -> Int[Tensor, " batch*seq"]:
    """The slots' numbers if all rows of the state are laid end to end."""
    batch, size = next(iter(state.values())).shape[:2]
    return (slots + torch.arange(0, batch * size, size, device=slots.device)[:, None]).flatten()


def _write(ops: Operators, state: State, new: State, slots: Int[Tensor, " batch*seq"]) -> None:
    for name, x in new.items():
        ops.write_cache(state[name].view(-1, *x.shape[2:]), slots, x.flatten(0, 1))


def _spread(slots: Int[Tensor, "#batch count"], like: Stored) -> Tensor:
    return slots[..., None, None].expand(len(like), -1, *like.shape[2:])
