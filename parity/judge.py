"""Run a candidate on a recording's input, and turn the two sides' traces into a report."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from jaxmodel.config.weights import weight_specs
from jaxmodel.formats.stored import StoredModel
from parity import coverage, metrics, notes
from parity.candidate import Candidate
from parity.checks import Check, Pair, check_pair, own_routing, run_pairs
from parity.findings import ISOLATED_CHECKS, SettingDifference, TapResult, WeightDifference
from parity.layouts import PLAIN, Layout
from parity.limits import Limits, fixed_limits, is_repeatable, measured_limits
from parity.recording import Recording
from parity.report import Report
from parity.settings import setting_differences
from parity.taps import Trace, depth_order, tap_points
from parity.tokenizer import tokenizer_differences
from parity.weights import rewritten_gradients, weight_differences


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


def _settings(recording: Recording, stored: StoredModel) -> list[SettingDifference]:
    own = recording.own_rope_length
    settings = setting_differences(recording.config, stored.config, own_rope_length=own)
    if recording.assets is not None:
        settings += tokenizer_differences(recording.assets, stored.assets)
    return settings


def _run(recording: Recording, candidate: Candidate) -> tuple[dict[str, Pair], dict[str, str]]:
    """The pairs of every layout that the candidate takes, and why it takes no others."""
    pairs: dict[str, Pair] = {}
    not_given: dict[str, str] = {}
    for layout in (PLAIN, *recording.layouts):
        if (reason := candidate.refusal(layout, recording.tokens.shape)) is None:
            pairs |= run_pairs(recording, candidate, layout)
        elif layout is not PLAIN:
            not_given[layout.name] = reason
    return pairs, not_given


def judge(
    recording: Recording,
    candidate: Candidate,
    stored: StoredModel | None,
    *,
    dtype: str,
    tolerance: float | None,
) -> Report:
    """`stored` and `dtype` are the candidate's; a port has no `stored`.

    A `tolerance` that is given is never raised.
    """
    config, tokens, full = recording.config, recording.tokens, recording.runs["full"]
    theirs = stored.config if stored else config
    weights = weight_differences(recording, stored, candidate.in_int8()) if stored else []
    weights += candidate.unloaded_weights()
    computed = metrics.coarsest(dtype, recording.dtype)
    coarsest = metrics.coarsest(computed, *(w.rounded_to for w in weights if w.rounded_to))
    floor = tolerance or metrics.TOLERANCES[coarsest]

    pairs, not_given = _run(recording, candidate)
    drafts = candidate.drafts and config.named_layers().keys() == theirs.named_layers().keys()
    tapped, required = config if drafts else config.replace(mtp=None), candidate.required
    compared = {tap.name for tap in tap_points(tapped)}
    if required is not None:
        compared &= required.union(*(pair.got for pair in pairs.values()))
    gaps = coverage.gaps(tapped, compared, candidate.start)
    gradients = candidate.gradients(tokens) if recording.gradients else {}
    rewritten = rewritten_gradients(config, theirs) if gradients else set()
    gradients = {name: sketch for name, sketch in gradients.items() if name not in rewritten}

    def got(check: str) -> Trace:
        return pairs[check].got if check in pairs else {}

    def evaluate(layout: Layout, limits: Limits) -> tuple[dict[str, Check], list[WeightDifference]]:
        checks = {
            name: check_pair(tapped, pair, limits, gaps, required, alone=name in ISOLATED_CHECKS)
            for name, pair in pairs.items()
            if pair.layout is layout
        }
        if not (gradients and layout is PLAIN):
            return checks, []
        same_routes = bool(checks["accumulated"].judged.all())
        return checks, _gradients(recording, gradients, limits, judged=same_routes)

    fixed = plain_limits = fixed_limits(recording, floor, gaps)
    checks: dict[str, Check] = {}
    by_weight: list[WeightDifference] = []
    repeatable = True
    layouts = list(dict.fromkeys(pair.layout for pair in pairs.values()))
    for layout in layouts:
        found, wrong = evaluate(layout, fixed)
        # Measuring takes many more runs and only raises limits, so a pass does not need it.
        exceeded = any(c.fails for c in found.values()) or any(g.fails for g in wrong)
        if exceeded and not tolerance and candidate.takes_noise:
            own, grads = {"alone": got(layout.name), "plain": {}}, {}
            if layout is PLAIN:
                own, grads = {"alone": got("alone"), "plain": got("accumulated")}, gradients
            if repeatable and not stored:
                repeatable = is_repeatable(recording, candidate, layout, fixed, **own)
            if repeatable:
                limits = measured_limits(
                    recording, candidate, layout, coarsest, gaps, **own, gradients=grads
                )
                found, wrong = evaluate(layout, limits)
                plain_limits = limits if layout is PLAIN else plain_limits
        checks |= found
        by_weight += wrong

    points = [
        TapResult(
            tap.name,
            {name: c.errors[tap.name] for name, c in checks.items() if tap.name in c.errors},
            float(fixed.alone[tap.name].min()),
            float(fixed.accumulated[tap.name].min()),
            {name: c.limits[tap.name] for name, c in checks.items() if tap.name in c.limits},
            gaps[tap.name].names,
        )
        for tap in tap_points(tapped)
        if tap.name in compared
    ]
    not_compared = [tap.name for tap in tap_points(tapped) if tap.name not in compared]
    failed = {name for name, check in checks.items() if check.fails}
    first = next(iter(pairs.values())).got
    all_notes = [
        *notes.on_missing_taps(points, candidate.name),
        *notes.on_taps_left_out(not_compared, tapped, candidate.start),
        *notes.on_capacity(config, decodes="decoding" in checks),
        *notes.on_ties({name: c.judged for name, c in checks.items()}, grads=bool(gradients)),
        *notes.on_rounding(plain_limits, coarsest, coarsest if tolerance else computed),
        *([] if repeatable else notes.on_unrepeatable(candidate.name)),
        *notes.on_hidden_routers(tapped, candidate.name, first, compared),
        *([] if tapped == config else ["Multi-token prediction was not compared."]),
        *candidate.notes(tokens.shape[1], failed=failed),
        *notes.on_inputs_not_given(not_given, candidate.name),
        *notes.on_gradients(recording, gradients, rewritten),
        *notes.on_what_did_not_run(recording, stored),
    ]
    logits = got("accumulated").get("logits")
    report = Report(
        reference=recording.description,
        candidate=candidate.describe(),
        shape=tokens.shape,
        points=points,
        logits=None if logits is None else metrics.compare_logits(logits, full["logits"]),
        experts=own_routing(tapped, next(iter(checks.values())), candidate),
        weights=weights,
        settings=_settings(recording, stored) if stored else [],
        gradients=by_weight,
        notes=all_notes,
        not_compared=not_compared,
        inputs=[layout.name for layout in layouts],
        not_given=not_given,
        weights_compared=stored is not None,
    )
    if coarsest != "float32" and (tolerance or not candidate.takes_noise):
        extra = notes.on_fixed_limits(report, coarsest, measurable=candidate.takes_noise)
        return dataclasses.replace(report, notes=[*all_notes, *extra])
    return report
