"""What Megatron's optimisers keep for each weight, in either checkpoint format."""

from typing import Any, Literal

import numpy as np

Part = Literal["param", "exp_avg", "exp_avg_sq"]
"""The float32 master weight, and Adam's two moments."""

MASTER: Part = "param"
MOMENTS: tuple[Part, Part] = ("exp_avg", "exp_avg_sq")

_ROUNDING = 2.0**-7  # The widest spacing of bfloat16, relative to a value.
_UNDERFLOW = 2.0**-24  # That of float16 near zero.


def is_trained(key: str) -> bool:
    return not key.endswith("router.expert_bias")


def rounds_to(master: np.ndarray, weight: np.ndarray) -> bool:
    """Whether `master` can be this weight at a higher precision."""
    wide = weight.astype(np.float32)
    return master.shape == weight.shape and np.allclose(master, wide, _ROUNDING, _UNDERFLOW)


def saved_count(saved: Any) -> int | None:
    """The updates that a saved optimiser has taken. Each kind of Adam keeps that elsewhere."""
    if isinstance(saved, dict):
        for count in map(saved.get, ("step", "common_step")):
            if isinstance(count, int | float | np.ndarray) and np.size(count) == 1:
                return int(np.ravel(count)[0])
        saved = list(saved.values())
    counts = map(saved_count, saved) if isinstance(saved, list) else ()
    return next((count for count in counts if count is not None), None)
