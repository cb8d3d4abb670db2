"""The `args` that a checkpoint carries, to and from command-line arguments."""

import argparse
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxmodel.formats import pickles
from jaxmodel.formats.megatron.flag_table import MODEL_SECTIONS, PARALLELISM, Flag
from jaxmodel.formats.megatron.flags import FLAGS, Flags, refusal
from jaxmodel.formats.megatron.latent import MEGATRON_ORIGINAL_LENGTH
from jaxmodel.formats.megatron.value_types import LAYER_FREQUENCY
from jaxmodel.support.errors import InputError, notice, require

_MODEL_FLAGS = (
    *(flag for section in MODEL_SECTIONS.values() for flag in section),
    *(FLAGS[key] for key in ("micro_batch_size", "moe_grouped_gemm")),
)
_RENAMED = {flag.renamed for flag in _MODEL_FLAGS}

# Saved arguments hold every default of a feature that is off, so only these mean that it is on.
_UNSUPPORTED = """multi_head_latent_attention enable_dsa_indexer use_sparse_flash_attn kv_compress
    share_kvstates mtp_spec interleave_sliding_window no_rope_freq qk_l2_norm softmax_type
    query_pre_attn_scalar attn_logit_softcapping
    geglu quick_geglu gelu_tanh swiglu_limit glu_linear_offset activation_func_clamp_value
    activation_func_tanh_clamp_scale activation_func_tanh_clamp_scale_linear
    input_embeds_norm no_post_layer_norm output_logit_softcapping
    apply_residual_connection_post_layernorm enable_mhc enable_mhc_connections
    wide_residual_num_streams use_mup num_zero_experts n_hash_layers moe_num_hash_layers
    moe_use_norm_before_up_proj
    moe_apply_probs_on_input moe_mlp_glu_interleave_size moe_shared_expert_glu_interleave_size
    moe_shortcut_connection moe_router_topk_limited_devices moe_router_force_load_balancing
    moe_router_force_biased enable_gpt_oss yaml_cfg heterogeneous_layers_config_path
    heterogeneous_layers_config_encoded_json""".split()  # noqa: SIM905

# A trainer saves about a thousand arguments, nearly all on speed, logging and data, and each
# release adds more. Whether an unknown one affects the model is judged from its name.
_MODEL_WORD = re.compile(
    r"(^|_)(rope|rotary|softmax|logits?|softcap\w*|clamp|\w*norm|activation|act|\w*[gr]elu|\w*glu"
    r"|gated?|gating|router|routing|residual|window|multiplier|attn|attention|qk|sinks?)(_|$)"
)
_RUNTIME_WORD = re.compile(
    r"(^|_)(fus\w+|kernel|backend|impl|version|kitchen|te|triton|efficient|onnx|mode"  # speed
    r"|recompute|offload\w*|overlap|swap|cp|checkpoints|persist|padding|mask"  # memory and layout
    r"|fp[0-9]+|bf16|dtype|grad|loss|init|muon|clip|wd|decay|params|rl|grpo|replay"  # training
    r"|log|trace|throughput|inference|export"  # reporting and serving
    # The settings of features that are refused, or that have weights of their own, when on.
    r"|dsa|csa|g2|compress|mla|mhc|gdp|mup|yarn|relative|quantile|qb|dino|dimension)(_|$)"
)
_HARMLESS = {"gated_linear_unit"}


def as_mapping(arguments: object) -> dict[str, Any]:
    """Trainers save an `argparse.Namespace`, and some converters a `SimpleNamespace` or a dict."""
    if isinstance(arguments, pickles.Inert):
        arguments = arguments.state
    if isinstance(arguments, argparse.Namespace):
        arguments = vars(arguments)
    return arguments if isinstance(arguments, dict) else {}


def as_argv(values: Mapping[str, Any]) -> list[str]:
    """The command line for these flags' values, without those at their default."""
    argv: list[str] = []
    for key, value in values.items():
        flag = FLAGS[key]
        if flag.value_type is None:
            argv += [flag.name] if value else []
        elif not isinstance(value, list | tuple | set):
            argv += [] if value in (None, "", flag.default) else [flag.name, str(value)]
        elif value and flag.value_type.many:
            argv += [flag.name, *map(str, value)]
        elif value:
            text = ",".join(map(str, value))
            argv += [flag.name, f"[{text}]" if flag.value_type is LAYER_FREQUENCY else text]
    return argv


def has_model_flags(saved: Mapping[str, Any]) -> bool:
    """False for MindSpeed's converter, which saves a few Hugging Face keys and no flags."""
    return bool(saved) and ("qkv_type" not in saved or "consumed_train_samples" in saved)


def saved_argv(saved: Mapping[str, Any], *, overridden: Flags) -> list[str]:
    """The model flags among saved arguments, less those that the user gave again."""
    for key in _UNSUPPORTED:
        if _is_on(saved.get(key)):
            name = "--" + key.replace("_", "-")
            raise InputError(f"it was trained with {name} (saved as {key}), and {refusal(name)}")
    if unknown := _unknown_model_arguments(saved):
        notice(
            f"the saved arguments set {', '.join(unknown[:20])}, which jaxmodel does not know; "
            "compare a loss with the trainer's before you rely on this model"
        )
    if saved.get("fix_router"):
        notice("it was trained with --fix-router, a benchmark mode; real routing is used")
    if not overridden.given("original_max_position_embeddings"):
        _require_one_yarn(saved)
    saved = {**saved, **_one_balance_loss(saved)}
    if saved.get("moe_router_load_balancing_type") == "group_limited_greedy":
        groups = saved.get("moe_router_num_groups") or saved.get("expert_model_parallel_size")
        saved = {**saved, "moe_router_num_groups": groups}
    return as_argv({f.key: _value(saved, f) for f in _MODEL_FLAGS if not overridden.given(f.key)})


def _require_one_yarn(saved: Mapping[str, Any]) -> None:
    """Megatron's releases read the same arguments of latent attention in two ways.

    0.12 takes the original length from `max_position_embeddings` and the scores' factor from
    `mscale`. Only the releases that save the original length are known to do neither.
    """
    scaled = saved.get("multi_latent_attention") and saved.get("rotary_scaling_factor", 1) != 1
    if not scaled or "original_max_position_embeddings" in saved:
        return
    length = saved.get("max_position_embeddings")
    require(
        length == MEGATRON_ORIGINAL_LENGTH and saved.get("mscale") == saved.get("mscale_all_dim"),
        "Megatron's releases differ in the yarn that these arguments give; add "
        f"--original-max-position-embeddings to --megatron-flags ({length} for 0.12, else "
        f"{MEGATRON_ORIGINAL_LENGTH}), and see docs/megatron.md if the two mscales differ",
    )


def _value(saved: Mapping[str, Any], flag: Flag) -> Any:
    if flag.negates:
        return not saved.get(flag.negates, True)
    return saved.get(flag.key) if saved.get(flag.renamed) is None else saved[flag.renamed]


def _is_on(value: object) -> bool:
    """A list has a number for each layer, or for each side of a window."""
    if isinstance(value, list | tuple):
        return any(map(_is_on, value))
    if isinstance(value, str):
        return value not in ("", "vanilla")
    return bool(value) if isinstance(value, int | float) else value is not None


def _unknown_model_arguments(saved: Mapping[str, Any]) -> list[str]:
    return [
        key
        for key in map(str, saved)
        if _MODEL_WORD.search(key)
        and not _RUNTIME_WORD.search(key)
        and not (key in FLAGS or key in _RENAMED or key in _HARMLESS)
        and not refusal("--" + key.replace("_", "-"))
        and _is_on(saved[key])
    ]


def _one_balance_loss(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Megatron may sum several balance losses. A router here has one, so the largest is kept."""
    keys = ("moe_router_load_balancing_type", "moe_aux_loss_coeff")
    kinds, weights = (saved.get(key) for key in keys)
    if not (isinstance(kinds, list) and isinstance(weights, list)):
        return {}
    losses = {"aux_loss", "seq_aux_loss", "global_aux_loss"}
    require(
        len(kinds) == len(weights) > 0
        and (len(kinds) == 1 or losses.issuperset(map(str, kinds)))
        and all(isinstance(weight, int | float) for weight in weights),
        f"the saved balancing types {kinds} cannot go together with the weights {weights}",
    )
    kept = max(zip(kinds, weights, strict=True), key=lambda pair: pair[1])
    if len(kinds) > 1:
        notice(f"it was trained with {' and '.join(kinds)}; further training has only {kept[0]}")
    return dict(zip(keys, kept, strict=True))


def namespace(argv: Sequence[str], **more: Any) -> argparse.Namespace:
    """What upstream's parser would make of the model and layout flags in `argv`."""
    flags = Flags(argv)
    values = {}
    for flag in (*_MODEL_FLAGS, *PARALLELISM):
        value = getattr(flags, flag.key)
        value = list(value) if isinstance(value, tuple) else value
        values[flag.negates or flag.key] = not value if flag.negates else value
    return argparse.Namespace(**values | more)
