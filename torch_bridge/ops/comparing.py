"""How two paths of an operator are compared: by their results, and by their time."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2**-5, torch.float16: 2**-8}
"""For the largest difference over the largest value. The 16-bit ones are four epsilons."""


def difference(
    got: Sequence[Tensor], want: Sequence[Tensor], tolerance: float, *, states: int = 0
) -> tuple[float | None, str | None]:
    """The largest relative error if there is a finite one, and what is wrong, if anything is.

    The last `states` parts are held to their own type's tolerance, since their errors add up over
    the tokens. That of 16 bits would let a step get away with no decay.
    """
    if [part.shape for part in got] != [part.shape for part in want]:
        return None, "the result has the wrong shape"
    pairs = ((a.float(), b.to(a.device).float()) for a, b in zip(got, want, strict=True))
    errors = [float((a - b).abs().max() / b.abs().max().clamp(min=1e-30)) for a, b in pairs]
    if not all(map(math.isfinite, errors)):
        return None, "the result is not finite"
    results = len(got) - states
    limits = [tolerance] * results + [TOLERANCES[state.dtype] for state in got[results:]]
    broken = [limit for error, limit in zip(errors, limits, strict=True) if error > limit]
    return max(errors), f"the error exceeds {broken[0]:.1e}" if broken else None


def seconds(call: Callable[[], Any], device: torch.device, repeats: int) -> float:
    """The median time from the first launch until the device is idle."""
    wait, times = torch.get_device_module(device).synchronize, []
    for _ in range(repeats):
        wait(device)
        start = time.perf_counter()
        call()
        wait(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times)
