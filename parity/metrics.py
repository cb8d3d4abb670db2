"""How far apart two results are, and how far apart rounding may put them."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxmodel.config import RouterConfig
from parity.taps import depth_order

TOLERANCES = {"float32": 1e-4, "float16": 8e-3, "bfloat16": 6e-2, "int8": 0.12}
"""For one layer alone. The 16-bit ones are eight times the spacing of numbers near 1.

int8 puts about 1% of error into each matmul, and a trained attention layer turns that into 8%.
"""

# A gradient that is zero in exact arithmetic, such as a key bias's, is pure rounding. So none
# is judged on a scale below this share of the largest in its layer.
_GRADIENT_FLOOR = 1e-2


def coarsest(*dtypes: str) -> str:
    return max(dtypes, key=TOLERANCES.__getitem__)


def accumulated_tolerance(tolerance: float, depth: int) -> float:
    """Rounding errors of different layers are unrelated, so they add up like a random walk."""
    return tolerance * math.sqrt(depth + 1)


def token_errors(
    got: Float[np.ndarray, "batch seq width"],
    want: Float[np.ndarray, "batch seq width"],
    real: Bool[np.ndarray, "batch seq"] | bool = True,
) -> Float[np.ndarray, "batch seq"]:
    """Each real token's distance, relative to its own size or the median one if larger.

    Each token has its own scale because trained models have a few with huge activations, which
    would hide the errors of all others.
    """
    want = want.astype(np.float64)
    with np.errstate(invalid="ignore"):
        sizes, distances = np.linalg.norm(want, axis=-1), np.linalg.norm(got - want, axis=-1)
    return np.where(real, ratio(distances, np.maximum(sizes, np.median(sizes[real]))), 0)


def worst_token(
    got: Float[np.ndarray, "batch seq width"],
    want: Float[np.ndarray, "batch seq width"],
    judged: Bool[np.ndarray, "batch seq"],
    limits: Float[np.ndarray, "batch seq"],
) -> tuple[float | None, float]:
    """The error and the limit of the judged token with the largest ratio of the two.

    A token without a finite limit is not judged. A value that is not finite fails in any token.
    """
    judged, least = judged & np.isfinite(limits), min(float(limits.min()), 1.0)
    if not (np.isfinite(got).all() and np.isfinite(want).all()):
        return math.inf, least
    if not judged.any():
        return None, least
    found, limits = token_errors(got, want)[judged], limits[judged]
    token = (found / limits).argmax()
    return float(found[token]), float(limits[token])


def gradient_errors(
    got: Mapping[str, np.ndarray], want: Mapping[str, np.ndarray]
) -> dict[str, float]:
    """The relative distance of each gradient that both sides have, from their sketches."""
    sizes = {name: float(np.linalg.norm(value)) for name, value in want.items()}
    floors: dict[float, float] = {}
    for name, size in sizes.items():
        floors[depth_order(name)] = max(floors.get(depth_order(name), 0), _GRADIENT_FLOOR * size)
    return {
        name: float(
            ratio(
                float(np.linalg.norm(got[name] - want[name])), max(size, floors[depth_order(name)])
            )
        )
        for name, size in sizes.items()
        if name in got and got[name].shape == want[name].shape
    }


def ratio(distance: np.ndarray | float, size: np.ndarray | float) -> np.ndarray:
    """`distance / size`, where no distance is 0 at any size, and NaN is infinite."""
    with np.errstate(all="ignore"):
        value = np.where(distance == 0, 0.0, np.divide(distance, size))
    return np.where(np.isnan(value), np.inf, value)


@dataclasses.dataclass(frozen=True)
class Logits:
    """Over all tokens: how often the best token agrees, and KL(JAX || candidate) in nats."""

    top1_agreement: float
    mean_kl: float
    max_kl: float


def compare_logits(
    got: Float[np.ndarray, "batch seq vocab"], want: Float[np.ndarray, "batch seq vocab"]
) -> Logits:
    def log_softmax(logits: np.ndarray) -> np.ndarray:
        shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))

    with np.errstate(all="ignore"):
        p, q = log_softmax(want), log_softmax(got)
        kl = (np.exp(p) * (p - q)).sum(-1)
    kl = np.where(np.isnan(kl), np.inf, np.maximum(kl, 0))
    agreement = (got.argmax(-1) == want.argmax(-1)).mean()
    return Logits(float(agreement), float(kl.mean()), float(kl.max()))


def compare_choices(
    got: Int[np.ndarray, "batch seq k"],
    want: Int[np.ndarray, "batch seq k"],
    scores: Float[np.ndarray, "batch seq experts"],
    other_scores: Float[np.ndarray, "batch seq experts"] | None,
    router: RouterConfig,
    tolerance: Float[np.ndarray, "batch seq"] | float,
) -> tuple[Bool[np.ndarray, "batch seq"], Bool[np.ndarray, "batch seq"]]:
    """The tokens whose sets of experts differ by a near-tie, and those that differ by a fault.

    A near-tie is a choice that would be right if the `scores` behind `want` moved by `tolerance`
    of their spread. `other_scores` fill in the groups of experts that those excluded.
    """
    differs = (np.sort(got, -1) != np.sort(want, -1)).any(-1)
    ties, slack = np.zeros_like(differs), np.broadcast_to(tolerance, differs.shape)
    for token in zip(*np.nonzero(differs), strict=True):
        own = scores[token].astype(np.float64)
        if other_scores is not None:
            own = np.where(np.isneginf(own), other_scores[token], own)
        ties[token] = _is_near_tie(got[token], own, router, slack[token])
    return ties, differs & ~ties


def _is_near_tie(
    chosen: np.ndarray, scores: np.ndarray, router: RouterConfig, tolerance: float
) -> bool:
    if len(set(chosen.tolist()) & set(range(len(scores)))) < len(chosen):
        return False
    if not np.isfinite(scores[chosen]).all():
        return False
    slack = tolerance * np.ptp(scores[np.isfinite(scores)])
    if router.groups and router.top_groups:
        groups = scores.reshape(router.groups, -1)
        counted = router.ranked_per_group
        group_scores = np.sort(groups, -1)[:, -counted:].sum(-1)
        used = np.isin(np.arange(router.groups), chosen // groups.shape[1])
        if used.sum() > router.top_groups:
            return False
        if group_scores[used].min() < np.sort(group_scores)[-router.top_groups] - counted * slack:
            return False
        # A selected group with no chosen expert cannot be seen, so only used groups compete.
        scores = np.where(used[:, None], groups, -np.inf).ravel()
    return bool(scores[chosen].min() >= np.delete(scores, chosen).max(initial=-np.inf) - slack)
