"""Naming the optimiser's state in one rank's folder of the `torch` format.

The state has no names. Its order follows from that of the weights in the state dicts.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxmodel.formats import pickles
from jaxmodel.formats.megatron.adam_state import MASTER, MOMENTS, Part, is_trained, rounds_to
from jaxmodel.support.errors import InputError, require

_DISTRIBUTED_FILE = "distrib_optim.pt"
_ALIGNMENT = 64  # Each weight of a bucket begins at a multiple of this.
_COMPARED = 4096

RankState = dict[tuple[int, str], dict[Part, np.ndarray]]
"""By virtual stage and key."""


class _Weight(NamedTuple):
    chunk: int
    key: str
    array: np.ndarray

    @property
    def is_expert(self) -> bool:
        return ".experts." in self.key

    @property
    def decays(self) -> bool:
        return self.array.ndim > 1 and not self.key.endswith(".bias")


def rank_state(path: Path, saved: Any, chunks: Sequence[dict[str, np.ndarray]]) -> RankState:
    """The state of the weights in `chunks`, given the "optimizer" entry of the file at `path`.

    The distributed optimiser leaves out what another rank saves.
    """
    weights = [
        _Weight(number, key, array)
        for number, chunk in enumerate(chunks)
        for key, array in chunk.items()
        if is_trained(key)
    ]
    try:
        chain = saved if isinstance(saved, list) else [saved]
        if all("state" in one.get("optimizer", one) for one in chain):
            return dict(_plain(path, chain, weights))
        return dict(_distributed(path.with_name(_DISTRIBUTED_FILE), chain, weights))
    except InputError:
        raise
    except (AttributeError, KeyError, IndexError, TypeError, ValueError):
        raise InputError(f"{path} holds no optimiser in a layout that is known") from None


def _groups(optimizer: dict[str, Any]) -> list[dict[str, Any]]:
    return optimizer.get("optimizer", optimizer)["param_groups"]


def _holds_experts(optimizer: dict[str, Any]) -> bool:
    """With expert parallelism, the experts have an optimiser of their own."""
    return any(group.get("is_expert_parallel") for group in _groups(optimizer))


def _plain(path: Path, chain: list[Any], weights: list[_Weight]) -> Iterator[Any]:
    """A group has, in order, the weights that are alike in decay and in expert parallelism."""
    apart = any(map(_holds_experts, chain))
    queues: dict[tuple[bool, bool], deque[_Weight]] = defaultdict(deque)
    for weight in weights:
        queues[apart and weight.is_expert, weight.decays].append(weight)
    unknown = f"{path} groups its weights by more than their decay, or trains only some of them"
    for optimizer in chain:
        states, seen = optimizer.get("optimizer", optimizer)["state"], set()
        for number, group in enumerate(_groups(optimizer)):
            if not group["params"]:
                continue
            kind = bool(group.get("is_expert_parallel")), bool(group["wd_mult"])
            require(kind not in seen and len(group["params"]) <= len(queues[kind]), unknown)
            seen.add(kind)
            wide = optimizer.get("fp32_from_fp16_params")
            masters = deque(wide[number] if wide else ())
            for index in group["params"]:
                weight = queues[kind].popleft()
                state = {part: states[index][part] for part in MOMENTS}
                if wide and weight.array.itemsize == 2:
                    state[MASTER] = masters.popleft()
                require(all(x.shape == weight.array.shape for x in state.values()), unknown)
                yield weight[:2], state
    require(not any(queues.values()), unknown)


def _distributed(path: Path, chain: list[Any], weights: list[_Weight]) -> Iterator[Any]:
    """There is a flat buffer for each optimiser, virtual stage and type."""
    require(path.is_file(), f"{path} is missing")
    loaded = pickles.load(path)
    states = loaded if isinstance(loaded, list) else [loaded]
    apart = any(map(_holds_experts, chain))
    for experts in (False, True):
        pairs = zip(chain, states, strict=True)
        own = [state for one, state in pairs if state and _holds_experts(one) == experts]
        buffers = [b for state in own for n in state if type(n) is int for b in state[n].values()]
        members: dict[tuple[int, np.dtype], list[_Weight]] = {}
        for weight in weights if buffers else ():
            if (apart and weight.is_expert) == experts:
                members.setdefault((weight.chunk, weight.array.dtype), []).append(weight)
        for buffer, held in zip(buffers, members.values(), strict=True):
            yield from _unpacked(path, buffer, held)


def _unpacked(path: Path, buffer: dict[str, Any], weights: list[_Weight]) -> Iterator[Any]:
    """The weights lie last first, in buckets whose sizes the files do not state.

    So each is looked for by its values: after the padding that it would have within the bucket so
    far, or else with none, as the first of a new bucket.
    """
    masters, end, bucket = buffer[MASTER], 0, 0
    for weight in reversed(weights):
        head = weight.array.reshape(-1)[:_COMPARED]
        for start in _possible_starts(masters, end, bucket):
            if rounds_to(masters[start : start + len(head)], head):
                break
        else:
            raise InputError(f"{path} has no master weight that matches {weight.key}")
        bucket = start if (start - bucket) % _ALIGNMENT else bucket
        end, shape = start + weight.array.size, weight.array.shape
        yield weight[:2], {p: buffer[p][start:end].reshape(shape) for p in (MASTER, *MOMENTS)}
    require(not masters[end:].any(), f"{path} holds more than the weights of its rank")


def _possible_starts(masters: np.ndarray, end: int, bucket: int) -> Iterator[int]:
    """Only zeros can be padding. A tied embedding may have more of it than other weights."""
    start = end + (bucket - end) % _ALIGNMENT
    if not masters[end:start].any():
        yield start
    yield end
    while start < len(masters) and not masters[end : start + _ALIGNMENT].any():
        start += _ALIGNMENT
        yield start
