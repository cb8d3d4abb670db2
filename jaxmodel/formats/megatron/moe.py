"""The expert flags as an `MoEConfig`."""

from typing import Literal

from jaxmodel.config import MLPConfig, MoEConfig, RouterConfig
from jaxmodel.formats.megatron.flags import Flags, errors_as_flags
from jaxmodel.formats.megatron.router import read_router
from jaxmodel.support.errors import require


def read_moe(flags: Flags, mlp: MLPConfig) -> MoEConfig:
    experts = flags.needed("num_experts", "a layer of experts")
    require(not mlp.bias, "--num-experts allows no linear bias; add --disable-bias-linear")
    width = mlp.width
    shared, count = flags.moe_shared_expert_intermediate_size, flags.n_shared_experts
    require(
        not (shared and count) or shared == count * width,
        f"--moe-shared-expert-intermediate-size ({shared}) is not --n-shared-experts ({count}) "
        f"times the expert width ({width}); give only one",
    )
    shared = shared or (count or 0) * width
    with errors_as_flags(
        top_k="--moe-router-topk",
        groups="--moe-router-num-groups",
        top_groups="--moe-router-group-topk",
        experts="--num-experts",
        width="--n-shared-experts times the expert width",
    ):
        router = read_router(flags)
        return MoEConfig(
            experts=experts,
            expert=mlp,
            router=router,
            shared=mlp.replace(width=shared) if shared else None,
            shared_gate=bool(shared) and (flags.shared_expert_gate | flags.moe_shared_expert_gate),
            latent=flags.moe_latent_size,
            placement=_placement(flags, router),
        )


def _placement(flags: Flags, router: RouterConfig) -> Literal["auto", "tp_extend_ep", "cut"]:
    if flags.moe_tp_extend_ep:
        require(
            router.capacity_factor is None,
            "--moe-tp-extend-ep allows no --moe-expert-capacity-factor; remove one of them",
        )
        return "tp_extend_ep"
    tp = flags.tensor_model_parallel_size
    return "cut" if tp > 1 and flags.expert_tensor_parallel_size in (None, tp) else "auto"
