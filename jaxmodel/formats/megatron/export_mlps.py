"""MLPs, experts and their router as flags."""

from jaxmodel.config import MLPConfig, MoEConfig, RouterConfig
from jaxmodel.formats.megatron.export_attention import FlagValues


def mlp_flags(mlp: MLPConfig) -> FlagValues:
    return {
        "ffn_hidden_size": mlp.width,
        "swiglu": mlp.gated,
        "squared_relu": mlp.activation == "relu2" and not mlp.gated,
        "no_bias_gelu_fusion": mlp.activation == "gelu" and mlp.bias,
        "disable_bias_linear": not mlp.bias,
    }


def _simplified_router(router: RouterConfig) -> RouterConfig:
    """Renormalising the top k of a softmax equals a softmax over the top k logits."""
    plain_top_k = not (router.groups or router.expert_bias) and router.top_k > 1
    renormalised = router.score == "pre_softmax" and router.normalize
    if router.score == "softmax" or (renormalised and plain_top_k):
        return router.replace(score="softmax", normalize=False)
    return router


def moe_flags(moe: MoEConfig) -> FlagValues:
    router = _simplified_router(moe.router)
    renormalised = router.score == "pre_softmax" and router.normalize
    # Under aux_loss, MindSpeed renormalises too, but then drops the factor on the gates.
    with_loss = router.balance == "aux_loss" and router.balance_weight and router.scale == 1
    softmax_topk = router.score == "pre_softmax" and (
        router.expert_bias or (renormalised and not with_loss)
    )
    return (
        mlp_flags(moe.expert)
        | {
            "num_experts": moe.experts,
            "moe_ffn_hidden_size": moe.expert.width,
            "moe_latent_size": moe.latent,
            "moe_shared_expert_intermediate_size": moe.shared and moe.shared.width,
            "shared_expert_gate": moe.shared_gate,
            "moe_router_topk": router.top_k,
            "moe_router_load_balancing_type": "softmax_topk" if softmax_topk else router.balance,
            "moe_router_score_function": "sigmoid" if router.score == "sigmoid" else "softmax",
            "moe_router_pre_softmax": router.score == "pre_softmax",
            "norm_topk_prob": renormalised,
            "moe_router_topk_scaling_factor": None if router.scale == 1 else router.scale,
            "moe_router_num_groups": router.groups,
            "moe_router_group_topk": router.top_groups,
            "moe_router_enable_expert_bias": router.expert_bias,
            "moe_router_bias_update_rate": router.expert_bias_rate,
            "moe_aux_loss_coeff": router.balance_weight,
            "moe_z_loss_coeff": router.z_weight or None,
            "moe_input_jitter_eps": router.jitter or None,
            "moe_expert_capacity_factor": router.capacity_factor,
            "moe_token_drop_policy": router.drop_policy,
            "micro_batch_size": router.micro_batch,
        }
        | _own_rule(router)
    )


def _own_rule(router: RouterConfig) -> FlagValues:
    """What changes for the routers that only one of MindSpeed's balancing types gives."""
    if router.score == "sparsemixer":
        return {"moe_router_load_balancing_type": "sparsemixer_topk", "moe_aux_loss_coeff": None}
    if router.score != "pre_softmax" or router.expert_bias or not router.top_groups:
        return {}
    usual = router.ranked_per_group == router.top_k // router.top_groups
    limits = router.groups != router.top_groups
    if (limits and router.ranked_per_group != 1) or (
        usual and not (router.group_weight or router.traffic_weight or router.normalize)
    ):
        return {}
    return {
        "moe_router_load_balancing_type": "group_limited_greedy",
        "moe_router_pre_softmax": False,
        "moe_router_topk_scaling_factor": router.scale,
        "seq_aux": router.balance == "seq_aux_loss",
        "moe_device_level_aux_loss_coeff": router.group_weight,
        "moe_comm_aux_loss_coeff": router.traffic_weight,
    }
