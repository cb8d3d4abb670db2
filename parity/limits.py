"""The error allowed to each token and each gradient.

One figure for each type does not serve every model: a norm of small values magnifies one token's
rounding, and a deep stack of mixers all of it. So the candidate runs again with noise as large as
rounding, and each limit rises to a multiple of what that noise did in the same place.
"""

import dataclasses
from collections.abc import Mapping

import numpy as np

from jaxmodel.support.progress import track
from parity import metrics
from parity.candidate import Candidate
from parity.coverage import Gap
from parity.layouts import Layout
from parity.recording import Recording
from parity.taps import Trace, tap_points

NOISE = {"float32": 2**-20, "float16": 2**-11, "bfloat16": 2**-8, "int8": 2**-7}
"""The largest error of one rounding. float32 also rounds each term of a sum, so it gets 16."""
DRAWS = 8
"""How many runs with noise there are. The largest change counts."""
MARGIN = 5
"""A limit is this many times that change, since real rounding may be worse than any draw."""


@dataclasses.dataclass(frozen=True)
class Limits:
    """A (batch, seq) array for each tap point, and a number for each weight's gradient."""

    alone: dict[str, np.ndarray]
    accumulated: dict[str, np.ndarray]
    gradients: dict[str, float]


def fixed_limits(recording: Recording, tolerance: float, gaps: Mapping[str, Gap]) -> Limits:
    config, shape = recording.config, recording.tokens.shape
    taps = list(tap_points(config))

    def after(layers: int) -> np.ndarray:
        return np.full(shape, metrics.accumulated_tolerance(tolerance, layers))

    return Limits(
        {tap.name: after(gaps[tap.name].layers if tap.name in gaps else 0) for tap in taps},
        {tap.name: after(tap.depth) for tap in taps},
        dict.fromkeys(
            recording.gradients, metrics.accumulated_tolerance(tolerance, 2 * len(config.stack))
        ),
    )


def is_repeatable(
    recording: Recording,
    candidate: Candidate,
    layout: Layout,
    fixed: Limits,
    *,
    alone: Trace,
    plain: Trace,
) -> bool:
    """Whether noise of size 0 gives these results again. A change would pass for rounding."""
    tokens, full = recording.tokens, recording.full_pass(layout)
    real = layout.real(tokens.shape)
    with candidate.with_noise(0, 0):
        for limits, inputs, want in ((fixed.alone, full, alone), (fixed.accumulated, None, plain)):
            got = candidate.run(tokens, layout=layout, inputs=inputs) if want else {}
            for name in limits.keys() & got.keys() & want.keys():
                if (
                    _finite(metrics.token_errors(got[name], want[name], real)) > limits[name]
                ).any():
                    return False
    return True


def measured_limits(
    recording: Recording,
    candidate: Candidate,
    layout: Layout,
    dtype: str,
    gaps: Mapping[str, Gap],
    *,
    alone: Trace,
    plain: Trace,
    gradients: Mapping[str, np.ndarray],
) -> Limits:
    """The limits for this model and layout.

    The last three arguments are the candidate's own results. One that is empty is not run again.
    """
    tokens, full = recording.tokens, recording.full_pass(layout)
    tolerance, real = metrics.TOLERANCES[dtype], layout.real(tokens.shape)
    fixed, changes = fixed_limits(recording, tolerance, gaps), fixed_limits(recording, 0.0, gaps)

    def keep_largest(largest: dict[str, np.ndarray], inputs: Trace | None, want: Trace) -> None:
        got = candidate.run(tokens, layout=layout, inputs=inputs) if want else {}
        for name in largest.keys() & got.keys():
            errors = metrics.token_errors(got[name], want[name], real)
            largest[name] = np.fmax(largest[name], _finite(errors))

    for seed in track(range(DRAWS), "rounding"):
        with candidate.with_noise(NOISE[dtype], seed):
            keep_largest(changes.alone, full, alone)
            keep_largest(changes.accumulated, None, plain)
            again = candidate.gradients(tokens) if gradients else {}
        for name, error in metrics.gradient_errors(again, gradients).items():
            if name in changes.gradients:
                changes.gradients[name] = max(changes.gradients[name], float(_finite(error)))

    def outliers_only(name: str) -> np.ndarray:
        """Scaled so that the median token keeps the tolerance: an imprecise layer must fail."""
        limits = MARGIN * changes.alone[name]
        if name in gaps and gaps[name].layers:  # Several layers' errors have added up.
            return limits
        return limits * tolerance / max(tolerance, np.median(limits[real]))

    return Limits(
        {k: _raised(x, outliers_only(k)) for k, x in fixed.alone.items()},
        {k: _raised(x, MARGIN * changes.accumulated[k]) for k, x in fixed.accumulated.items()},
        {k: float(_raised(x, MARGIN * changes.gradients[k])) for k, x in fixed.gradients.items()},
    )


def _raised(fixed: np.ndarray | float, measured: np.ndarray | float) -> np.ndarray:
    """An error as large as the value itself no longer grows with its cause, and has no limit."""
    return np.where(measured < 1, np.maximum(fixed, measured), np.inf)


def _finite(errors: np.ndarray | float) -> np.ndarray:
    """An overflow must not raise a limit."""
    return np.where(np.isfinite(errors), errors, 0)
