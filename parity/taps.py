"""The places at which two runs are compared, and what the PyTorch side must offer."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jaxmodel.config import ModelConfig, MoEConfig

Trace = dict[str, np.ndarray]
"""One run: a (batch, seq, ...) array for each tap point, and each router's choices and scores."""

DECODED_TOKENS = 8


class Tap(NamedTuple):
    """A tap point. `layer` is None outside the layers, and `depth` counts those up to here."""

    name: str
    layer: int | None
    depth: int


def tap_points(config: ModelConfig) -> Iterator[Tap]:
    """The tap points in the order in which they are computed."""
    yield Tap("embedding", None, 0)
    for index, layer in enumerate(config.stack):
        for branch in layer.branches:
            yield Tap(f"layers.{index}.{branch.kind}", index, index + 1)
        yield Tap(f"layers.{index}", index, index + 1)
    if config.output_norm:
        yield Tap("final_norm", None, len(config.stack))
    yield Tap("logits", None, len(config.stack))


def routers(config: ModelConfig) -> dict[str, MoEConfig]:
    """Each mixture of experts, by the name of its tap point."""
    return {
        f"layers.{index}.moe": branch
        for index, layer in enumerate(config.stack)
        for branch in layer.branches
        if isinstance(branch, MoEConfig)
    }


def trace_names(config: ModelConfig) -> list[str]:
    routing = [f"{name}.{part}" for name in routers(config) for part in ("experts", "scores")]
    return [tap.name for tap in tap_points(config)] + routing


def residual_before(layer: int) -> str:
    """The tap point that is this layer's input. One past the last layer means the final norm."""
    return f"layers.{layer - 1}" if layer else "embedding"


def pieces(length: int, *, cached: bool) -> list[slice]:
    """The calls that cover a sequence: one, or a prompt and then single tokens."""
    prompt = max(length - DECODED_TOKENS, 1) if cached else length
    return [slice(0, prompt), *(slice(at, at + 1) for at in range(prompt, length))]


def joined(traces: Sequence[Trace]) -> Trace:
    """The traces of consecutive `pieces` as one."""
    return {name: np.concatenate([trace[name] for trace in traces], axis=1) for name in traces[0]}


class Candidate(Protocol):
    """The implementation that is held against a recording of JAX."""

    name: str

    def run(
        self, tokens: np.ndarray, *, inputs: Trace | None = None, cached: bool = False
    ) -> Trace:
        """With `inputs`, each layer, the final norm and the head take their input from there."""

    def describe(self) -> str:
        """The version, device and type of the runs so far."""
