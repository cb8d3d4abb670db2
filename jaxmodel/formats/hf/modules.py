"""The tensor names of the modules that several families share."""

from jaxmodel.config import MoEConfig
from jaxmodel.formats.hf.family import BranchNames, MTPNames, TensorNames
from jaxmodel.formats.namemap import Link, linear, mamba1_links, mamba2_links, norm, under


def in_module(module: str, links: list[Link]) -> BranchNames:
    """These links inside `module`, for a branch whose names do not depend on its config."""
    return lambda branch: under("", f"{module}.", links)


def mlp(prefix: str = "") -> list[Link]:
    parts = ("gate", "up", "down")
    return [link for part in parts for link in linear(f"{part}_proj", prefix + part)]


ATTENTION = [
    *(link for name in ("q_proj", "k_proj", "v_proj") for link in linear(name, name)),
    *linear("o_proj", "out_proj"),
    *norm("q_norm", "q_norm"),
    *norm("k_norm", "k_norm"),
]
SELF_ATTN = in_module("self_attn", ATTENTION)
FUSED_ATTENTION = [*linear("qkv_proj", "q_proj", "k_proj", "v_proj"), *linear("o_proj", "out_proj")]
FUSED_MLP = [*linear("gate_up_proj", "gate", "up"), *linear("down_proj", "down")]
MAMBA1, MAMBA2 = mamba1_links(), mamba2_links()


def separate_experts(
    module: str,
    others: list[Link],
    parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> BranchNames:
    """A module for each expert, with its gate, up and down `parts`, and the links in `others`."""

    def links(moe: MoEConfig) -> list[Link]:
        each = [
            Link(f"experts.{expert}.{theirs}.weight", f"experts_{ours}", expert=expert)
            for expert in range(moe.experts)
            for theirs, ours in zip(parts, ("gate", "up", "down"), strict=True)
        ]
        return under("", f"{module}.", others + each)

    return links


ROUTER = linear("gate", "router")
BIASED_ROUTER_AND_SHARED = [
    *ROUTER,
    Link("gate.e_score_correction_bias", "expert_bias"),
    *under("", "shared_experts.", mlp("shared_")),
]
QWEN_ROUTER_AND_SHARED = [
    *ROUTER,
    *under("", "shared_expert.", mlp("shared_")),
    *linear("shared_expert_gate", "shared_router"),
]


def block_names(
    experts: list[Link] = ROUTER, mtp: MTPNames | None = None, **others: BranchNames
) -> TensorNames:
    """The usual blocks, with `self_attn` and `mlp`. `experts` are the links beside the experts."""
    usual = {
        "attention": SELF_ATTN,
        "mlp": in_module("mlp", mlp()),
        "moe": separate_experts("mlp", experts),
    }
    return TensorNames(
        branches=usual | others,
        fused_experts=in_module("mlp", experts + stacked_experts()),
        mtp=mtp,
    )


def stacked_experts(first: str = "gate_up_proj") -> list[Link]:
    return [
        Link(f"experts.{first}", ("experts_gate", "experts_up")),
        Link("experts.down_proj", "experts_down"),
    ]


GRANITE_SHARED = [
    *linear("shared_mlp.input_linear", "shared_gate", "shared_up"),
    *linear("shared_mlp.output_linear", "shared_down"),
]


def granite_experts(moe: MoEConfig) -> list[Link]:
    return [
        *linear("block_sparse_moe.router.layer", "router"),
        *linear("block_sparse_moe.input_linear", "experts_gate", "experts_up"),
        *linear("block_sparse_moe.output_linear", "experts_down"),
        *GRANITE_SHARED,
    ]


def granite_fused_experts(moe: MoEConfig) -> list[Link]:
    routed = [*linear("router", "router"), *stacked_experts()]
    return under("", "block_sparse_moe.", routed) + GRANITE_SHARED
