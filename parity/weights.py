"""The weights on which two models differ, whether or not the input reaches them."""

import dataclasses
import math
from collections.abc import Callable

import ml_dtypes
import numpy as np

from jaxmodel.config import ModelConfig
from jaxmodel.config.compare import Difference, differences
from jaxmodel.config.fields import Rewrite
from jaxmodel.config.weights import weight_specs
from jaxmodel.formats.adapting import adapted
from jaxmodel.formats.stored import StoredModel
from jaxmodel.support.progress import track
from parity.candidate import Quantized
from parity.findings import WeightDifference
from parity.metrics import ratio
from parity.recording import Recording
from parity.settings import adaptable_either_way
from parity.sketches import ROUNDINGS, WEIGHT_WIDTH, rounded, sketch

TOLERANCE = 1e-6
"""A few steps of float32, which a conversion may take."""
_SUMMATION_NOISE = 1e-12
_INT8_STEPS = 0.55  # Half a step, and room for a scale that is rounded to 16 bits.


def _rewrites(reference: ModelConfig, candidate: ModelConfig) -> list[Difference]:
    """The differences, such as `tied_head`, if rewritten weights can make up for all of them.

    `rope_length` changes no weight, so it does not count against that.
    """
    unpinned = (one.replace(rope_length=None) for one in (reference, candidate))
    for found in (differences(reference, candidate), differences(*unpinned)):
        if all(map(adaptable_either_way, found)):
            return found
    return []


def rewritten_gradients(reference: ModelConfig, candidate: ModelConfig) -> set[str]:
    """The weights that an export added, untied or reordered, whose gradients do not compare."""
    rewrites = {one.rewrite for one in _rewrites(reference, candidate)}
    if not rewrites:
        return set()
    ours, theirs = weight_specs(reference), weight_specs(candidate)
    names = theirs.keys() - ours.keys()
    if reference.tied_head != candidate.tied_head:
        names.add("embedding")
    if Rewrite.EITHER_WAY in rewrites:

        def indices(name: str) -> np.ndarray:
            return np.arange(ours[name].size, dtype=np.int32).reshape(ours[name].shape)

        rewritten = adapted(StoredModel(reference, indices), candidate)
        shared = ours.keys() & theirs.keys()
        names |= {name for name in shared if (np.diff(rewritten.read(name).ravel()) < 0).any()}
    return names


def weight_differences(
    recording: Recording, candidate: StoredModel, int8: Quantized | None = None
) -> list[WeightDifference]:
    """The weights that differ. One passes only if it is the other, rounded to fewer bits."""
    ours, theirs = weight_specs(recording.config), weight_specs(candidate.config)
    rewritten = bool(_rewrites(recording.config, candidate.config))
    found = []
    for name in track(list(ours | theirs), "weights"):
        shapes = [specs[name].shape if name in specs else "absent" for specs in (ours, theirs)]
        if shapes[0] != shapes[1] and not rewritten:
            found.append(
                WeightDifference(name, math.inf, TOLERANCE, f"{shapes[0]} and {shapes[1]}")
            )
            continue
        weight = None
        if not int8 or name not in int8.names or int8.has_original:
            weight = _compare(name, recording, candidate, rewritten=rewritten)
        if int8 and name in int8.names and not (weight and weight.fails):
            weight = _compare(name, recording, int8.values, rewritten=rewritten, int8=True)
        if weight:
            found.append(weight)
    return found


def _against_int8(name: str, distance: float, quantized: StoredModel) -> WeightDifference:
    """It passes if no further off than rounding allows. Honest rounding gives about half of that.

    Each output has 127 steps to its largest magnitude.
    """
    spec, weight = weight_specs(quantized.config)[name], quantized.read(name)
    shared = spec.axes[1:] if spec.role == "embedding" else spec.inputs
    steps = np.abs(weight).max(tuple(map(spec.axes.index, shared))).astype(np.float64) / 127
    size = float(np.linalg.norm(weight))
    limit = float(ratio(_INT8_STEPS * math.sqrt(np.square(steps).mean() * weight.size), size))
    error, limit = float(ratio(distance, size)), limit if 0 < limit < math.inf else TOLERANCE
    if error > limit:
        return WeightDifference(name, error, limit, "further off than int8's rounding")
    return WeightDifference(name, error, limit, "PyTorch's is rounded to int8", "int8")


def _compare(
    name: str,
    recording: Recording,
    candidate: StoredModel,
    *,
    rewritten: bool,
    int8: bool = False,
) -> WeightDifference | None:
    def recorded(dtype: str | None) -> np.ndarray:
        sketches = recording.rounded_weights[dtype] if dtype else recording.weights
        if rewritten:
            return _as_exported(name, sketches, recording.config, candidate.config)
        return sketches[name]

    def own(dtype: str | None) -> np.ndarray:
        model = _map_weights(candidate, lambda weight: rounded(weight, dtype))
        if rewritten and name in recording.weights:
            model = adapted(model, recording.config)
        return sketch(model.read(name), WEIGHT_WIDTH)

    ours, theirs = recorded(None), own(None)
    if int8:
        return _against_int8(name, float(np.linalg.norm(theirs - ours)), candidate)
    error = _distance(theirs, ours)
    if error <= TOLERANCE:
        return WeightDifference(name, error, TOLERANCE) if error > _SUMMATION_NOISE else None
    for dtype in ROUNDINGS:
        side, tolerance, coarser = "PyTorch", TOLERANCE, own(dtype)
        if _distance(coarser, ours) <= TOLERANCE:
            side, rest = "JAX", _distance(coarser, ours)
        elif dtype in recording.rounded_weights:
            rest = _distance(theirs, recorded(dtype))
        elif np.array_equal(coarser, theirs):
            # A recording of version 1 cannot tell rounding from any other change of its size.
            rest, tolerance = error, float(ml_dtypes.finfo(dtype).eps)
        else:
            continue
        if rest <= tolerance:
            return WeightDifference(name, rest, tolerance, f"{side}'s is rounded to {dtype}", dtype)
    return WeightDifference(name, error, TOLERANCE)


def _map_weights(model: StoredModel, change: Callable[[np.ndarray], np.ndarray]) -> StoredModel:
    return dataclasses.replace(model, read=lambda name: change(model.read(name)))


def _as_exported(
    name: str, sketches: dict[str, np.ndarray], ours: ModelConfig, theirs: ModelConfig
) -> np.ndarray:
    """The sketch of what `adapted` would make of the recorded weight. Sketches are linear."""
    specs = weight_specs(ours)
    if name not in specs:
        empty = np.zeros(min(weight_specs(theirs)[name].size, WEIGHT_WIDTH))
        return sketches["embedding"] if name == "head" else empty
    if specs[name].role != "vector":  # Only a vector, such as a norm's scale, gets an offset.
        return sketches[name]
    zeros = StoredModel(ours, lambda name: np.zeros(specs[name].shape, np.float32))
    return sketches[name] + sketch(adapted(zeros, theirs).read(name), WEIGHT_WIDTH)


def _distance(got: np.ndarray, want: np.ndarray) -> float:
    with np.errstate(invalid="ignore"):
        return float(ratio(float(np.linalg.norm(got - want)), float(np.linalg.norm(want))))


def with_detail(
    weight: WeightDifference, reference: StoredModel, candidate: StoredModel
) -> WeightDifference:
    """The difference with a description of which values differ, read from both models."""
    if weight.detail:
        return weight
    if rewrites := _rewrites(reference.config, candidate.config):
        changed = {one.setting.rpartition(".")[2] for one in rewrites}
        detail = f"it does not make up for the change of {', '.join(sorted(changed))}"
        return dataclasses.replace(weight, detail=detail) if weight.fails else weight
    ours, theirs = (model.read(weight.name).astype(np.float32) for model in (reference, candidate))
    if not (np.isfinite(ours).all() and np.isfinite(theirs).all()):
        detail = "not all values are finite"
    elif np.array_equal(np.sort(ours, None), np.sort(theirs, None)):
        transposed = np.array_equal(ours.T, theirs)
        detail = "transposed" if transposed else "the same values in another order"
    else:
        gaps = np.abs(ours - theirs)
        worst = [int(index) for index in np.unravel_index(gaps.argmax(), gaps.shape)]
        detail = (
            f"{np.count_nonzero(gaps)} of {gaps.size} differ, by up to {gaps.max():.3g} at {worst}"
        )
    return dataclasses.replace(weight, detail=detail)
