"""What a report says about the checks that were left out or loosened."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from jaxmodel.config import ModelConfig
from jaxmodel.formats.stored import StoredModel
from parity.findings import ISOLATED_CHECKS, Findings, TapResult
from parity.limits import Limits
from parity.recording import Recording
from parity.taps import Trace, has_capacity, routers, tap_points
from parity.tokenizer import has_tokenizer


def on_missing_taps(points: Sequence[TapResult], candidate: str) -> Iterator[str]:
    if missing := [point.name for point in points if point.missing]:
        yield f"JAX and {candidate} are not compared at {', '.join(missing)}: an output is missing."


def _abridged(names: Sequence[str], every: Sequence[str]) -> str:
    """The names, with a pattern in place of more than three that differ only in their numbers."""
    patterns = {name: re.sub(r"\b\d+\b", "*", name) for name in every}
    counts, totals = Counter(patterns[name] for name in names), Counter(patterns.values())
    parts = {p: f"{n} of {totals[p]} {p}" for p, n in counts.items() if n > 3}
    return ", ".join(dict.fromkeys(parts.get(patterns[name], name) for name in names))


def on_taps_left_out(names: Sequence[str], config: ModelConfig, start: str | None) -> Iterator[str]:
    if start is not None:
        yield f"Only the tap points above were compared, from JAX's input to {start}."
    elif names:
        yield f"Not compared: {_abridged(names, [tap.name for tap in tap_points(config)])}."


def on_inputs_not_given(reasons: Mapping[str, str], candidate: str) -> Iterator[str]:
    for name, reason in reasons.items():
        yield f"The {name} input was not compared with {candidate}: {reason}."


def on_capacity(config: ModelConfig, *, decodes: bool) -> Iterator[str]:
    if has_capacity(config):
        instead = ", only with JAX's decoding" if decodes else ""
        yield (
            f"Decoding is not compared with the full pass{instead}: "
            "an expert's capacity depends on the call."
        )


def on_hidden_routers(
    config: ModelConfig, candidate: str, trace: Trace, compared: Collection[str]
) -> Iterator[str]:
    moes = list(routers(config))
    reached = [name for name in moes if name in compared or name.rpartition(".")[0] in compared]
    if unseen := [name for name in reached if f"{name}.experts" not in trace]:
        yield (
            f"The experts that {candidate} chose in {_abridged(unseen, moes)} were not seen, so a "
            "near-tie there counts as an error."
        )


def on_gradients(
    recording: Recording, compared: Collection[str], rewritten: Collection[str]
) -> Iterator[str]:
    if rewritten:
        yield f"Gradients are not compared for {len(rewritten)} weights that were rewritten."
    elif recording.gradients and not compared:
        yield "The recording's gradients are compared only with the bridge, and not in int8."


def on_fixed_limits(report: Findings, dtype: str, *, measurable: bool) -> Iterator[str]:
    fault, own = report.first_fault, (*ISOLATED_CHECKS, "experts", "weights", "settings")
    if not fault or fault.check in own or any(point.missing for point in report.points):
        return
    if measurable:
        yield (
            f"No layer fails alone, and rounding to {dtype} may add up to this; "
            "without --tolerance, the limits allow for that."
        )
    else:
        yield f"Rounding to {dtype} may add up to this; check in float32, or one layer at a time."


def on_ties(judged: Mapping[str, np.ndarray], *, grads: bool) -> Iterator[str]:
    left_out = {name: int((~tokens).sum()) for name, tokens in judged.items()}
    if counts := ", ".join(f"{count} in '{name}'" for name, count in left_out.items() if count):
        yield (
            f"Tokens at or after a near-tie between experts are not judged in later layers: of "
            f"{next(iter(judged.values())).size}, {counts}. float32 has far fewer near-ties than a "
            "16-bit type."
        )
    if grads and left_out["accumulated"]:
        yield "Gradients are not judged after a near-tie; try float32 or another --seed."


def on_rounding(limits: Limits, dtype: str, computed: str) -> Iterator[str]:
    if dtype != computed:
        yield (
            f"One side's weights are the other's rounded to {dtype}, so the tolerances are that "
            f"type's. For those of {computed}, run each model by itself."
        )
    parts = {
        "tokens' accumulated logits": limits.accumulated["logits"].ravel(),
        "gradients": np.array(list(limits.gradients.values())),
    }
    lost = [f"{n} of {len(x)} {what}" for what, x in parts.items() if (n := np.isinf(x).sum())]
    if lost:
        yield (
            f"This model magnifies rounding to {dtype} too much to judge {' and '.join(lost)}"
            + ("." if dtype == "float32" else "; check it in float32.")
        )


def on_unrepeatable(candidate: str) -> Iterator[str]:
    yield (
        f"No limits were measured, since {candidate} gave other results in a second run: it keeps "
        "state, draws random numbers, or relies on a submodule changing its input in place."
    )


def on_what_did_not_run(recording: Recording, stored: StoredModel | None) -> Iterator[str]:
    config, length = recording.config, recording.tokens.shape[1]
    start = max((scaling.original_length for scaling in config.length_scalings), default=0)
    if config.rope_length is None and length <= start:
        how = "compared as settings only" if stored else "not compared"
        yield (
            f"The rotary tables for more than {start} tokens were {how}; "
            f"to run them, give --seq-len or --rope-length above {start}."
        )
    if stored is None:
        return
    if recording.assets is None:
        yield (
            "A recording of version 1 holds no tokenizer, and tells a weight's rounding from its "
            "damage only by size; record again to compare both."
        )
    elif has_tokenizer(recording.assets) != has_tokenizer(stored.assets):
        side = "JAX" if has_tokenizer(recording.assets) else "PyTorch"
        yield f"Only {side}'s model has a tokenizer, so no tokenizer is compared."
