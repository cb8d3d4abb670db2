"""The `args` that a checkpoint carries, to and from command-line words."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

from jaxmodel.errors import InputError
from jaxmodel.formats import pickles
from jaxmodel.formats.megatron.flags import FLAGS, Flags, refusal
from jaxmodel.formats.megatron.table import MODEL_SECTIONS, PARALLELISM

_KEPT = (
    *(flag for section in MODEL_SECTIONS.values() for flag in section),
    *(FLAGS[key] for key in ("micro_batch_size", "moe_grouped_gemm")),
)
# Saved arguments hold every default of a feature that is off, so only these mean that it is on.
_UNSUPPORTED = """multi_latent_attention multi_head_latent_attention enable_dsa_indexer kv_compress
    enable_mhc swiglu_limit mtp_num_layers full_attention_interval geglu gelu_tanh post_norm
    add_rmsnorm_offset input_embeds_norm query_pre_attn_scalar output_logit_softcapping
    sliding_window window_size interleave_sliding_window scale_emb scale_depth dim_model_base
    share_kvstates add_dense_bias add_output_layer_bias num_zero_experts n_hash_layers
    apply_residual_connection_post_layernorm""".split()  # noqa: SIM905


def as_mapping(arguments: object) -> dict[str, Any]:
    """Trainers save an `argparse.Namespace`, and some converters a `SimpleNamespace` or a dict."""
    if isinstance(arguments, pickles.Inert):
        arguments = arguments.state
    if isinstance(arguments, argparse.Namespace):
        arguments = vars(arguments)
    return arguments if isinstance(arguments, dict) else {}


def as_words(values: Mapping[str, Any]) -> list[str]:
    """The words for flags' values, without those at their default."""
    words: list[str] = []
    for key, value in values.items():
        flag = FLAGS[key]
        if flag.kind is None:
            words += [flag.name] if value else []
        elif not isinstance(value, list | tuple | set):
            words += [] if value in (None, "", flag.default) else [flag.name, str(value)]
        elif value and flag.kind.many:
            words += [flag.name, *map(str, value)]
        elif value:
            text = ",".join(map(str, value))
            words += [flag.name, f"[{text}]" if key == "moe_layer_freq" else text]
    return words


def saved_words(saved: Mapping[str, Any], *, overridden: Flags) -> list[str]:
    """The model flags among saved arguments, less those that the user gave again."""
    for key in _UNSUPPORTED:
        if saved.get(key):
            name = "--" + key.replace("_", "-")
            raise InputError(f"it was trained with {name}, and {refusal(name)}")
    values = {
        flag.key: not saved.get(flag.negates, True) if flag.negates else saved.get(flag.key)
        for flag in _KEPT
        if not overridden.given(flag.key)
    }
    return as_words(values)


def namespace(words: Sequence[str], **more: Any) -> argparse.Namespace:
    """What upstream's parser would make of the model and layout flags among these words."""
    flags = Flags(words)
    values = {}
    for flag in (*_KEPT, *PARALLELISM):
        value = getattr(flags, flag.key)
        value = list(value) if isinstance(value, tuple) else value
        values[flag.negates or flag.key] = not value if flag.negates else value
    return argparse.Namespace(**values | more)
