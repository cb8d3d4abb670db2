"""Megatron's checks of the parallel sizes, and the equivalent mesh."""

import math

from jaxmodel.config import (
    AttentionConfig,
    DeltaConfig,
    Mamba2Config,
    MeshConfig,
    ModelConfig,
    MoEConfig,
)
from jaxmodel.formats.megatron.flags import Flags
from jaxmodel.formats.megatron.model import branches_of
from jaxmodel.formats.megatron.stacks import hybrid_patterns, layer_symbols
from jaxmodel.support.errors import notice, require

_UNEVEN_STAGES = (
    "num_layer_list",
    "pipeline_model_parallel_layout",
    "decoder_first_pipeline_num_layers",
    "decoder_last_pipeline_num_layers",
)


def read_mesh(flags: Flags, model: ModelConfig, devices: int | None) -> tuple[MeshConfig, int]:
    """The mesh and upstream's data-parallel size, on `devices` or on the fewest possible."""
    tp, cp = flags.tensor_model_parallel_size, flags.context_parallel_size
    pp, ep = flags.pipeline_model_parallel_size, flags.expert_model_parallel_size
    moe = next(iter(branches_of(model, MoEConfig)), None)
    require(moe or ep == 1, f"--expert-model-parallel-size {ep} needs --num-experts")
    etp = (moe and flags.expert_tensor_parallel_size) or tp
    if moe:
        _check_experts(flags, moe, tp, ep)
    _check_heads(model, tp)
    _check_pipeline(flags, pp)
    fewest = pp * math.lcm(tp * cp, etp * ep)
    devices = devices or fewest
    require(
        devices % fewest == 0,
        f"the parallel sizes (tensor {tp}, pipeline {pp}, context {cp}, expert {ep}) need a "
        f"multiple of {fewest} devices, not {devices}; change the --*-parallel-size flags",
    )
    replicas = devices // (tp * pp * cp)
    # Upstream may lay experts over tensor and context ranks too; our `ep` is a data axis.
    wanted = ep * etp // math.gcd(ep * etp, tp)
    ep = math.gcd(wanted, replicas, moe.experts if moe else 1)
    if ep != wanted:
        notice(f"experts are not spread over context ranks, so the mesh has ep={ep}, not {wanted}")
    if pp > 1:
        notice(f"there is no pipeline: --pipeline-model-parallel-size {pp} is folded into fsdp")
    rest = replicas // ep
    dp = 1 if flags.use_distributed_optimizer or flags.use_torch_fsdp2 else rest
    mesh = MeshConfig(dp=dp, fsdp=pp * rest // dp, cp=cp, ep=ep, tp=tp)
    model.check_mesh(mesh)
    return mesh, replicas


def _check_heads(model: ModelConfig, tp: int) -> None:
    sizes: dict[str, int] = {}
    for attention in branches_of(model, AttentionConfig):
        sizes["--num-attention-heads"] = attention.heads
        sizes["--num-query-groups"] = attention.kv_heads
    for delta in branches_of(model, DeltaConfig):
        sizes["--linear-num-key-heads"] = delta.key_heads
    for mixer in branches_of(model, Mamba2Config):
        sizes |= {"the Mamba heads": mixer.heads, "--mamba-num-groups": mixer.groups}
    for name, size in sizes.items():
        require(size % tp == 0, f"--tensor-model-parallel-size ({tp}) must divide {name} ({size})")


def _check_pipeline(flags: Flags, pp: int) -> None:
    """The flags that lay out uneven stages change nothing here, so they are not checked."""
    layers, pattern = len(layer_symbols(flags)), hybrid_patterns(flags)[0]
    size = f"--pipeline-model-parallel-size ({pp})"
    if "|" in pattern:
        segments = pattern.count("|") + 1
        require(segments % pp == 0, f"{size} must divide the {segments} segments of {pattern!r}")
    elif not flags.given(*_UNEVEN_STAGES):
        require(layers % pp == 0, f"{size} must divide --num-layers ({layers})")


def _check_experts(flags: Flags, moe: MoEConfig, tp: int, ep: int) -> None:
    experts = f"--num-experts ({moe.experts})"
    require(moe.experts % ep == 0, f"--expert-model-parallel-size ({ep}) must divide {experts}")
    if flags.moe_tp_extend_ep:
        require(
            moe.experts % (tp * ep) == 0,
            f"--moe-tp-extend-ep needs {experts} to be a multiple of --tensor-model-parallel-size "
            f"x --expert-model-parallel-size ({tp} x {ep})",
        )
        require(flags.moe_grouped_gemm, "--moe-tp-extend-ep needs --moe-grouped-gemm; add it")
        require(
            flags.moe_permutation_async_comm,
            "--moe-tp-extend-ep needs --moe-permutation-async-comm; add it",
        )
        require(
            not flags.moe_shared_expert_overlap,
            "--moe-tp-extend-ep cannot go with --moe-shared-expert-overlap; remove that",
        )
