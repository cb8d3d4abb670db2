"""Chooses between an operator's fused and plain path, and reports the choices."""

import collections
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor

from torch_bridge.ops import backends, limits, proofs
from torch_bridge.ops.operator import Operator
from torch_bridge.switches import KERNELS, PLAIN_VARIABLE, parse_plain

_NO_NPU = "the device is not an NPU"


class PathCount(NamedTuple):
    """How many calls of one operator took one path. `reason` says why, if it was the plain one."""

    operator: str
    fused: bool
    reason: str
    calls: int


def why_not_fused(operator: Operator, /, *args: Any, **options: Any) -> str | None:
    """Why this call cannot be fused, or None if it can. It reads no tensor's values."""
    device = args[0].device
    if operator.in_triton:
        version = backends.find_triton(device)
        if isinstance(version, str):
            return version
        ascend = backends.find_ascend(device)
    elif (ascend := backends.find_ascend(device)) is None:
        return _NO_NPU
    elif (version := ascend.version) < limits.OLDEST:
        return f"torch_npu is older than {'.'.join(map(str, limits.OLDEST))}"
    elif KERNELS[operator.name] not in ascend.kernels:
        return f"this torch_npu has no {KERNELS[operator.name]}"
    return (
        (limits.chip(ascend.soc) if ascend else None)
        or limits.tensors(*(x for x in (*args, *options.values()) if isinstance(x, Tensor)))
        or operator.limits(version, *args, **options)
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
        self._calls: dict[tuple[str, str], int] = collections.defaultdict(int)
        self._cpu_paths: dict[str, tuple[str, str]] = {}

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
            f"{path.operator:<20}{path.calls:>8} calls  "
            + (f"fused: {KERNELS[path.operator]}" if path.fused else f"plain: {path.reason}")
            for path in self.paths()
        )

    def _run(
        self,
        operator: Operator,
        /,
        *args: Any,
        instead: Callable[..., Any] | None = None,
        **options: Any,
    ) -> Any:
        """`instead` replaces the plain path with one that is made of other fusable operators."""
        plain, reason = instead or operator.plain, "switched off"
        if (path := self._cpu_paths.get(operator.name)) and args[0].is_cpu:
            self._calls[path] += 1  # Choosing again at every call would show in decoding.
            return plain(*args, **options)
        if operator.name not in self.plain:
            reason = why_not_fused(operator, *args, **options) or ""
        if not reason and operator.unproven:
            counts = self._calls.copy() if instead else self._calls
            trials = proofs.proofs_on(args[0].device)
            reason = trials.objection(operator, plain, args, options) or ""
            self._calls = counts  # The calls of a trial are not the model's.
        if reason.startswith(_NO_NPU) and args[0].is_cpu:
            self._cpu_paths[operator.name] = operator.name, reason
        self._calls[operator.name, reason] += 1
        return (plain if reason else operator.fused)(*args, **options)
