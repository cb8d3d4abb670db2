"""Which stack `--spec` selects, and which kinds of layer the flags put in it."""

import re
from typing import Literal

from jaxmodel.config import allocate_pattern
from jaxmodel.config.fields import MAX_LAYERS
from jaxmodel.config.patterns import parse_pattern
from jaxmodel.formats.megatron.flags import Flags
from jaxmodel.support.errors import InputError, require

Trainer = Literal["megatron", "mindspeed"]

_MINDSPEED = "mindspeed_llm.tasks.models.spec."
MAMBA_SPECS = {
    "megatron": ("megatron.core.models.mamba.mamba_layer_specs", "mamba_stack_spec"),
    "mindspeed": (f"{_MINDSPEED}mamba_spec", "layer_spec"),
}
MAMBA_MODULES = ("mamba_spec", "mamba_layer_specs", "hybrid_layer_specs")
LATENT_MODULES = ("deepseek_spec", "minicpm_spec", "plm_spec")
GPT_MODULES = (
    *("qwen3_spec", "qwen2_moe_spec", "bailing_spec", "phi35_moe_spec", "qwen3_next_spec"),
    *LATENT_MODULES,
)
REFUSED_MODULES = {
    "gemma2_spec": "Gemma's norms after each branch are not supported",
    "grok_spec": "Grok's norms after each branch are not supported",
    "minimax_spec": "MiniMax's attention is not supported",
    "longcat_spec": "LongCat's shortcut experts are not supported",
    "hunyuan_spec": "cross-layer attention is not supported",
    "deepseek4_spec": "sparse and compressed attention are not supported",
}
# Megatron's modules also hold stacks in which M is another mixer.
_MAMBA_STACK = re.compile(r"layer_spec|(mamba|hybrid)(_inference)?_stack_spec")
_REFUSED_SYMBOLS = {
    "K": "Kimi's per-channel decay is not supported",
    "+": "latent attention goes only with the GPT stack and --multi-latent-attention",
} | dict.fromkeys("DCHW", "sparse and compressed attention are not supported")
# Common flags that Megatron lacks.
_MINDSPEED_FLAGS = """first_k_dense_replace n_shared_experts norm_topk_prob seq_aux
    moe_permutation_async_comm moe_tp_extend_ep rope_scaling_type full_attention_interval
    mtp_after_norm mtp_mem_efficient_logits use_fused_rmsnorm use_fused_swiglu
    use_fused_rotary_pos_emb tokenizer_name_or_path handler_name ai_framework stage
    is_instruction_dataset lora_target_modules"""


def mindspeed_spec(module: str) -> tuple[str, str]:
    """The words of `--spec` for one of MindSpeed's modules."""
    return _MINDSPEED + module, "layer_spec"


def spec_module(flags: Flags) -> str:
    """The last part of the module that `--spec` names, or "local" without one."""
    module = flags.spec[0] if flags.spec else "local"
    name = module.rpartition(".")[2]
    known = (*MAMBA_MODULES, *GPT_MODULES)
    unknown = f"its architecture is not supported; the known modules are {', '.join(known)}"
    require(
        name in ("local", *known),
        f"--spec {module!r} is refused: {REFUSED_MODULES.get(name, unknown)}",
    )
    return name


def mamba_trainer(flags: Flags) -> Trainer | None:
    """Whose Mamba stack `--spec` selects, or None for the GPT stack."""
    if spec_module(flags) not in MAMBA_MODULES:
        return None
    module, stack = flags.spec[0], " ".join(flags.spec[1:])
    require(
        not stack or _MAMBA_STACK.fullmatch(stack),
        f"--spec {module} {stack} is refused: its architecture is not supported; the known "
        "stacks are layer_spec, mamba_stack_spec and hybrid_stack_spec",
    )
    return "megatron" if module.startswith("megatron.") else "mindspeed"


def is_gpt_stack(flags: Flags) -> bool:
    """Whether each of upstream's layers is a mixer and then an MLP or experts: two of ours."""
    return not (mamba_trainer(flags) or flags.hybrid_layer_pattern)


def is_mindspeed(flags: Flags) -> bool:
    """Whether the script is MindSpeed's, by its spec or else by a flag that only MindSpeed has."""
    if spec_module(flags) != "local":
        return not flags.spec[0].startswith("megatron.")
    return not flags.hybrid_layer_pattern and bool(flags.given(*_MINDSPEED_FLAGS.split()))


def hybrid_patterns(flags: Flags) -> list[str]:
    """The pattern of the stack, which may be empty, then that of each depth after a `/`."""
    return (flags.hybrid_layer_pattern or flags.hybrid_override_pattern or "").split("/")


def layer_symbols(flags: Flags) -> list[str]:
    """The branches of each of upstream's layers, such as "M" or "*-", no-op layers included."""
    return _gpt_layers(flags) if is_gpt_stack(flags) else _hybrid_layers(flags)


def by_layer(listed: list[int], layers: int, flag: str) -> list[bool]:
    """The value of a flag that lists a 0 or a 1 for each layer."""
    require(
        len(listed) == layers, f"{flag} lists {len(listed)} layers, and --num-layers is {layers}"
    )
    return [bool(entry) for entry in listed]


def all_but_every(frequency: int | list[int], layers: int, flag: str) -> list[bool]:
    """True for each layer but every `frequency`-th, counted from 1, or else as listed."""
    if isinstance(frequency, list):
        return by_layer(frequency, layers, flag)
    require(frequency > 0, f"{flag} must be at least 1, not {frequency}")
    return [number % frequency != 0 for number in range(1, layers + 1)]


def _hybrid_layers(flags: Flags) -> list[str]:
    patterns = hybrid_patterns(flags)
    count = flags.num_layers if flags.hybrid_layer_pattern else flags.needed("num_layers", "--spec")
    require(
        not flags.full_attention_interval and not flags.given("linear_attention_freq"),
        "--full-attention-interval and --linear-attention-freq go only with the GPT stack; in a "
        "Mamba stack, put G in the pattern",
    )
    try:
        for symbol, reason in _REFUSED_SYMBOLS.items():
            require(symbol not in "".join(patterns), f"the symbol {symbol!r} is refused: {reason}")
        pattern = allocate_pattern(
            count or len(parse_pattern(patterns[0])),
            attention_ratio=flags.hybrid_attention_ratio,
            mlp_ratio=flags.hybrid_mlp_ratio,
            override=patterns[0] if any(patterns) else None,
        )
    except InputError as error:
        keys = ("layer_pattern", "override_pattern", "attention_ratio", "mlp_ratio")
        names = flags.given("num_layers", *(f"hybrid_{key}" for key in keys))
        raise InputError(f"{', '.join(names)}: {error}") from None
    return list(parse_pattern(pattern))


def _gpt_layers(flags: Flags) -> list[str]:
    ratios = flags.hybrid_attention_ratio or flags.hybrid_mlp_ratio
    require(
        not (flags.hybrid_override_pattern or ratios),
        "the --hybrid-* flags need a Mamba stack; add --spec "
        + " or --spec ".join(" ".join(spec) for spec in MAMBA_SPECS.values()),
    )
    count = flags.needed("num_layers", "the model")
    require(2 * count <= MAX_LAYERS, f"--num-layers must be at most {MAX_LAYERS // 2}")
    kinds = zip(_delta_layers(flags, count), _expert_layers(flags, count), strict=True)
    return [("G" if delta else "*") + ("E" if sparse else "-") for delta, sparse in kinds]


def _delta_layers(flags: Flags, layers: int) -> list[bool]:
    """Which layers have the gated delta rule in place of attention."""
    interval, variant = flags.full_attention_interval, flags.experimental_attention_variant
    require(
        not (interval and variant),
        "give --full-attention-interval or --experimental-attention-variant, not both",
    )
    if variant:
        frequency = flags.needed("linear_attention_freq", "--experimental-attention-variant")
        return all_but_every(frequency, layers, "--linear-attention-freq")
    return all_but_every(interval or 1, layers, "--full-attention-interval")


def _expert_layers(flags: Flags, layers: int) -> list[bool]:
    """Which layers have experts in place of a dense MLP."""
    if not flags.num_experts:
        return [False] * layers
    frequency = flags.moe_layer_freq
    if isinstance(frequency, list):
        return by_layer(frequency, layers, "--moe-layer-freq")
    first = flags.first_k_dense_replace or 0
    return [index >= first and index % (frequency or 1) == 0 for index in range(layers)]
