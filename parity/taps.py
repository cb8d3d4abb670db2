"""Tap points: the places in a model at which two runs are compared."""

import inspect
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxmodel.config import LayerConfig, ModelConfig, MoEConfig
from jaxmodel.config.mtp import MTP_INPUT
from jaxmodel.support.errors import InputError

Trace = dict[str, np.ndarray]
"""One run: a (batch, seq, ...) array for each tap point, and each router's choices and scores."""

DECODED_TOKENS = 8


class Tap(NamedTuple):
    """A tap point. `depth` counts the layers up to here, and `input` is the tap that feeds it."""

    name: str
    input: str | None
    depth: int


def stacks(config: ModelConfig) -> dict[str, tuple[LayerConfig, ...]]:
    """The model's layers, and those of each multi-token prediction block, by their prefixes."""
    blocks = range(config.mtp.blocks if config.mtp else 0)
    return {"": config.stack} | {f"mtp.{block}.": config.mtp_stack for block in blocks}


def tap_points(config: ModelConfig) -> Iterator[Tap]:
    """The tap points in the order in which they are computed."""
    depth, last = 0, None
    for prefix, layers in stacks(config).items():
        yield Tap(f"{prefix}embedding", last, depth)
        for index, layer in enumerate(layers):
            depth, last = depth + 1, prefix + residual_before(index)
            for branch in layer.branches:
                yield Tap(f"{prefix}layers.{index}.{branch.kind}", last, depth)
            yield Tap(f"{prefix}layers.{index}", last, depth)
        last = prefix + residual_before(len(layers))
        if config.output_norm:
            yield Tap(f"{prefix}final_norm", last, depth)
        if not prefix:
            yield Tap("logits", last, depth)


def layer_of(name: str) -> int | None:
    match = re.match(r"layers\.(\d+)", name)
    return int(match[1]) if match else None


def depth_order(name: str) -> float:
    """Sorts tap points and weights by where they act."""
    if (layer := layer_of(name)) is not None:
        return layer
    return -1 if name in ("embedding", "positions") else math.inf


def routers(config: ModelConfig) -> dict[str, MoEConfig]:
    """Each mixture of experts, by the name of its tap point."""
    return {
        f"{name}.{branch.kind}": branch
        for name, layer in config.named_layers().items()
        for branch in layer.branches
        if isinstance(branch, MoEConfig)
    }


def has_capacity(config: ModelConfig) -> bool:
    """Whether an expert has a capacity, so that decoding and the full pass may differ."""
    return any(moe.router.capacity_factor for moe in routers(config).values())


def trace_names(config: ModelConfig) -> list[str]:
    routing = [f"{name}.{part}" for name in routers(config) for part in ("experts", "scores")]
    return [tap.name for tap in tap_points(config)] + routing


def residual_before(layer: int) -> str:
    """The tap point that is this layer's input. One past the last layer means the final norm."""
    return f"layers.{layer - 1}" if layer else "embedding"


def call_slices(length: int, *, cached: bool) -> list[slice]:
    """The calls that cover a sequence: one, or a prompt and then single tokens."""
    prompt = max(length - DECODED_TOKENS, 1) if cached else length
    return [slice(0, prompt), *(slice(at, at + 1) for at in range(prompt, length))]


def concatenate_traces(traces: Sequence[Trace]) -> Trace:
    """The traces of consecutive `call_slices` as one, with the taps that all of them have."""
    names = [name for name in traces[0] if all(name in trace for trace in traces)]
    return {name: np.concatenate([trace[name] for trace in traces], axis=1) for name in names}


def empty_caches(model: Any, tokens: np.ndarray, *, cached: bool) -> list[Any]:
    """One for each of the `stacks`."""
    makers = (model.init_draft_cache if p else model.init_cache for p in stacks(model.config))
    return [make(*tokens.shape) if cached else None for make in makers]


def call_with_taps(
    model: Any, method: Callable, tokens: np.ndarray, caches: list[Any]
) -> tuple[dict[str, Any], list[Any]]:
    """Call a model of either framework, whose call is `method`: its taps, and its caches.

    Multi-token prediction gets the same tokens, since later ones are not known while decoding.
    """
    advice = f"{type(model).__name__} must pass on cache= and taps=, and return the whole Output"
    try:
        inspect.signature(method).bind(tokens, cache=caches[0], taps=True)
    except TypeError:
        raise InputError(advice) from None
    out = model(tokens, cache=caches[0], taps=True)
    taps = getattr(out, "aux", {}) | {"logits": getattr(out, "logits", None)}
    if taps["logits"] is None or "embedding" not in taps or (caches[0] and out.cache is None):
        raise InputError(advice)
    after = [out.cache]
    for block, cache in enumerate(caches[1:]):
        options = {"depth": block + 1, "cache": cache, "logits": "none", "taps": True}
        out = model.draft(out.aux[MTP_INPUT], tokens, **options)
        taps |= {f"mtp.{block}.{name}": tap for name, tap in out.aux.items()}
        after.append(out.cache)
    names = trace_names(model.config)
    if any(name not in taps for name in names):
        raise InputError(advice)
    return {name: taps[name] for name in names}, after
