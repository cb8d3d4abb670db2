"""What differs between two models before either runs: settings and weights."""

import dataclasses
import math
from collections.abc import Iterator, Mapping

import ml_dtypes
import numpy as np

from jaxmodel.config import ModelConfig, MoEConfig
from jaxmodel.config.patterns import SYMBOLS
from jaxmodel.config.weights import weight_specs
from jaxmodel.errors import InputError
from jaxmodel.formats.stored import StoredModel
from parity.metrics import ratio
from parity.report import Setting, Weight
from parity.sketches import weight_sketches

_SUMMATION_NOISE = 1e-12


def require_comparable(reference: ModelConfig, candidate: ModelConfig) -> None:
    """Refuse two models whose tap points do not match."""

    def outline(config: ModelConfig) -> dict[str, object]:
        return {
            "hidden_size": config.hidden_size,
            "vocab_size": config.vocab_size,
            "the number of layers": len(config.stack),
            "having a final norm": bool(config.output_norm),
        } | {
            f"layer {index}": "+".join(
                f"moe ({b.router.top_k} of {b.experts})" if isinstance(b, MoEConfig) else b.kind
                for b in layer.branches
            )
            for index, layer in enumerate(config.stack)
        }

    theirs = outline(candidate)
    for what, value in outline(reference).items():
        if value != theirs[what]:
            raise InputError(
                f"the two models differ in {what} ({value} and {theirs[what]}); "
                "compare two copies of one model"
            )


def _leaves(value: object, name: str) -> Iterator[tuple[str, object]]:
    if not isinstance(value, Mapping):
        yield name, value
        return
    for key, item in value.items():
        yield from _leaves(item, f"{name}.{key}" if name else key)


def _settings(config: ModelConfig) -> dict[str, object]:
    """Every setting, however the layers were spelt."""
    spelling = ("pattern", "layers", "init", *SYMBOLS.values())
    settings = {key: value for key, value in config.to_dict().items() if key not in spelling}
    for index, layer in enumerate(config.stack):
        branches = {branch.kind: branch.to_dict() for branch in layer.branches}
        settings[f"layers.{index}"] = branches | {"shared_norm": layer.shared_norm}
    return dict(_leaves(settings, ""))


def setting_differences(reference: ModelConfig, candidate: ModelConfig) -> list[Setting]:
    ours, theirs = _settings(reference), _settings(candidate)
    pairs = (Setting(name, ours.get(name), theirs.get(name)) for name in ours | theirs)
    return [pair for pair in pairs if pair.reference != pair.candidate]


def weight_differences(
    config: ModelConfig, sketches: Mapping[str, np.ndarray], candidate: StoredModel, dtype: str
) -> list[Weight]:
    """The weights that differ. One fails if it differs by more than rounding to `dtype` does."""
    tolerance = max(float(ml_dtypes.finfo(dtype).eps), 1e-6)
    ours, theirs = weight_specs(config), weight_specs(candidate.config)
    found, differences = weight_sketches(candidate), []
    for name in ours | theirs:
        shapes = [specs[name].shape if name in specs else "absent" for specs in (ours, theirs)]
        if shapes[0] != shapes[1]:
            differences.append(Weight(name, math.inf, tolerance, f"{shapes[0]} and {shapes[1]}"))
            continue
        with np.errstate(invalid="ignore"):
            distance = np.linalg.norm(found[name] - sketches[name])
        error = float(ratio(float(distance), float(np.linalg.norm(sketches[name]))))
        if error > _SUMMATION_NOISE:
            differences.append(Weight(name, error, tolerance))
    return differences


def explained(weight: Weight, reference: StoredModel, candidate: StoredModel) -> Weight:
    """The difference with an exact account of it, which takes both models' values."""
    if weight.detail:
        return weight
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
