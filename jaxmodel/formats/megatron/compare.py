"""Whether two configs compute the same function of the same weights."""

import math
from collections.abc import Iterator
from typing import Any

from jaxmodel.config import AttentionConfig, ModelConfig, MoEConfig, RouterConfig, YarnScaling
from jaxmodel.config.dense import BranchConfig

# Fields that do not change what given weights compute in inference.
_FREE = frozenset(
    """expand chunk_size implementation dt_init_range dt_init_floor a_init_range conv_init placement
    balance balance_weight sinkhorn_sharpness expert_bias_rate drop_policy z_weight jitter
    micro_batch dropout kind""".split()  # noqa: SIM905
)


def first_difference(ours: ModelConfig, theirs: ModelConfig) -> tuple[str, Any, Any] | None:
    """The first setting in which two models compute differently, with both values."""
    left, right = dict(_settings(ours)), dict(_settings(theirs))
    for name in left | right:
        a, b = left.get(name), right.get(name)
        if a != b and not (isinstance(a, float) and isinstance(b, float) and math.isclose(a, b)):
            return name, a, b
    return None


def _settings(config: ModelConfig) -> Iterator[tuple[str, Any]]:
    def flat(prefix: str, value: Any) -> Iterator[tuple[str, Any]]:
        if not isinstance(value, dict):
            yield prefix, value
            return
        for key in [key for key in value if key not in _FREE]:
            yield from flat(f"{prefix}.{key}", value[key])

    for name in ("hidden_size", "vocab_size", "tied_head", "head_bias", "learned_positions"):
        yield name, getattr(config, name)
    yield from (("embedding_scale", config.embedding_scale), ("logit_scale", config.logit_scale))
    yield "layers", [layer.name for layer in config.stack]
    yield from flat("norm", config.norm.to_dict())
    yield "final_norm", config.output_norm
    for index, layer in enumerate(config.stack):
        for branch in layer.branches:
            yield from flat(f"layers.{index}.{branch.kind}", _plainest(branch).to_dict())


def _plainest(branch: BranchConfig) -> BranchConfig:
    """One spelling for settings that have several."""
    if isinstance(branch, MoEConfig):
        router = plainest_router(branch.router)
        return branch.replace(router=router)
    if not isinstance(branch, AttentionConfig):
        return branch
    rope = branch.rope
    if rope and isinstance(yarn := rope.scaling, YarnScaling):
        rope = rope.replace(
            scaling=yarn.replace(magnitude=yarn.magnitude or yarn.gain(yarn.factor))
        )
    return branch.replace(scale=branch.score_scale, rope=rope)


def plainest_router(router: RouterConfig) -> RouterConfig:
    """Renormalising the best of a softmax is a softmax over the best."""
    alone = not (router.groups or router.expert_bias) and router.top_k > 1
    if router.score == "softmax" or (router.score == "pre_softmax" and router.normalize and alone):
        return router.replace(score="softmax", normalize=False)
    return router
