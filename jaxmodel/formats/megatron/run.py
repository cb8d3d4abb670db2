"""The flags of a whole launch as a `RunConfig`."""

import math
from collections.abc import Sequence

from jaxmodel.config import (
    AttentionConfig,
    MLPConfig,
    ModelConfig,
    MoEConfig,
    RunConfig,
    TrainConfig,
)
from jaxmodel.config.training import Remat
from jaxmodel.formats.megatron.batch_sizes import read_batch_sizes
from jaxmodel.formats.megatron.data import read_data
from jaxmodel.formats.megatron.flags import Flags, errors_as_flags
from jaxmodel.formats.megatron.lora import read_lora
from jaxmodel.formats.megatron.model import branches_of, read_model
from jaxmodel.formats.megatron.optimizer import read_optimizer
from jaxmodel.formats.megatron.parallelism import read_mesh
from jaxmodel.formats.megatron.stacks import is_mindspeed
from jaxmodel.support.errors import notice, require


def run_config(flags: Sequence[str], *, devices: int | None = None) -> RunConfig:
    """The run that a launch script's flags describe, checked by upstream's rules.

    The data-parallel size follows from `devices`, by default the fewest that the layout needs.
    No data is read, and no tokenizer if the flags give a vocabulary size. One notice names the
    flags that do not affect the result.
    """
    parsed = Flags(flags)
    config = read_run(parsed, devices=devices)
    parsed.report_unused()
    return config


def read_run(flags: Flags, *, devices: int | None = None, launch: bool = False) -> RunConfig:
    """`launch` also requires what only training needs: a schedule, data and an end of document."""
    require(
        not flags.given("num_experts") or flags.moe_router_load_balancing_type != "global_aux_loss",
        "--moe-router-load-balancing-type global_aux_loss is refused for training: no load is "
        "counted across micro-batches; use aux_loss, with which its checkpoints load too",
    )
    model = read_model(flags)
    _check_training(flags, model)
    mesh, replicas = read_mesh(flags, model, devices)
    if launch:
        for key in ("seq_length", "max_position_embeddings", "micro_batch_size", "lr"):
            flags.needed(key, "training")
        require(flags.given("train_iters", "train_samples"), "training needs --train-iters; add it")
        require(flags.given("data_path", "train_data_path"), "training needs --data-path; add it")
        if flags.given("save"):
            flags.needed("save_interval", "--save")
    _note_default_expert_width(flags, model)
    if flags.fix_router:
        notice("--fix-router is a benchmark mode of MindSpeed; real routing is used")
    if flags.given("seq_aux") and _balances_sequences(model):
        notice(
            "--seq-aux trains seq_aux_loss, which evens the load within each sequence; MindSpeed "
            "miscounts that loss in some releases, and ignores the flag under some routers"
        )
    train = _train(flags, model, replicas)
    config = RunConfig(
        model=model,
        train=train,
        optimizer=read_optimizer(flags, train),
        data=read_data(flags, model, train, launch=launch),
        mesh=mesh,
        lora=read_lora(flags, model),
    )
    _mark_without_effect(flags, config)
    return config


def _check_training(flags: Flags, model: ModelConfig) -> None:
    """Refusals that leave a checkpoint with these flags readable."""
    require(
        flags.multi_latent_attention or not flags.given("rope_type") or flags.rope_type == "rope",
        "--rope-type yarn goes only with --multi-latent-attention; use --rope-scaling-type yarn",
    )
    require(
        not (model.mtp and model.mtp.depth > 1 and model.mtp.after_norm and is_mindspeed(flags)),
        "--mtp-after-norm is refused for training with --mtp-num-layers above 1: MindSpeed then "
        "norms the input of the first depth alone; remove it, or train one depth",
    )


def _note_default_expert_width(flags: Flags, model: ModelConfig) -> None:
    """Experts beside dense layers or a shared expert are nearly always meant to be narrower."""
    moe = next(iter(branches_of(model, MoEConfig)), None)
    if not moe or flags.given("moe_ffn_hidden_size", "moe_intermediate_size"):
        return
    if moe.shared or branches_of(model, MLPConfig):
        notice(
            f"there is no --moe-ffn-hidden-size, so as upstream each of the {moe.experts} experts "
            f"is as wide as a dense MLP ({moe.expert.width}); add it if they should be narrower"
        )


def _balances_sequences(model: ModelConfig) -> bool:
    routers = (moe.router for moe in branches_of(model, MoEConfig))
    return any(
        router.balance == "seq_aux_loss"
        and (router.balance_weight or router.group_weight or router.traffic_weight)
        for router in routers
    )


def _mark_without_effect(flags: Flags, config: RunConfig) -> None:
    """These flags have a field in the config, which another setting leaves unused."""
    model, optimizer = config.model, config.optimizer
    rotates = any(attention.rope for attention in branches_of(model, AttentionConfig))
    if not (rotates or model.learned_positions):
        flags.without_effect("reset_position_ids")
    if not branches_of(model, MoEConfig):
        flags.without_effect("moe_router_load_balancing_type")
    if not _balances_sequences(model):
        flags.without_effect("seq_aux")
    if not optimizer.warmup_steps:
        flags.without_effect("lr_warmup_init")
    if optimizer.decay == "constant":
        flags.without_effect("min_lr")
        if flags.lr_warmup_fraction is None:
            flags.without_effect("lr_decay_iters", "lr_decay_samples")
    if not config.train.eval_steps:
        flags.without_effect("valid_data_path")


def _train(flags: Flags, model: ModelConfig, replicas: int) -> TrainConfig:
    seq_len = flags.seq_length or model.max_length or TrainConfig.seq_len
    require(
        seq_len <= (model.max_length or seq_len),
        f"--seq-length ({seq_len}) must be at most --max-position-embeddings ({model.max_length})",
    )
    batch, ramp = read_batch_sizes(flags, replicas, seq_len)
    micro_batches = batch // ((flags.micro_batch_size or 1) * replicas)
    require(not (flags.fp16 and flags.bf16), "give --bf16 or --fp16, not both")
    if flags.fp16:
        notice("--fp16 trains in bfloat16, which needs no loss scale")
    if flags.fp8_format:
        notice("--fp8-format trains in bfloat16: there are no 8-bit matmuls")
    if flags.iterations_to_skip:
        notice(
            "--iterations-to-skip takes steps as the log numbers them, as newer releases do; "
            "0.12.1 counts them from 0, so add 1 to the numbers of its scripts"
        )
    samples = flags.train_samples
    require(
        samples is None or samples >= batch,
        f"--train-samples ({samples}) must be at least --global-batch-size ({batch})",
    )
    steps = samples // batch if samples else flags.train_iters or TrainConfig.steps
    recompute: Remat | None = (
        "selective" if flags.recompute_activations else flags.recompute_granularity
    )
    # A pipeline's stages become data shards, so that many micro-batches run side by side.
    concurrent = math.gcd(micro_batches, flags.pipeline_model_parallel_size)
    with errors_as_flags(
        seed="--seed", seq_len="--seq-length", steps="--train-samples / the batch size"
    ):
        return TrainConfig(
            steps=steps,
            batch_size=batch,
            batch_ramp=ramp,
            seq_len=seq_len,
            accumulation=micro_batches // concurrent,
            seed=flags.seed,
            dtype="bfloat16" if flags.bf16 or flags.fp16 or flags.fp8_format else "float32",
            remat=recompute or "none",
            skip_steps=flags.iterations_to_skip or (),
            save_every=(flags.given("save") and flags.save_interval) or steps,
            keep=None,
            eval_every=min(flags.eval_interval, 2**31 - 1) or steps,
            eval_steps=flags.eval_iters if flags.eval_interval else 0,
        )
