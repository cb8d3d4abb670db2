"""A cache whose rows are slots: each holds a running reply, a kept state, or nothing."""

from typing import NamedTuple

import numpy as np

from jaxmodel.formats.replies import Reply
from torch_bridge.step import Decoder


class _Kept(NamedTuple):
    """What a finished reply's state has read, and the length that chose its rotary tables."""

    tokens: np.ndarray
    rope_length: int


class Slots:
    """Running replies fill the first slots without gaps, so that a step works on plain slices.

    A prompt that takes several calls to read waits in the last slot, out of the steps' way. Other
    slots may keep the state of a finished reply, until their room is needed; the oldest goes first.

    A slot's keys are zero beyond those that its user wrote. A mask alone would not do: a weight of
    zero times an earlier user's NaN is NaN.

    Attributes:
        running: The reply in each of the first slots.
        long: The reply in the last slot whose prompt is partly read, if any.
    """

    def __init__(self, model: Decoder, count: int, max_length: int) -> None:
        self.count, self.cache = count, model.init_cache(count, max_length)
        self.running: list[Reply] = []
        self.long: Reply | None = None
        self._kept: dict[int, _Kept] = {}  # By slot, oldest first.
        self._padded = np.zeros(count, np.int64)  # How far padding has written keys.
        # Up to the shortest original length, all rotary tables are alike.
        self._alike = min((x.original_length for x in model.config.length_scalings), default=0)
        if model.config.rope_seq_len is None:
            self.cache.rope_lengths = self.cache.length.clone()

    def reusable(self, reply: Reply) -> int:
        """How many of the prompt's tokens a kept state could stand in for."""
        slot = self._match(reply)
        return 0 if slot is None else len(self._kept[slot].tokens)

    def add(self, reply: Reply, *, long: bool = False) -> None:
        """Give it a slot, which is empty or holds a state that has read a prefix of its prompt."""
        slot, match = self.count - 1 if long else len(self.running), self._match(reply)
        if match is None:
            self._vacate(range(slot, slot + 1))
            self._clear(slot)
        else:
            reply.reused = len(self._kept.pop(match).tokens)
            self._bring(match, slot)
        if self.cache.rope_lengths is not None:
            self.cache.rope_lengths[slot].fill_(reply.final_length)
        if long:
            self.long = reply
        else:
            self.running.append(reply)

    def start_long(self) -> None:
        """The long prompt is read, or given up, and its reply joins the running ones."""
        assert self.long
        self._bring(self.count - 1, len(self.running))
        self.running.append(self.long)
        self.long = None

    def remove(self, slot: int, *, keep: bool) -> None:
        """Take out a running reply. The last one moves into its slot."""
        reply, last = self.running[slot], len(self.running) - 1
        if keep:
            read = np.append(reply.prompt, np.array(reply.tokens, np.int32))
            kept = _Kept(read[: self.cache.host_length[slot]], self._rope_length(reply))
            self._copy(last, slot, swap=True)
            self._kept[last] = kept
        else:
            self._copy(last, slot)
            if reply.error:  # Or its NaN would go on through the steps' spare rows.
                self._clear(last)
        self.running[slot] = self.running[last]
        self.running.pop()

    def make_spare(self, rows: int) -> None:
        """Let a step run on the first `rows` slots, though not all of them have a reply."""
        used, lengths = len(self.running), self.cache.host_length
        if rows > used:
            self._vacate(range(used, rows))
            for index in np.flatnonzero(lengths[used:rows] > lengths[:used].max()):
                self._clear(used + int(index))  # It would widen the attention, and overrun at last.

    def note_padding(self, start: int, stop: int, width: int) -> None:
        """Call it before these slots read `width` tokens each, some of which may be padding."""
        padded = self._padded[start:stop]
        np.maximum(padded, self.cache.host_length[start:stop] + width, out=padded)

    def _match(self, reply: Reply) -> int | None:
        """The longest state that leaves a token to read, since logits are not kept."""
        prompt, rope_length = reply.prompt, self._rope_length(reply)
        found = {
            slot: len(kept.tokens)
            for slot, kept in self._kept.items()
            if len(kept.tokens) < len(prompt)
            and kept.rope_length == rope_length
            and np.array_equal(kept.tokens, prompt[: len(kept.tokens)])
        }
        return None if reply.score_prompt else max(found, key=found.__getitem__, default=None)

    def _rope_length(self, reply: Reply) -> int:
        return 0 if self.cache.rope_lengths is None else max(reply.final_length, self._alike)

    def _bring(self, source: int, target: int) -> None:
        """Move a state. One that is kept in the target takes the source's place."""
        self._copy(source, target, swap=target in self._kept)
        self._rename_kept(target, source)

    def _vacate(self, slots: range) -> None:
        """Move the states kept in these slots to others, and drop the oldest if need be."""
        idle = range(len(self.running), self.count - (self.long is not None))
        while inside := [slot for slot in self._kept if slot in slots]:
            free = [slot for slot in idle if slot not in slots and slot not in self._kept]
            if free:
                self._copy(inside[-1], free[-1])
                self._rename_kept(inside[-1], free[-1])
            else:
                del self._kept[next(iter(self._kept))]

    def _rename_kept(self, old: int, new: int) -> None:
        self._kept = {new if slot == old else slot: kept for slot, kept in self._kept.items()}

    def _written(self, slot: int) -> int:
        return int(max(self._padded[slot], self.cache.host_length[slot]))

    def _clear(self, slot: int) -> None:
        if written := self._written(slot):
            for tensor in self.cache.tensors_of(slot, written):
                tensor.zero_()
        self._padded[slot] = self.cache.host_length[slot] = 0

    def _copy(self, source: int, target: int, *, swap: bool = False) -> None:
        if source == target:
            return
        # As far as either was written, so that the source's zeros replace the target's keys.
        written = max(self._written(source), self._written(target))
        tensors = (self.cache.tensors_of(slot, written) for slot in (source, target))
        for ours, theirs in zip(*tensors, strict=True):
            before = theirs.clone() if swap else None
            theirs.copy_(ours)
            if before is not None:
                ours.copy_(before)
        for counts in (self._padded, self.cache.host_length):
            counts[[target, source]] = counts[[source, target if swap else source]]
