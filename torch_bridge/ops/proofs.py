"""A kernel that is new to a device must first agree with its plain twin there, and be faster.

The trial runs at the first call of each shape, on that call's operands and on copies of its state.
The verdict is kept on disk, for that chip and those versions.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from jaxmodel.support.errors import notice
from jaxmodel.support.files import require_version
from jaxmodel.support.measurements import measurements_path, read_measurements, write_measurements
from torch_bridge.device import first_line
from torch_bridge.ops import backends, comparing
from torch_bridge.ops.operator import Operator
from torch_bridge.switches import KERNELS, PLAIN_VARIABLE

VERSION = 1
_REPEATS = 5


@dataclasses.dataclass(frozen=True)
class Trial:
    """One kernel at one shape. If it has a `problem`, it was not timed."""

    error: float | None = None
    problem: str | None = None
    fused_seconds: float = 0.0
    plain_seconds: float = 0.0

    @property
    def objection(self) -> str | None:
        """Why the kernel is not used, or None if it is."""
        if self.problem:
            return f"the kernel failed its trial: {self.problem}"
        return None if self.fused_seconds < self.plain_seconds else "the kernel was slower here"


@dataclasses.dataclass(frozen=True)
class Record:
    """The stored form: the trials on one `device`, each under the `signature` of its call."""

    device: Mapping[str, str]
    trials: Mapping[str, Trial]

    def to_dict(self) -> dict[str, Any]:
        return {"version": VERSION} | dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any], source: object) -> Self:
        require_version(source, stored.get("version"), VERSION)
        trials = {key: Trial(**fields) for key, fields in stored["trials"].items()}
        for trial in trials.values():
            if not isinstance(trial.fused_seconds + trial.plain_seconds, int | float):
                raise TypeError("a time is not a number")
        return cls(stored["device"], trials)


def signature(name: str, args: tuple[Any, ...], options: Mapping[str, Any]) -> str:
    """What a verdict holds for: the types, the widths, the options, and roughly the other sizes."""
    named = (f"{key}={_describe(x)}" for key, x in sorted(options.items()) if x is not None)
    return f"{name}({', '.join([*map(_describe, args), *named])})"


def _describe(value: Any) -> str:
    if isinstance(value, Tensor) and value.is_floating_point():
        # Batches and lengths vary from call to call, so they count to the next power of two.
        sizes = [1 << (size - 1).bit_length() for size in value.shape[:-1]]
        return f"{_describe(value.dtype)}{[*sizes, *value.shape[-1:]]}"
    return str(value.dtype if isinstance(value, Tensor) else value).removeprefix("torch.")


class Proofs:
    """The trials on one device: those that are stored, and those of this process."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._versions = device, backends.versions(device)
        self.path = measurements_path(self._versions)
        self._trials = self._stored()

    def objection(
        self,
        operator: Operator,
        plain: Callable[..., Any],
        args: tuple[Any, ...],
        options: dict[str, Any],
    ) -> str | None:
        """Why this call may not be fused, or None if it may. A new shape waits for the device."""
        key = signature(operator.name, args, options)
        if key not in self._trials:
            if backends.is_capturing(self._device):
                return "the kernel cannot have its trial during a graph capture"
            self._trials[key] = trial = self._try(key, operator, plain, args, options)
            if trial.problem:
                notice(
                    f"{KERNELS[operator.name]} failed its trial, so {operator.name} takes the "
                    f"plain path ({trial.problem}); {PLAIN_VARIABLE}={operator.name} skips it"
                )
        return self._trials[key].objection

    def _try(
        self,
        key: str,
        operator: Operator,
        plain: Callable[..., Any],
        args: tuple[Any, ...],
        options: dict[str, Any],
    ) -> Trial:
        """What raises is not stored, since its cause may pass: no compiler, say, or no memory."""
        try:
            args, options = tree_map_only(Tensor, _with_values, (args, options))
            want = operator.outcome(plain, *args, **options)
            if not all(part.isfinite().all() for part in want):
                return Trial(problem="the plain result is not finite, so it shows nothing")
            got = operator.outcome(operator.fused, *args, **options)
            tensors = (x for x in tree_leaves((args, options)) if isinstance(x, Tensor))
            tolerance = max(comparing.TOLERANCES.get(x.dtype, 0.0) for x in tensors)
            error, problem = comparing.difference(got, want, tolerance, states=len(operator.writes))
            args = operator.with_own_state(args)
            times = [
                comparing.seconds(functools.partial(path, *args, **options), self._device, _REPEATS)
                for path in (() if problem else (operator.fused, plain))
            ]
        except Exception as failure:  # A compiler may refuse a kernel in any way.
            return Trial(problem=f"{type(failure).__name__}: {first_line(failure)}")
        trial = Trial(error, problem, *times)
        # Other processes may have stored trials since this one started.
        record = Record(self._versions, self._stored() | {key: trial})
        write_measurements(self.path, record.to_dict())
        return trial

    def _stored(self) -> dict[str, Trial]:
        record = read_measurements(self.path, Record.from_dict, "the kernels will be tried again")
        return dict(record.trials) if record else {}


def _with_values(x: Tensor) -> Tensor:
    """Noise in place of all zeros. A kernel that ignored its state would pass on a new cache."""
    if not x.is_floating_point() or x.abs().max() != 0:
        return x
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    return noise.to(x.dtype).to(x.device)


@functools.cache
def proofs_on(device: torch.device) -> Proofs:
    return Proofs(device)
