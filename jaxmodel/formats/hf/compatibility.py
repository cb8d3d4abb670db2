"""Settings of an export that transformers 4 or vLLM would ignore or refuse.

The exports are written for transformers 5. These limits come from the source of transformers
4.57 and of vLLM 0.33, and no config key avoids them.
"""

from collections.abc import Iterator

from jaxmodel.config import AttentionConfig, Mamba2Config, MLPConfig, ModelConfig, MoEConfig
from jaxmodel.formats.hf.family import Family
from jaxmodel.formats.hf.rope import rope_notices

_NO_LIMIT = Mamba2Config().dt_limit


def compatibility_notices(config: ModelConfig, family: Family) -> Iterator[str]:
    """The notices for exporting this model as this family."""
    name = family.model_type
    if ignored := _joined(_ignored_by_transformers_4(config, name)):
        yield f"this {name} needs transformers 5: transformers 4 ignores {ignored}"
    if ignored := _joined(_ignored_by_vllm(config, name)):
        yield f"vLLM ignores or refuses {ignored}; run this {name} in transformers or torch-bridge"
    yield from rope_notices(config, name)
    if config.mtp and not config.mtp.after_norm:
        yield (
            "this model's multi-token prediction reads the hidden state before the final norm, and "
            "transformers and vLLM give it the one after; its drafts may be worse there"
        )
    if not can_use_cache(config, family):
        yield f"with no attention layer, transformers needs use_cache=False, which this {name} sets"


def can_use_cache(config: ModelConfig, family: Family) -> bool:
    """The cache of a hybrid family in transformers fails without an attention layer."""
    return "attention" not in family.names.branches or any(config.branches(AttentionConfig))


def _joined(settings: Iterator[str]) -> str:
    return " and ".join(dict.fromkeys(settings))


def _ignored_by_transformers_4(config: ModelConfig, family: str) -> Iterator[str]:
    for mixer in config.branches(Mamba2Config):
        if mixer.groups > 1 and family in ("mamba2", "bamba", "granitemoehybrid"):
            yield f"the {mixer.groups} groups of Mamba2's gated norm"
        if mixer.dt_limit != _NO_LIMIT and family in ("bamba", "granitemoehybrid", "falcon_h1"):
            yield "time_step_limit"


def _ignored_by_vllm(config: ModelConfig, family: str) -> Iterator[str]:
    for mixer in config.branches(Mamba2Config):
        if mixer.dt_limit != _NO_LIMIT:
            yield "time_step_limit"
        if mixer.norm and mixer.norm_before_gate:
            yield "mamba_norm_before_gate"
        if family == "falcon_h1" and mixer.in_bias != mixer.out_bias:
            yield "projectors_bias"
    for attention in config.branches(AttentionConfig):
        if family in ("qwen3", "qwen3_moe") and attention.out_bias:
            yield "attention_bias, on the output projection"
        biased = attention.qkv_bias or attention.out_bias
        if family in ("granitemoe", "bamba", "falcon_h1") and biased:
            yield "attention_bias"
    moes, dense = list(config.branches(MoEConfig)), list(config.branches(MLPConfig))
    shared = [moe.shared for moe in moes if moe.shared]
    if family == "nemotron_h":  # Only its routed experts take the activation from the config.
        mlps = dense + shared
        yield from (f"mlp_hidden_act ({m.activation})" for m in mlps if m.activation != "relu2")
        yield from ("mlp_bias, on the shared experts" for mlp in shared if mlp.bias)
    elif family != "glm":  # vLLM runs that one through transformers.
        mlps = dense + [moe.expert for moe in moes]
        yield from (f"hidden_act ({m.activation})" for m in mlps if m.activation != "silu")
    if family in ("bamba", "falcon_h1"):
        yield from ("mlp_bias" for mlp in dense if mlp.bias)
