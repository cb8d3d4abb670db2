"""The router flags as a `RouterConfig`."""

from typing import Any

from jaxmodel.config import RouterConfig
from jaxmodel.formats.megatron.flags import Flags
from jaxmodel.support.errors import notice, require

_TYPE = "--moe-router-load-balancing-type"


def read_router(flags: Flags) -> RouterConfig:
    kind, top_k = flags.moe_router_load_balancing_type, flags.moe_router_topk
    if kind == "global_aux_loss":
        kind = "aux_loss"
        notice(
            "global_aux_loss changes no logits; further training has aux_loss in its place, "
            "which evens the load within each micro-batch"
        )
    capacity, jitter = flags.moe_expert_capacity_factor, flags.moe_input_jitter_eps
    require(capacity != 0, "--moe-expert-capacity-factor 0 drops every token; remove it")
    fields: dict[str, Any] = {
        "top_k": top_k,
        "z_weight": flags.moe_z_loss_coeff or 0.0,
        "jitter": jitter if jitter and not flags.input_jitter else 0.0,
        "micro_batch": flags.micro_batch_size or 1,
    }
    if capacity and capacity > 0:
        fields |= {"capacity_factor": capacity, "drop_policy": flags.moe_token_drop_policy}
    if kind == "sinkhorn":
        require(
            not flags.moe_aux_loss_coeff and "capacity_factor" not in fields,
            f"{_TYPE} sinkhorn allows neither --moe-aux-loss-coeff nor "
            "--moe-expert-capacity-factor; remove them",
        )
        score: Any = "sigmoid" if top_k == 1 else "pre_softmax"
        return RouterConfig(**fields, balance="sinkhorn", score=score, normalize=False)
    if kind not in _FIXED_RULES:
        return RouterConfig(**fields, **_balance(flags, kind), **_gates(flags, kind))
    require(
        "capacity_factor" not in fields and not flags.moe_router_enable_expert_bias,
        f"{_TYPE} {kind} allows neither --moe-expert-capacity-factor nor "
        "--moe-router-enable-expert-bias; remove them",
    )
    return RouterConfig(**fields, **_balance(flags, kind), **_FIXED_RULES[kind](flags))


def _balance(flags: Flags, kind: str) -> dict[str, Any]:
    if kind in ("softmax_topk", "sparsemixer_topk"):
        return {"balance": "none"}
    by_sequence = flags.seq_aux or kind == "seq_aux_loss"
    if kind == "none" and not by_sequence:
        return {"balance": "none"}
    balance = "seq_aux_loss" if by_sequence else "aux_loss"
    return {"balance": balance, "balance_weight": flags.moe_aux_loss_coeff}


def _gates(flags: Flags, kind: str) -> dict[str, Any]:
    score = "pre_softmax" if kind == "softmax_topk" else flags.moe_router_score_function
    if score == "softmax" and flags.moe_router_pre_softmax:
        score = "pre_softmax"
    require(
        score != "softmax" or flags.moe_router_topk > 1,
        "--moe-router-topk 1 makes every softmax gate 1; add --moe-router-pre-softmax",
    )
    fields: dict[str, Any] = {"score": score}
    if flags.moe_router_group_topk:
        fields["top_groups"] = flags.moe_router_group_topk
        fields["groups"] = flags.needed("moe_router_num_groups", "--moe-router-group-topk")
    if kind in ("aux_loss", "softmax_topk") and flags.norm_topk_prob:
        fields["normalize"] = True
    # Under aux_loss upstream normalises after scaling, which cancels the factor.
    if not (kind == "aux_loss" and "normalize" in fields):
        fields["scale"] = flags.moe_router_topk_scaling_factor or 1.0
    if flags.moe_router_enable_expert_bias:
        require(
            score == "sigmoid" or kind == "softmax_topk",
            "--moe-router-enable-expert-bias needs --moe-router-score-function sigmoid",
        )
        fields |= {"expert_bias": True, "expert_bias_rate": flags.moe_router_bias_update_rate}
    return fields


def _pai_megatron(flags: Flags) -> dict[str, Any]:
    """Upstream reads neither the groups nor the factor on the gates, and never normalises."""
    return {"score": "pre_softmax"}


def _group_limited_greedy(flags: Flags) -> dict[str, Any]:
    """DeepSeek-V2's rule. The gates are either normalised or scaled."""
    normalize = flags.moe_router_topk > 1 and flags.norm_topk_prob
    return {
        "score": "pre_softmax",
        "normalize": normalize,
        "scale": 1.0 if normalize else flags.moe_router_topk_scaling_factor or 1.0,
        "groups": flags.moe_router_num_groups or flags.expert_model_parallel_size,
        "top_groups": flags.needed("moe_router_group_topk", f"{_TYPE} group_limited_greedy"),
        "group_best": 1,
        "group_weight": flags.moe_device_level_aux_loss_coeff,
        "traffic_weight": flags.moe_comm_aux_loss_coeff,
    }


def _sparsemixer(flags: Flags) -> dict[str, Any]:
    """Upstream fixes the margin, whatever the jitter is."""
    require(flags.moe_router_topk == 2, f"{_TYPE} sparsemixer_topk needs --moe-router-topk 2")
    return {"score": "sparsemixer", "sparsemixer_eps": 0.01}


# MindSpeed's types that bring their own scores and gates.
_FIXED_RULES = {
    "pai_megatron_aux_loss": _pai_megatron,
    "group_limited_greedy": _group_limited_greedy,
    "sparsemixer_topk": _sparsemixer,
}
