"""Tap points: the places in a model at which two runs are compared."""

import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxmodel.config import LayerConfig, ModelConfig, MoEConfig
from jaxmodel.config.branches import BranchConfig
from jaxmodel.config.mtp import MTP_INPUT
from jaxmodel.support.errors import InputError, suggestion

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


def branch_taps(config: ModelConfig) -> dict[str, BranchConfig]:
    """Each branch, by the name of its tap point."""
    return {
        f"{name}.{branch.kind}": branch
        for name, layer in config.named_layers().items()
        for branch in layer.branches
    }


def routers(config: ModelConfig) -> dict[str, MoEConfig]:
    """Each mixture of experts, by the name of its tap point."""
    return {name: one for name, one in branch_taps(config).items() if isinstance(one, MoEConfig)}


def has_capacity(config: ModelConfig) -> bool:
    """Whether an expert has a capacity, so that decoding and the full pass may differ."""
    return any(moe.router.capacity_factor for moe in routers(config).values())


def trace_names(config: ModelConfig) -> list[str]:
    routing = [f"{name}.{part}" for name in routers(config) for part in ("experts", "scores")]
    return [tap.name for tap in tap_points(config)] + routing


def require_start(config: ModelConfig, name: str) -> None:
    """Refuse a `layer=` that is no tap point, or one that is computed from tokens."""
    names = [tap.name for tap in tap_points(config) if not tap.name.endswith("embedding")]
    if name not in names:
        raise InputError(f"layer cannot be {name!r}; {suggestion(str(name), names)}")


def comparable_names(config: ModelConfig, start: str | None) -> list[str]:
    """What a candidate that begins at `start` may show: tap points, and routers' choices."""
    moes, names = routers(config), []
    for tap in tap_points(config):
        names += [f"{tap.name}.experts"] * (tap.name in moes) + [tap.name]
    if start is None:
        return names
    require_start(config, start)
    own = [name for name in names if f"{name}.".startswith(f"{start}.")]
    return own if start in branch_taps(config) else names[names.index(own[0]) :]


def unknown_tap(name: str, config: ModelConfig, start: str | None) -> InputError:
    if name in comparable_names(config, None):
        return InputError(f"{name!r} is not computed from the input of layer={start!r}; drop it")
    known = comparable_names(config, start)
    if "*" in name:
        known = [re.sub(r"\d+", "*", one) for one in known]
    advice = suggestion(name, set(known))
    owner = ".".join(name.split(".")[:2])
    if layer := config.named_layers().get(owner):
        advice = f"{owner} has {' and '.join(f'{owner}.{one.kind}' for one in layer.branches)}"
    return InputError(f"the model has no tap point {name!r}; {advice}")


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


def takes(method: Callable, arguments: Mapping[str, object]) -> bool:
    """Whether a model's call, which a subclass may have narrowed, accepts these keywords."""
    try:
        inspect.signature(method).bind_partial(None, **arguments)
    except TypeError:
        return False
    return True


def call_with_taps(
    model: Any, method: Callable, tokens: np.ndarray, caches: list[Any], **layout: np.ndarray
) -> tuple[dict[str, Any], list[Any]]:
    """Call a model of either framework, whose call is `method`: its taps, and its caches.

    Multi-token prediction gets the same tokens, since later ones are not known while decoding.
    """
    advice = f"{type(model).__name__} must pass on cache= and taps=, and return the whole Output"
    if not takes(method, {"cache": caches[0], "taps": True}):
        raise InputError(advice)
    out = model(tokens, cache=caches[0], taps=True, **layout)
    taps = getattr(out, "aux", {}) | {"logits": getattr(out, "logits", None)}
    if taps["logits"] is None or "embedding" not in taps or (caches[0] and out.cache is None):
        raise InputError(advice)
    after = [out.cache]
    for block, cache in enumerate(caches[1:]):
        options = {"depth": block + 1, "cache": cache, "logits": "none", "taps": True}
        out = model.draft(out.aux[MTP_INPUT], tokens, **options, **layout)
        taps |= {f"mtp.{block}.{name}": tap for name, tap in out.aux.items()}
        after.append(out.cache)
    names = trace_names(model.config)
    if any(name not in taps for name in names):
        raise InputError(advice)
    return {name: taps[name] for name in names}, after
