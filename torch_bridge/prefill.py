"""Reading pieces of prompts into neighbouring slots, and scoring them."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from jaxmodel.config.sampling import not_finite
from jaxmodel.formats.replies import NOT_FINITE, Logprobs, Reply
from torch_bridge.sampling import report
from torch_bridge.slots import Slots
from torch_bridge.step import Decoder

_SCORED_AT_ONCE = 128  # Bounds the memory of a prompt's logits.
# A call of its own costs a prompt about as much as this many tokens of padding.
_CPU_PADDING, _ACCELERATOR_PADDING = 32, 256


def groups(lengths: Sequence[int], chunk: int, device: torch.device) -> Iterator[range]:
    """Runs of prompts that one call reads: `chunk` tokens at most, with little padding."""
    allowed = _CPU_PADDING if device.type == "cpu" else _ACCELERATOR_PADDING
    start = width = 0
    for index, length in enumerate(lengths):
        before, after = (index - start) * width, (index - start + 1) * max(width, length)
        if index > start and (after > chunk or after - before - length > allowed):
            yield range(start, index)
            start, width = index, 0
        width = max(width, length)
    if lengths:
        yield range(start, len(lengths))


def read(
    model: Decoder, slots: Slots, start: int, replies: Sequence[Reply], chunk: int
) -> Float[Tensor, "rows hidden"]:
    """Read up to `chunk` more tokens of each prompt. Returns each one's last hidden state."""
    cache = slots.cache.rows(start, start + len(replies))
    done = cache.host_length.tolist()
    pieces = [reply.prompt[at : at + chunk] for reply, at in zip(replies, done, strict=True)]
    lengths = np.array([len(piece) for piece in pieces])
    tokens = np.empty((len(pieces), lengths.max()), np.int64)
    for row, piece in zip(tokens, pieces, strict=True):
        # Padding repeats the row's own token, since another might overflow where none of these do.
        row[:], row[: len(piece)] = piece[-1], piece
    mask = np.arange(tokens.shape[1]) < lengths[:, None]
    slots.note_padding(start, start + len(replies), tokens.shape[1])
    scored = any(reply.score_prompt for reply in replies)
    hidden = model.feed(
        torch.from_numpy(tokens), None if mask.all() else mask, cache, last=not scored
    )
    if not scored:
        return hidden[:, 0]
    for reply, row, at, length in zip(replies, hidden, done, lengths, strict=True):
        if reply.score_prompt:
            _score(model, reply, row, reply.prompt[at + 1 : at + 1 + length])
    return torch.stack([row[length - 1] for row, length in zip(hidden, lengths, strict=True)])


def _score(
    model: Decoder, reply: Reply, hidden: Float[Tensor, "seq hidden"], targets: np.ndarray
) -> None:
    for start in range(0, len(targets), _SCORED_AT_ONCE):
        wanted = torch.from_numpy(targets[start : start + _SCORED_AT_ONCE, None].astype(np.int64))
        logits = model.project(hidden[start : start + len(wanted)])
        found = report(logits, wanted.to(model.device), logprobs=True)
        records = model.ranks.broadcast(found).cpu().numpy()
        if (records[:, 0] == NOT_FINITE).any():
            return reply.fail(not_finite(model.dtype_name))
        reply.prompt_logprobs += [Logprobs.of(x, reply.sampling.logprobs or 0) for x in records]
