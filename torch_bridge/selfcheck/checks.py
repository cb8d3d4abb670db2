"""Checks the operators on a device: fused against plain, and plain against float32 on the CPU.

The second comparison says which side is wrong when the first one fails.
"""

import functools
import platform
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from jaxmodel.support.progress import track
from torch_bridge.device import first_line
from torch_bridge.ops import Operators, backends, comparing, paths
from torch_bridge.ops.table import FUSABLE
from torch_bridge.selfcheck.report import Check, Report, Run
from torch_bridge.selfcheck.samples import samples
from torch_bridge.selfcheck.samples.base import Sample


def selfcheck(device: torch.device, *, dtypes: Iterable[str], repeats: int) -> Report:
    """Run every operator's samples, whatever is switched off. A time is a median of `repeats`."""
    cases = [(sample, dtype) for dtype in dtypes for sample in samples(getattr(torch, dtype))]
    with torch.no_grad():
        checks = [_check(*case, device, repeats) for case in track(cases, "checking")]
    versions = {"Python": platform.python_version(), "device": str(device)}
    checks.sort(key=lambda check: check.operator)
    return Report(backends.versions(device) | versions, checks)


def _check(sample: Sample, dtype: str, device: torch.device, repeats: int) -> Check:
    name, given = sample.operator, (sample.args, sample.options or {})
    operator = FUSABLE.get(name)
    plain_path = operator.plain if operator else getattr(Operators(plain="all"), name)
    args, options = tree_map_only(Tensor, lambda tensor: tensor.to(device), given)

    def outcome(path: Callable[..., Any], args: tuple, options: dict[str, Any]) -> list[Tensor]:
        if operator:
            return [part.cpu() for part in operator.outcome(path, *args, **options)]
        return [part.cpu() for part in tree_leaves(path(*args, **options))]

    def run(path: Callable[..., Any], want: list[Tensor]) -> tuple[Run, list[Tensor]]:
        try:
            got = outcome(path, args, options)
            scratch = operator.with_own_state(args) if operator else args
            seconds = comparing.seconds(
                functools.partial(path, *scratch, **options), device, repeats
            )
        except Exception as error:  # The error of a kernel or its compiler goes in the report.
            return Run(problem=first_line(error) or repr(error)), want
        states = len(operator.writes) if operator else 0
        tolerance = comparing.TOLERANCES[getattr(torch, dtype)]
        difference, problem = comparing.difference(got, want, tolerance, states=states)
        return Run(difference, seconds, problem), got

    exact = outcome(plain_path, *tree_map_only(Tensor, _to_float32, given))
    plain, plain_result = run(plain_path, exact)
    if operator is None:
        return Check(name, sample.label, dtype, plain, None, "there is no kernel for it")
    if reason := paths.why_not_fused(operator, *args, **options):
        return Check(name, sample.label, dtype, plain, None, reason)
    return Check(name, sample.label, dtype, plain, run(operator.fused, plain_result)[0], None)


def _to_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor
