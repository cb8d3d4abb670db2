"""Run a candidate on a recording's input, and turn the two sides' traces into a report."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from jaxmodel.config import ModelConfig
from jaxmodel.config.weights import weight_specs
from jaxmodel.formats.stored import StoredModel
from parity import metrics, notes
from parity.candidate import Candidate
from parity.findings import ISOLATED_CHECKS, RoutingResult, TapResult, WeightDifference
from parity.limits import Limits, fixed_limits, measured_limits
from parity.recording import Recording
from parity.report import Report
from parity.settings import setting_differences
from parity.taps import (
    Trace,
    depth_order,
    has_capacity,
    routers,
    tap_points,
)
from parity.tokenizer import tokenizer_differences
from parity.weights import rewritten_gradients, weight_differences


@dataclasses.dataclass
class _Check:
    """One PyTorch trace against one JAX trace.

    Attributes:
        errors: Of each tap point's `metrics.worst_token`. One that a trace lacks has only a limit.
        judged: The tokens that no near-tie affected.
    """

    errors: dict[str, float | None]
    limits: dict[str, float]
    routing: list[RoutingResult]
    judged: np.ndarray

    @property
    def fails(self) -> bool:
        return any((error or 0) > self.limits[name] for name, error in self.errors.items())


def _check(config: ModelConfig, got: Trace, want: Trace, limits: Limits, *, alone: bool) -> _Check:
    """Errors at every tap point, leaving out the tokens that a near-tie routed differently."""
    moes, everything = routers(config), np.ones(want["embedding"].shape[:2], bool)
    check, feeding = _Check({}, {}, [], everything), None
    allowed = limits.alone if alone else limits.accumulated
    for tap in tap_points(config):
        if tap.input != feeding:
            # A different expert changes its token, and through the next mixer all later ones.
            check.judged = everything if alone else np.minimum.accumulate(check.judged, axis=1)
            feeding = tap.input
        if (experts := f"{tap.name}.experts") in got and feeding is not None:
            router, scores = moes[tap.name].router, f"{tap.name}.scores"
            slack = min(allowed[tap.name].min(), 1.0)
            if not alone:  # The scores inherit the error of the layer's input.
                slack = np.clip(allowed[feeding], slack, 1.0)
            ties, faults = metrics.compare_choices(
                got[experts], want[experts], want[scores], got.get(scores), router, slack
            )
            check.routing.append(
                RoutingResult(tap.name, ties.size, int(ties.sum()), int(faults.sum()))
            )
            # Under a capacity, it also changes which other tokens are dropped.
            check.judged = check.judged & ~(ties.any() if router.capacity_factor else ties)
        if tap.name in got and tap.name in want:
            check.errors[tap.name], check.limits[tap.name] = metrics.worst_token(
                got[tap.name], want[tap.name], check.judged, allowed[tap.name]
            )
        elif tap.name != "logits" or tap.name in want:  # A scan's run is recorded without logits.
            check.limits[tap.name] = float(min(allowed[tap.name].min(), 1.0))
    return check


def _pairs(recording: Recording, candidate: Candidate) -> dict[str, tuple[Trace, Trace]]:
    """For each check, a run of the candidate and the recorded run that it is compared with."""
    tokens, runs = recording.tokens, dict(recording.runs)
    full = decoded = runs.pop("full")
    decodes = "decoding" in runs and candidate.decodes_like_a_full_pass(tokens.shape[1])
    if has_capacity(recording.config):
        decoded = runs.pop("decoding", full)
    plain = candidate.run(tokens)
    # The embedding has no input but the tokens, so its accumulated error is its own.
    pairs = {
        "alone": (candidate.run(tokens, inputs=full) | {"embedding": plain["embedding"]}, full)
    }
    if decodes:
        pairs["cached"] = candidate.run(tokens, inputs=decoded, cached=True), decoded
    pairs["accumulated"] = plain, full
    if decodes:
        pairs["decoding"] = candidate.run(tokens, cached=True), decoded
    return pairs | {f"jax {name}": (plain, run) for name, run in runs.items()}


def _gradients(
    recording: Recording, got: Mapping[str, np.ndarray], limits: Limits, *, judged: bool
) -> list[WeightDifference]:
    errors, gradients = metrics.gradient_errors(got, recording.gradients), []
    for name in sorted(weight_specs(recording.config), key=depth_order):
        if name in errors:
            error, limit = errors[name], limits.gradients[name]
            counts = error == math.inf or (judged and limit < math.inf)
            gradients.append(
                WeightDifference(
                    name, error if counts else None, limit if limit < math.inf else 1.0
                )
            )
    return gradients


def judge(
    recording: Recording,
    candidate: Candidate,
    stored: StoredModel,
    *,
    dtype: str,
    tolerance: float | None,
) -> Report:
    """`stored` and `dtype` are the candidate's. A `tolerance` that is given is never raised."""
    config, tokens, full = recording.config, recording.tokens, recording.runs["full"]
    settings = setting_differences(config, stored.config, own_rope_length=recording.own_rope_length)
    if recording.assets is not None:
        settings += tokenizer_differences(recording.assets, stored.assets)
    weights = weight_differences(recording, stored) + candidate.unloaded_weights()
    computed = metrics.coarsest(dtype, recording.dtype)
    coarsest = metrics.coarsest(computed, *(w.rounded_to for w in weights if w.rounded_to))

    pairs = _pairs(recording, candidate)
    drafts = (
        candidate.drafts and config.named_layers().keys() == stored.config.named_layers().keys()
    )
    tapped = config if drafts else config.replace(mtp=None)
    alone, plain = pairs["alone"][0], pairs["accumulated"][0]
    gradients = candidate.gradients(tokens) if recording.gradients else {}
    rewritten = rewritten_gradients(config, stored.config) if gradients else set()
    gradients = {name: sketch for name, sketch in gradients.items() if name not in rewritten}

    def evaluate(limits: Limits) -> tuple[dict[str, _Check], list[WeightDifference]]:
        checks = {
            k: _check(tapped, *pair, limits, alone=k in ISOLATED_CHECKS)
            for k, pair in pairs.items()
        }
        same_routes = bool(checks["accumulated"].judged.all())
        return checks, _gradients(recording, gradients, limits, judged=same_routes)

    floor = tolerance or metrics.TOLERANCES[coarsest]
    limits = fixed_limits(recording, floor)
    checks, by_weight = evaluate(limits)
    # Measuring takes many more runs and only raises limits, so what has passed does not need it.
    exceeded = any(c.fails for c in checks.values()) or any(g.fails for g in by_weight)
    if exceeded and not tolerance:
        limits = measured_limits(
            recording, candidate, coarsest, alone=alone, plain=plain, gradients=gradients
        )
        checks, by_weight = evaluate(limits)
    points = [
        TapResult(
            tap.name,
            {name: c.errors[tap.name] for name, c in checks.items() if tap.name in c.errors},
            floor,
            metrics.accumulated_tolerance(floor, tap.depth),
            {name: c.limits[tap.name] for name, c in checks.items() if tap.name in c.limits},
        )
        for tap in tap_points(tapped)
    ]

    judged = {name: check.judged for name, check in checks.items()}
    all_notes = [
        *notes.on_missing_taps(points, candidate.name),
        *notes.on_capacity(config, decodes="decoding" in checks),
        *notes.on_ties(judged, grads=bool(gradients)),
        *notes.on_rounding(limits, coarsest, coarsest if tolerance else computed),
        *notes.on_hidden_routers(tapped, candidate.name, plain),
        *([] if tapped == config else ["Multi-token prediction was not compared."]),
        *candidate.notes(tokens.shape[1], cache_fails=any(p.fails("cached") for p in points)),
        *notes.on_rewritten_gradients(rewritten),
        *notes.on_what_did_not_run(recording, stored),
    ]
    report = Report(
        reference=recording.description,
        candidate=candidate.describe(),
        shape=tokens.shape,
        points=points,
        logits=metrics.compare_logits(plain["logits"], full["logits"]),
        experts=checks["alone"].routing,
        weights=weights,
        settings=settings,
        gradients=by_weight,
        notes=all_notes,
    )
    fault = report.first_fault
    own = (*ISOLATED_CHECKS, "experts", "weights", "settings")
    inherited = fault and fault.check not in own and not any(point.missing for point in points)
    if tolerance and coarsest != "float32" and inherited:
        note = (
            f"No layer fails alone, and rounding to {coarsest} may add up to this; "
            "without --tolerance, the limits allow for that."
        )
        return dataclasses.replace(report, notes=[*all_notes, note])
    return report
