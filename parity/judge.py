"""Run a candidate on a recording's input, and turn the two sides' traces into a report."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from jaxmodel.config import Mamba2Config, ModelConfig
from jaxmodel.config.weights import weight_specs
from jaxmodel.formats.stored import StoredModel
from parity import metrics
from parity.differences import setting_differences, weight_differences
from parity.recording import Recording
from parity.report import ALONE, Point, Report, Routing, Weight, depth_order
from parity.taps import Candidate, Trace, routers, tap_points

# A gradient that is zero in exact arithmetic, such as a key bias's, is pure rounding. So none
# is judged on a scale below this share of the largest in its layer.
_GRADIENT_FLOOR = 1e-2


@dataclasses.dataclass
class _Check:
    """One PyTorch trace against one JAX trace."""

    errors: dict[str, float | None]
    routing: list[Routing]
    judged: np.ndarray


def _check(
    config: ModelConfig, got: Trace, want: Trace, tolerance: float, *, alone: bool
) -> _Check:
    """Errors at every tap point, leaving out the tokens that a near-tie sent another way."""
    moes, everything = routers(config), np.ones(want["embedding"].shape[:2], bool)
    check, layer = _Check({}, [], everything), None
    for tap in tap_points(config):
        if tap.layer != layer:
            # A different expert changes its token, and through the next mixer all later ones.
            check.judged = everything if alone else np.minimum.accumulate(check.judged, axis=1)
            layer = tap.layer
        if (experts := f"{tap.name}.experts") in got:
            router, scores = moes[tap.name].router, f"{tap.name}.scores"
            limit = tolerance if alone else metrics.accumulated(tolerance, tap.depth)
            ties, faults = metrics.compare_choices(
                got[experts], want[experts], want[scores], got.get(scores), router, limit
            )
            check.routing.append(Routing(tap.name, ties.size, int(ties.sum()), int(faults.sum())))
            # Under a capacity, it also changes which other tokens are dropped.
            check.judged = check.judged & ~(ties.any() if router.capacity_factor else ties)
        if tap.name in got and tap.name in want:
            check.errors[tap.name] = metrics.error(got[tap.name], want[tap.name], check.judged)
    return check


def _gradients(
    config: ModelConfig,
    got: Mapping[str, np.ndarray],
    want: Mapping[str, np.ndarray],
    tolerance: float,
    *,
    judged: bool,
) -> list[Weight]:
    sizes = {name: float(np.linalg.norm(value)) for name, value in want.items()}
    floors: dict[float, float] = {}
    for name, size in sizes.items():
        floors[depth_order(name)] = max(floors.get(depth_order(name), 0), _GRADIENT_FLOOR * size)
    limit = metrics.accumulated(tolerance, 2 * len(config.stack))
    gradients = []
    for name in sorted(weight_specs(config), key=depth_order):
        # A weight that only one side has is already among the weight differences.
        if name in want and name in got and got[name].shape == want[name].shape:
            distance = float(np.linalg.norm(got[name] - want[name]))
            error = float(metrics.ratio(distance, max(sizes[name], floors[depth_order(name)])))
            gradients.append(Weight(name, error if judged or error == np.inf else None, limit))
    return gradients


def judge(
    recording: Recording,
    candidate: Candidate,
    stored: StoredModel,
    gradients: Mapping[str, np.ndarray],
    *,
    dtype: str,
    tolerance: float,
) -> Report:
    """`stored` and `gradients` are the candidate's, and `dtype` the coarser of the two sides'."""
    config, tokens, full = recording.config, recording.tokens, recording.runs["full"]

    def check(got: Trace, want: Trace = full, *, alone: bool = False) -> _Check:
        return _check(config, got, want, tolerance, alone=alone)

    plain, notes = candidate.run(tokens), []
    # The embedding has no input but the tokens, so its accumulated error is its own.
    on_its_own = candidate.run(tokens, inputs=full) | {"embedding": plain["embedding"]}
    checks = {"alone": check(on_its_own, alone=True)}
    if decodes := "decoding" in recording.runs:
        checks["cached"] = check(candidate.run(tokens, inputs=full, cached=True), alone=True)
    else:
        notes.append("Decoding is not compared: an expert's capacity depends on the call's length.")
    checks["accumulated"] = check(plain)
    if decodes:
        checks["decoding"] = check(candidate.run(tokens, cached=True))
    checks |= {f"jax {n}": check(plain, run) for n, run in recording.runs.items() if n != "full"}

    points = [
        Point(
            tap.name,
            {name: c.errors[tap.name] for name, c in checks.items() if tap.name in c.errors},
            tolerance,
            metrics.accumulated(tolerance, tap.depth),
        )
        for tap in tap_points(config)
    ]
    left_out = {name: int((~check.judged).sum()) for name, check in checks.items()}
    if counts := ", ".join(f"{count} in '{name}'" for name, count in left_out.items() if count):
        notes.append(
            f"Tokens at or after a near-tie between experts are not judged in later layers: "
            f"of {tokens.size}, {counts}. float32 has far fewer near-ties than a 16-bit type."
        )
    same_routes = not left_out["accumulated"]
    if gradients and not same_routes:
        notes.append("Gradients are not judged after a near-tie; try float32 or another --seed.")
    if unseen := [name for name in routers(config) if f"{name}.experts" not in plain]:
        notes.append(
            f"{candidate.name} does not show its choice of experts in {', '.join(unseen)}."
        )
    limited = any(
        mixer.dt_limit != Mamba2Config.dt_limit for mixer in config.branches(Mamba2Config)
    )
    if limited and candidate.name == "transformers" and any(p.fails("cached") for p in points):
        notes.append("transformers 5.27 applies dt_limit in its scan, but not when it decodes.")
    report = Report(
        reference=recording.description,
        candidate=candidate.describe(),
        shape=tokens.shape,
        points=points,
        logits=metrics.compare_logits(plain["logits"], full["logits"]),
        experts=checks["alone"].routing,
        weights=weight_differences(config, recording.weights, stored, dtype),
        settings=setting_differences(config, stored.config),
        gradients=_gradients(config, gradients, recording.gradients, tolerance, judged=same_routes),
        notes=notes,
    )
    fault = report.first_fault
    if dtype != "float32" and fault and fault.check not in (*ALONE, "experts", "weights"):
        note = f"No layer fails alone, and rounding to {dtype} may add up to this; try float32."
        return dataclasses.replace(report, notes=[*notes, note])
    return report
