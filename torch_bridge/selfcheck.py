"""Checks the operators on a device: fused against plain, and plain against float32 on the CPU.

The second comparison says which side is wrong when the first one fails.
"""

import dataclasses
import functools
import importlib
import math
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

import jaxmodel
from torch_bridge.ops import Operators, fused, paths
from torch_bridge.ops.samples import Sample, samples
from torch_bridge.switches import KERNELS, PLAIN_VARIABLE

TOLERANCES = {"float32": 1e-4, "bfloat16": 2**-5, "float16": 2**-8}
"""For the largest difference over the largest value. The 16-bit ones are four epsilons."""


@dataclasses.dataclass(frozen=True)
class Run:
    """One path of one call. `error` is None if there is no finite one, and `problem` says why."""

    error: float | None = None
    seconds: float | None = None
    problem: str | None = None


@dataclasses.dataclass(frozen=True)
class Check:
    """One call on both paths. Where it has no fused one, `not_fused` says why."""

    operator: str
    label: str
    dtype: str
    plain: Run
    fused: Run | None
    not_fused: str | None


@dataclasses.dataclass(frozen=True)
class Report:
    """Every check, and the versions that it ran with."""

    versions: dict[str, str]
    checks: list[Check]

    @property
    def passed(self) -> bool:
        return not any(run and run.problem for c in self.checks for run in (c.plain, c.fused))

    @property
    def switch_off(self) -> list[str]:
        """The operators whose fused path failed while their plain one passed."""
        bad = {c.operator for c in self.checks if c.fused and c.fused.problem}
        return [name for name in KERNELS if name in bad and name not in self.broken]

    @property
    def broken(self) -> list[str]:
        """The operators whose plain path failed. No switch avoids that."""
        return sorted({check.operator for check in self.checks if check.plain.problem})

    def to_dict(self) -> dict[str, Any]:
        verdict = {"passed": self.passed, "switch_off": self.switch_off, "broken": self.broken}
        return {"version": 1} | verdict | dataclasses.asdict(self)

    def __str__(self) -> str:
        header = _row("operator", "case", "type", ["plain error", "ms", "fused error", "ms"], "")
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return "\n".join([versions, "", header, *map(_line, self.checks), "", *self._verdict()])

    def _verdict(self) -> Iterator[str]:
        count = sum(check.fused is not None for check in self.checks)
        if self.passed:
            yield f"All {len(self.checks)} cases pass, {count} of them on the fused path too."
        if not count:
            yield "No fused operator ran, so this says nothing about them."
        if self.broken:
            yield f"FAILED on the plain path, which no switch avoids: {', '.join(self.broken)}"
        if self.switch_off:
            yield "FAILED on the fused path. To use the plain one instead:"
            yield f"  export {PLAIN_VARIABLE}={','.join(self.switch_off)}"


def selfcheck(
    device: torch.device,
    *,
    dtypes: Iterable[str] = TOLERANCES,
    repeats: int = 10,
    track: Callable[[list[Any]], Iterable[Any]] = iter,
) -> Report:
    """Run every operator's samples, whatever is switched off. A time is a median of `repeats`."""
    cases = [(sample, dtype) for dtype in dtypes for sample in samples(getattr(torch, dtype))]
    with torch.no_grad():
        checks = [_check(sample, dtype, device, repeats) for sample, dtype in track(cases)]
    return Report(_versions(device), sorted(checks, key=lambda check: check.operator))


def _check(sample: Sample, dtype: str, device: torch.device, repeats: int) -> Check:
    name = sample.operator
    twin = paths.PLAIN.get(name) or getattr(Operators, name)

    def bind(function: Callable[..., Any], move: Callable[[Tensor], Tensor]) -> functools.partial:
        def moved(value: Any) -> Any:
            return move(value) if isinstance(value, Tensor) else value

        options = {key: moved(value) for key, value in (sample.options or {}).items()}
        return functools.partial(function, *map(moved, sample.args), **options)

    def run(call: Callable[[], Any], want: list[Tensor]) -> tuple[Run, list[Tensor]]:
        try:
            got = _comparable(sample, call())
            seconds = statistics.median(_seconds(call, device) for _ in range(repeats))
        except (RuntimeError, IndexError) as error:  # A kernel's refusal is a finding.
            return Run(problem=str(error).strip().partition("\n")[0] or repr(error)), want
        return _judge(got, want, TOLERANCES[dtype], seconds), got

    exact = _comparable(sample, bind(twin, _widened)())
    plain_call = bind(twin, lambda tensor: tensor.to(device))
    plain, plain_result = run(plain_call, exact)
    if name not in KERNELS:
        reason: str | None = "Ascend has no kernel for it"
    else:
        reason = paths.obstacle(name, paths.find_ascend(device), *plain_call.args)
    if reason:
        return Check(name, sample.label, dtype, plain, None, reason)
    fused_call = functools.partial(getattr(fused, name), *plain_call.args)
    return Check(name, sample.label, dtype, plain, run(fused_call, plain_result)[0], None)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def _comparable(sample: Sample, result: Tensor | tuple[Tensor, ...]) -> list[Tensor]:
    """A result on the CPU, free of the orders that a kernel may choose."""
    parts = [part.cpu() for part in ([result] if isinstance(result, Tensor) else result)]
    if sample.operator == "gating":
        parts = [torch.zeros_like(sample.args[0]).scatter(1, parts[1], parts[0])]
    if sample.operator == "permute":
        chosen, places = sample.args[1].flatten(), parts[1].long()
        parts = [parts[0][places], torch.zeros_like(chosen).scatter(0, places, chosen)]
    return [part.double() for part in parts]


def _judge(got: list[Tensor], want: list[Tensor], tolerance: float, seconds: float) -> Run:
    if [part.shape for part in got] != [part.shape for part in want]:
        return Run(None, seconds, "the result has the wrong shape")
    errors = [
        float((a - b).abs().max() / b.abs().max().clamp(min=1e-30))
        for a, b in zip(got, want, strict=True)
    ]
    if not all(map(math.isfinite, errors)):
        return Run(None, seconds, "the result is not finite")
    error = max(errors)
    return Run(error, seconds, f"the error exceeds {tolerance:.1e}" if error > tolerance else None)


def _seconds(call: Callable[[], Any], device: torch.device) -> float:
    wait = getattr(torch, device.type).synchronize
    wait(device)
    start = time.perf_counter()
    call()
    wait(device)
    return time.perf_counter() - start


def _versions(device: torch.device) -> dict[str, str]:
    versions = {
        "jaxmodel": jaxmodel.__version__,
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
        "device": str(device),
    }
    if device.type == "npu":
        torch_npu = importlib.import_module("torch_npu")
        versions["chip"] = torch_npu.npu.get_device_name(device)
        versions["torch_npu"] = torch_npu.__version__
        versions["CANN"] = torch_npu.npu.utils.get_cann_version() or "unknown"
    return versions


def _line(check: Check) -> str:
    runs = {"plain": check.plain, "fused": check.fused or Run()}
    figures = []
    for run in runs.values():
        figures.append("-" if run.error is None else f"{run.error:.1e}")
        figures.append("-" if run.seconds is None else f"{1000 * run.seconds:.3f}")
    notes = [f"FAILED, {path}: {run.problem}" for path, run in runs.items() if run.problem]
    note = "; ".join(notes) or ("ok" if check.fused else f"ok, plain only: {check.not_fused}")
    return _row(check.operator, check.label, check.dtype, figures, note)


def _row(operator: str, label: str, dtype: str, figures: list[str], note: str) -> str:
    columns = "{:>12}{:>9}{:>13}{:>9}".format(*figures)
    return f"{operator:<19}{label:<35}{dtype:<9}{columns}  {note}".rstrip()
