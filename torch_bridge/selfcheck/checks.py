"""Checks the operators on a device: fused against plain, and plain against float32 on the CPU.

The second comparison says which side is wrong when the first one fails.
"""

import functools
import importlib
import math
import platform
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from jaxmodel.support.progress import track
from jaxmodel.support.version import __version__
from torch_bridge.ops import Operators, paths
from torch_bridge.ops.table import FUSABLE
from torch_bridge.selfcheck.report import Check, Report, Run
from torch_bridge.selfcheck.samples import samples
from torch_bridge.selfcheck.samples.base import Sample
from torch_bridge.switches import KERNELS

TOLERANCES = {"float32": 1e-4, "bfloat16": 2**-5, "float16": 2**-8}
"""For the largest difference over the largest value. The 16-bit ones are four epsilons."""


def selfcheck(device: torch.device, *, dtypes: Iterable[str], repeats: int) -> Report:
    """Run every operator's samples, whatever is switched off. A time is a median of `repeats`."""
    cases = [(sample, dtype) for dtype in dtypes for sample in samples(getattr(torch, dtype))]
    with torch.no_grad():
        checks = [_check(*case, device, repeats) for case in track(cases, "checking")]
    return Report(_versions(device), sorted(checks, key=lambda check: check.operator))


def _check(sample: Sample, dtype: str, device: torch.device, repeats: int) -> Check:
    name = sample.operator
    plain_function = (
        FUSABLE[name].plain if name in FUSABLE else getattr(Operators(plain="all"), name)
    )

    def bind(function: Callable[..., Any], move: Callable[[Tensor], Tensor]) -> functools.partial:
        def moved(value: Any) -> Any:
            return move(value) if isinstance(value, Tensor) else value

        options = {key: moved(value) for key, value in (sample.options or {}).items()}
        return functools.partial(function, *map(moved, sample.args), **options)

    def run(call: Callable[[], Any], want: list[Tensor]) -> tuple[Run, list[Tensor]]:
        try:
            got = _comparable(sample, call())
            seconds = statistics.median(_seconds(call, device) for _ in range(repeats))
        except (RuntimeError, IndexError) as error:  # A kernel's error goes in the report.
            return Run(problem=str(error).strip().partition("\n")[0] or repr(error)), want
        return _judge(got, want, TOLERANCES[dtype], seconds), got

    exact = _comparable(sample, bind(plain_function, _to_float32)())
    plain_call = bind(plain_function, lambda tensor: tensor.to(device))
    plain, plain_result = run(plain_call, exact)
    if name not in KERNELS:
        reason: str | None = "Ascend has no kernel for it"
    else:
        reason = paths.why_not_fused(FUSABLE[name], paths.find_ascend(device), *plain_call.args)
    if reason:
        return Check(name, sample.label, dtype, plain, None, reason)
    fused_call = functools.partial(FUSABLE[name].fused, *plain_call.args)
    return Check(name, sample.label, dtype, plain, run(fused_call, plain_result)[0], None)


def _to_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def _comparable(sample: Sample, result: Tensor | tuple[Tensor, ...]) -> list[Tensor]:
    """A result on the CPU, in a form that does not depend on the order that a kernel chose."""
    parts = [part.cpu() for part in ([result] if isinstance(result, Tensor) else result)]
    if sample.operator == "gating":
        parts = [torch.zeros_like(sample.args[0]).scatter(1, parts[1], parts[0])]
    if sample.operator == "permute":
        chosen, row_indices = sample.args[1].flatten(), parts[1].long()
        parts = [parts[0][row_indices], torch.zeros_like(chosen).scatter(0, row_indices, chosen)]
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
        "jaxmodel": __version__,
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
