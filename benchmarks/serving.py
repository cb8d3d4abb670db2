"""Requests of mixed lengths in the engine, beside fixed batches in the bridge and transformers."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

import torch_bridge
from benchmarks.decoding import EXPERT_KERNELS, HYBRID, hybrid_folder, load_peer
from benchmarks.harness import Row, compare, grid

REQUESTS, SLOTS = 64, 16
# The least and most tokens of a prompt, and of a reply. Lengths are log-uniform between them.
MIXES = {"chat": ((16, 256), (8, 256)), "long prompts": ((32, 1024), (8, 128))}
MIXES["like lengths"] = (32, 128), (32, 128)

Generate = Callable[[np.ndarray, int, np.ndarray], torch.Tensor]
"""Takes left-padded prompts, the number of new tokens and the mask."""


class Request(NamedTuple):
    prompt: np.ndarray
    new: int


def rows() -> Iterator[Row]:
    with hybrid_folder() as folder:
        twin = torch_bridge.load(folder)
        peers = {
            kernel: load_peer(
                folder, twin.device, mamba_chunk_size=64, experts_implementation=kernel
            )
            for kernel in EXPERT_KERNELS
        }

    def bridge(tokens: np.ndarray, new: int, mask: np.ndarray) -> torch.Tensor:
        return twin.generate(tokens, max_new_tokens=new, mask=mask)

    def race(mix: str, name: str, loops: dict[Any, Generate]) -> Row:
        requests = _requests(*MIXES[mix])
        settings = {label: functools.partial(_fixed, x, requests) for label, x in loops.items()}
        ours = functools.partial(_continuous, twin, requests, [])
        return compare(f"Serving, {mix}, against {name}", ours, {name: settings}, tolerance=0)

    theirs = {f"{kernel} experts": peer for kernel, peer in peers.items()}
    for name, loops in (("transformers", theirs), ("the bridge", {None: bridge})):
        title = f"Serving {REQUESTS} requests, against fixed batches in {name}"
        yield from grid(title, (race(mix, name, loops) for mix in MIXES))
    yield from _latencies(twin, _requests(*MIXES["chat"]))


def _requests(prompts: tuple[int, int], replies: tuple[int, int]) -> list[Request]:
    random = np.random.default_rng(0)
    lengths = (np.exp(random.uniform(*np.log(x), REQUESTS)).astype(int) for x in (prompts, replies))
    return [
        Request(random.integers(HYBRID["vocab_size"], size=length), int(new))
        for length, new in zip(*lengths, strict=True)
    ]


def _continuous(twin: torch_bridge.Model, requests: Sequence[Request], firsts: list) -> np.ndarray:
    """All new tokens, end to end. `firsts` takes the time of each reply's first."""
    length = max(len(prompt) + new for prompt, new in requests)
    engine = torch_bridge.Engine(twin, slots=SLOTS, max_length=length)
    replies = [engine.submit(prompt, max_new_tokens=new) for prompt, new in requests]
    while engine.busy:
        firsts += [time.perf_counter() for reply in engine.step() if len(reply.tokens) == 1]
    return np.concatenate([reply.tokens for reply in replies])


def _fixed(generate: Generate, requests: Sequence[Request]) -> np.ndarray:
    """Batches of prompts of like lengths, each of which runs until its longest reply ends.

    Smaller batches are slower for both peers. transformers' `generate_batch` refuses Mamba layers.
    """
    order, replies = np.argsort([len(prompt) for prompt, _ in requests]), {}
    for batch in order.reshape(-1, SLOTS):
        lengths = np.array([len(requests[i].prompt) for i in batch])
        mask = np.arange(lengths.max(), 0, -1) <= lengths[:, None]
        tokens = np.zeros(mask.shape, np.int64)
        tokens[mask] = np.concatenate([requests[i].prompt for i in batch])
        new = generate(tokens, max(requests[i].new for i in batch), mask)[:, lengths.max() :]
        replies |= {i: row[: requests[i].new] for i, row in zip(batch, new.numpy(), strict=True)}
    return np.concatenate([replies[i] for i in range(len(requests))])


def _latencies(twin: torch_bridge.Model, requests: list[Request]) -> Iterator[Row]:
    start, firsts = time.perf_counter(), list[float]()
    tokens = len(_continuous(twin, requests, firsts))
    speed = tokens / (time.perf_counter() - start)
    yield Row("Serving, chat: new tokens a second", round(speed), "tokens/s")
    for name, share in (("median", 50), ("longest", 100)):
        title = f"Serving, chat: {name} time to a first token, if all come at once"
        yield Row(title, round((np.percentile(firsts, share) - start) * 1e3), "ms")

    engine, waits = torch_bridge.Engine(twin, slots=SLOTS), []
    for prompt, _ in requests[: SLOTS - 1]:
        engine.submit(prompt, max_new_tokens=2000)
    while engine.waiting:
        engine.step()
    for prompt, _ in requests:
        start, reply = time.perf_counter(), engine.submit(prompt, max_new_tokens=1)
        while not reply.finish:
            engine.step()
        waits.append(time.perf_counter() - start)
    title = f"Serving, chat: median time to a first token, beside {SLOTS - 1} running replies"
    yield Row(title, np.median(waits) * 1e3, "ms")

    reply, clock = engine.submit(np.resize(requests[0].prompt, 4000), max_new_tokens=1), []
    while not reply.finish:
        clock += [time.perf_counter()] * (len(engine.step()) > 1)
    title = "Serving, chat: their longest pause while a prompt of 4000 tokens is read"
    yield Row(title, np.diff(clock).max() * 1e3, "ms")
