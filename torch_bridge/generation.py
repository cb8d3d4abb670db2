"""A fixed list of prompts on an engine of just the size that they need."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from jaxmodel.config.sampling import MAX_BATCH_TOKENS, Sampling
from jaxmodel.formats.replies import Reply, continue_batch
from torch_bridge.engine import Engine, LanguageModel
from torch_bridge.tensors import to_array, to_tensor


def generate(
    model: LanguageModel,
    tokens: Int[Tensor, "batch seq"],
    mask: Any,
    sampling: Sampling,
    on_token: Callable[[np.ndarray], None] | None,
    *,
    graph: bool,
) -> Int[Tensor, "batch total"]:
    """See `Model.generate`."""
    real = None if mask is None else to_array(to_tensor(mask)).astype(bool)
    whole_batch = functools.partial(decode, model, batch_size=None, graph=graph)
    new = continue_batch(model.config, to_array(tokens), real, sampling, whole_batch, on_token)
    return torch.cat([tokens.long(), torch.from_numpy(new).long().to(tokens.device)], 1)


def decode(
    model: LanguageModel, replies: Sequence[Reply], *, batch_size: int | None, graph: bool
) -> Iterator[Sequence[Reply]]:
    """Fill in the replies, `batch_size` at a time or all at once."""
    longest, slots = max(len(reply.prompt) + reply.steps for reply in replies), len(replies)
    if batch_size:
        slots = min(slots, batch_size, max(MAX_BATCH_TOKENS // longest, 1))
    else:  # Prompts of like lengths are read together.
        replies = sorted(replies, key=lambda reply: len(reply.prompt))
    chunk = replies[0].sampling.prefill_chunk
    engine = Engine(
        model, slots=slots, max_length=longest, prefill_chunk=chunk, graph=graph, offline=True
    )
    for reply in replies:
        engine.add(reply)
    while engine.busy:
        yield engine.step()
