"""The checks of a comparison: which runs are paired, and the errors of each pair."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxmodel.config import ModelConfig
from parity import metrics
from parity.candidate import Candidate
from parity.coverage import Gap
from parity.findings import RoutingResult
from parity.layouts import PLAIN, Layout
from parity.limits import Limits
from parity.recording import Recording
from parity.taps import Trace, has_capacity, routers, tap_points


class Pair(NamedTuple):
    """A run of the candidate, and the recorded run that it is compared with."""

    got: Trace
    want: Trace
    layout: Layout = PLAIN


@dataclasses.dataclass
class Check:
    """The outcome of one `Pair`.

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
        return any(map(self.fails_at, self.errors))

    def fails_at(self, name: str) -> bool:
        return (self.errors[name] or 0) > self.limits[name]


def own_routing(config: ModelConfig, check: Check, candidate: Candidate) -> list[RoutingResult]:
    """Without the routers whose input may have been wrong: their choices are an effect."""
    inputs = {tap.name: tap.input or "" for tap in tap_points(config)}

    def inherits(name: str) -> bool:
        if f"{name}.".startswith(f"{candidate.start}."):
            return False
        if inputs[name] not in check.errors:
            return check.fails
        return not candidate.isolates and check.fails_at(inputs[name])

    return [routing for routing in check.routing if not inherits(routing.name)]


def run_pairs(recording: Recording, candidate: Candidate, layout: Layout) -> dict[str, Pair]:
    """Run the candidate on one layout: the pairs, by the names of their checks."""
    tokens, config, full = recording.tokens, recording.config, recording.full_pass(layout)
    has_reference = "decoding" in recording.runs or not has_capacity(config)
    decodes = has_reference and candidate.decodes_like_a_full_pass(tokens.shape[1])

    def pair(want: Trace, *, alone: bool, cached: bool = False) -> Pair:
        inputs = want if alone else None
        return Pair(
            candidate.run(tokens, layout=layout, inputs=inputs, cached=cached), want, layout
        )

    if layout is not PLAIN:
        if not candidate.isolates:
            return {f"{layout.name} accumulated": pair(full, alone=False)}
        pairs = {layout.name: pair(full, alone=True)}
        # With a cache, no capacity applies, and rotary tables follow the cache's length.
        same = not has_capacity(config) and config.rope_seq_len is not None
        if decodes and same and layout.name == "padded":
            pairs["padded cached"] = pair(full, alone=True, cached=True)
        return pairs

    plain = pair(full, alone=False)
    if not candidate.isolates:
        return {"accumulated": plain}
    others = {"full", *(one.name for one in recording.layouts)}
    runs = {name: run for name, run in recording.runs.items() if name not in others}
    decoded = runs.pop("decoding", full) if has_capacity(config) else full
    pairs = {"alone": pair(full, alone=True)}
    if "embedding" in plain.got:  # It has no input but the tokens, so its error is its own.
        pairs["alone"].got["embedding"] = plain.got["embedding"]
    if decodes:
        pairs["cached"] = pair(decoded, alone=True, cached=True)
    pairs["accumulated"] = plain
    if decodes:
        pairs["decoding"] = pair(decoded, alone=False, cached=True)
    if candidate.required is not None:  # A port is the suspect, and no witness for JAX's paths.
        return pairs
    return pairs | {f"jax {name}": Pair(plain.got, run) for name, run in runs.items()}


def check_pair(
    config: ModelConfig,
    pair: Pair,
    limits: Limits,
    gaps: Mapping[str, Gap],
    required: frozenset[str] | None,
    *,
    alone: bool,
) -> Check:
    """Errors at every tap point, without padding and tokens that a near-tie routed differently."""
    got, want, layout = pair
    moes, real = routers(config), layout.real(want["embedding"].shape)
    everything = np.ones_like(real)
    check, feeding = Check({}, {}, [], everything), None
    allowed = limits.alone if alone else limits.accumulated

    def of_real(array: np.ndarray) -> np.ndarray:
        return array if layout.mask is None else array[real][None]

    for tap in tap_points(config):
        if tap.input != feeding:
            # A different expert changes its token, and through the next mixer all later ones.
            check.judged, feeding = np.minimum.accumulate(check.judged, axis=1), tap.input
            if alone and (feeding in gaps or (tap.name in gaps and not gaps[tap.name].layers)):
                check.judged = everything
        if (experts := f"{tap.name}.experts") in got and feeding is not None:
            router, scores = moes[tap.name].router, f"{tap.name}.scores"
            slack = min(allowed[tap.name].min(), 1.0)
            if not alone:  # The scores inherit the error of the layer's input.
                slack = np.clip(allowed[feeding], slack, 1.0)
            chosen = np.where(real[..., None], got[experts], want[experts])
            ties, faults = metrics.compare_choices(
                chosen, want[experts], want[scores], got.get(scores), router, slack
            )
            check.routing.append(
                RoutingResult(tap.name, int(real.sum()), int(ties.sum()), int(faults.sum()))
            )
            # Under a capacity, it also changes which other tokens are dropped.
            check.judged = check.judged & ~(ties.any() if router.capacity_factor else ties)
        if tap.name in got and tap.name in want:
            arrays = (got[tap.name], want[tap.name], check.judged, allowed[tap.name])
            error, limit = metrics.worst_token(*map(of_real, arrays))
            check.errors[tap.name], check.limits[tap.name] = error, limit
        # A scan's run is recorded without logits.
        elif (required is None or tap.name in required) and (
            tap.name != "logits" or tap.name in want
        ):
            check.limits[tap.name] = float(min(allowed[tap.name].min(), 1.0))
    return check
