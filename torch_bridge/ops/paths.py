"""Chooses between an operator's fused and plain path, and reports the choices."""

import collections
import dataclasses
import functools
import importlib
import os
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_bridge.ops import limits
from torch_bridge.switches import KERNELS, PLAIN_VARIABLE, parse_plain


@dataclasses.dataclass
class Operator:
    """An operator with two paths, which take the same arguments and give the same results.

    Attributes:
        name: Its key in `switches.KERNELS`.
        limits: Takes torch_npu's version and the arguments, and returns the limit that they break.
        writes: The positions of the arguments that both paths update in place.
        unproven: The fused path is taken only where it has proved right, and faster.
    """

    name: str
    plain: Callable[..., Any]
    fused: Callable[..., Any]
    limits: Callable[..., str | None]
    _: dataclasses.KW_ONLY
    writes: tuple[int, ...] = ()
    unproven: bool = False


@dataclasses.dataclass(frozen=True)
class Ascend:
    """What the choice needs to know of an NPU: its chip, and torch_npu's version and kernels."""

    soc: int
    version: limits.Version
    kernels: frozenset[str]


class PathCount(NamedTuple):
    """How many calls of one operator took one path. `reason` says why, if it was the plain one."""

    operator: str
    fused: bool
    reason: str
    calls: int


@functools.cache
def find_ascend(device: torch.device) -> Ascend | None:
    if device.type != "npu":
        return None
    torch_npu = importlib.import_module("torch_npu")
    return Ascend(
        soc=torch_npu.npu.get_soc_version(),
        version=tuple(int(part) for part in re.findall(r"\d+", torch_npu.__version__)[:3]),
        kernels=frozenset(name for name in KERNELS.values() if hasattr(torch.ops.npu, name)),
    )


def why_not_fused(operator: Operator, ascend: Ascend | None, *args: Any) -> str | None:
    """Why this call cannot be fused, or None if it can. It reads no tensor's values."""
    if ascend is None:
        return "the device is not an NPU"
    if ascend.version < limits.OLDEST:
        return f"torch_npu is older than {'.'.join(map(str, limits.OLDEST))}"
    if KERNELS[operator.name] not in ascend.kernels:
        return f"this torch_npu has no {KERNELS[operator.name]}"
    return (
        limits.chip(ascend.soc)
        or limits.tensors(*(arg for arg in args if isinstance(arg, Tensor)))
        or operator.limits(ascend.version, *args)
    )


class Dispatcher:
    """Sends each call down one path, and counts where the calls went.

    Args:
        plain: Operators that never take the fused path: names, a list of them with commas
            between, or "all". Those in the variable TORCH_BRIDGE_PLAIN_OPS are added.
    """

    def __init__(self, *, plain: str | Iterable[str] = ()) -> None:
        from_environment = parse_plain(os.environ.get(PLAIN_VARIABLE, ""), PLAIN_VARIABLE)
        self.plain = parse_plain(plain, "plain operators") | from_environment
        self._calls: collections.Counter[tuple[str, str]] = collections.Counter()

    def paths(self) -> list[PathCount]:
        """The paths that calls have taken so far."""
        return [
            PathCount(operator, not reason, reason, calls)
            for name in KERNELS
            for (operator, reason), calls in self._calls.items()
            if operator == name
        ]

    def report(self) -> str:
        """`paths` as text, a line for each."""
        return "\n".join(
            f"{path.operator:<18}{path.calls:>8} calls  "
            + (f"fused: {KERNELS[path.operator]}" if path.fused else f"plain: {path.reason}")
            for path in self.paths()
        )

    def _run(self, operator: Operator, *args: Any) -> Any:
        if operator.name in self.plain:
            reason = "switched off"
        else:
            reason = why_not_fused(operator, find_ascend(args[0].device), *args) or ""
        self._calls[operator.name, reason] += 1
        return operator.plain(*args) if reason else operator.fused(*args)
