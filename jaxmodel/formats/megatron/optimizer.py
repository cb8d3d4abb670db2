"""The flags of the optimiser and its schedule as an `OptimizerConfig`."""

from typing import Any

from jaxmodel.config import OptimizerConfig, TrainConfig
from jaxmodel.formats.megatron.flags import Flags, errors_as_flags
from jaxmodel.support.errors import notice, require

_DECAYS: dict[str, Any] = {"inverse-square-root": "inverse_sqrt", "WSD": "wsd"}


def read_optimizer(flags: Flags, train: TrainConfig) -> OptimizerConfig:
    in_steps = [key for key in ("train", "lr_decay", "lr_warmup") if getattr(flags, f"{key}_iters")]
    in_samples = [
        key for key in ("train", "lr_decay", "lr_warmup") if getattr(flags, f"{key}_samples")
    ]
    mixed = flags.given(*(f"{k}_iters" for k in in_steps), *(f"{k}_samples" for k in in_samples))
    require(
        not (in_steps and in_samples),
        f"{', '.join(mixed)} mix iterations and samples; use one of the two",
    )
    unit, per_step = ("samples", train.batch_size) if in_samples else ("iters", 1)
    length = getattr(flags, f"lr_decay_{unit}") or getattr(flags, f"train_{unit}")
    decay = length / per_step if length else train.steps
    warmup = getattr(flags, f"lr_warmup_{unit}") / per_step
    if flags.lr_warmup_fraction is not None:
        require(not warmup, f"give --lr-warmup-fraction or --lr-warmup-{unit}, not both")
        warmup = flags.lr_warmup_fraction * decay
    require(
        warmup < decay,
        f"the warm-up ({warmup:g} steps) must end before the decay ({decay:g} steps); lower "
        f"--lr-warmup-{unit} or --lr-warmup-fraction, or raise --lr-decay-{unit}",
    )
    lr = OptimizerConfig.lr if flags.lr is None else flags.lr
    require(
        flags.lr_warmup_init <= lr,
        f"--lr-warmup-init ({flags.lr_warmup_init}) must be at most --lr ({lr})",
    )
    with errors_as_flags(min_lr="--min-lr", lr="--lr", muon_steps="--muon-num-ns-steps"):
        return OptimizerConfig(
            lr=lr,
            min_lr=flags.min_lr,
            warmup_steps=warmup,
            warmup_init_lr=flags.lr_warmup_init,
            decay=_DECAYS.get(flags.lr_decay_style, flags.lr_decay_style),
            decay_steps=decay,
            beta1=flags.adam_beta1,
            beta2=flags.adam_beta2,
            eps=flags.adam_eps,
            weight_decay=flags.weight_decay,
            clip_norm=flags.clip_grad,
            **_final_decay(flags, unit, per_step),
            **_muon(flags),
        )


def _final_decay(flags: Flags, unit: str, per_step: int) -> dict[str, Any]:
    if flags.lr_decay_style != "WSD":
        return {}
    length = getattr(flags, f"lr_wsd_decay_{unit}")
    require(length, f"--lr-decay-style WSD needs --lr-wsd-decay-{unit} above 0; add it")
    return {"final_decay": flags.lr_wsd_decay_style, "final_decay_steps": length / per_step}


def _muon(flags: Flags) -> dict[str, Any]:
    if flags.optimizer == "adam":
        return {}
    _ = flags.muon_scalar_optimizer  # The parser accepts only Adam.
    tp, spectral = flags.tensor_model_parallel_size, flags.muon_scale_mode == "spectral"
    require(
        flags.muon_tp_mode != "blockwise" or tp == 1,
        "--muon-tp-mode blockwise is refused with tensor parallelism: Muon takes whole matrices "
        "on any mesh; use duplicated",
    )
    require(
        flags.muon_extra_scale_factor == 1 or spectral,
        "--muon-extra-scale-factor goes only with --muon-scale-mode spectral; remove one of them",
    )
    whole = ", and whole, not by tensor rank" if tp > 1 and not flags.muon_tp_mode else ""
    notice(
        f"Muon takes the sections of upstream's fused matrices apart, such as gate and up{whole}"
    )
    return {
        "name": "muon",
        "muon_momentum": flags.muon_momentum,
        "muon_nesterov": flags.muon_nesterov | flags.muon_use_nesterov,
        "muon_steps": flags.muon_num_ns_steps,
        "muon_polynomials": flags.muon_coefficient_type,
        "muon_rms": flags.muon_extra_scale_factor if spectral else None,
    }
