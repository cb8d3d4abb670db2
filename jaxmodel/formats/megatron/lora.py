"""MindSpeed's `--lora-*` flags as a `LoraConfig`. Its modules become globs of our weights."""

import functools
import re
from collections.abc import Collection, Sequence

from jaxmodel.config import ModelConfig
from jaxmodel.config.tuning import LoraConfig, matches
from jaxmodel.config.weights import weight_specs
from jaxmodel.formats.megatron.flags import Flags
from jaxmodel.formats.megatron.names import Naming, model_links
from jaxmodel.formats.megatron.stacks import is_gpt_stack
from jaxmodel.support.errors import notice, require

_Modules = Sequence[tuple[str, str]]
"""Pairs of a module's path upstream, and of one of its weights here."""

_SPLIT_UP_PROJECTIONS = {"linear_qk_nope", "linear_qk_rope", "linear_kv_nope", "linear_v"}
_LAYER = re.compile(r".*layers\.[0-9]+\.")


def read_lora(flags: Flags, model: ModelConfig) -> LoraConfig | None:
    if not (wanted := flags.lora_target_modules):
        return None
    require(
        _SPLIT_UP_PROJECTIONS.isdisjoint(wanted),
        "--lora-target-modules cannot name the parts of --mla-mm-split; give linear_q_up_proj "
        "and linear_kv_up_proj",
    )
    specs = weight_specs(model)
    modules = [
        (link.key.rpartition(".")[0], name)
        for link in model_links(model, Naming(paired=is_gpt_stack(flags), mindspeed=True))
        for name in link.parts
        if name in specs and not link.expert  # All experts share the weights of the first.
    ]
    linears = [(m, n) for m, n in modules if specs[n].role == "matrix" and not specs[n].routes]
    targets = _named("--lora-target-modules", wanted, linears)
    if flags.moe_grouped_gemm:  # MindSpeed then adapts the experts, whatever is named.
        targets += [name for module, name in linears if ".experts." in module]
    whole = flags.lora_modules_to_save
    return LoraConfig(
        rank=flags.lora_r,
        alpha=flags.lora_alpha,
        targets=_globs(targets, specs),
        train=_globs(_named("--lora-modules-to-save", whole, modules), specs) if whole else (),
    )


def _named(flag: str, words: Sequence[str], modules: _Modules) -> list[str]:
    """Their weights. As in PEFT, a word is the end of a module's path, and one must match."""
    found = {w: [n for module, n in modules if f".{module}".endswith(f".{w}")] for w in words}
    known = " ".join(dict.fromkeys(module.rpartition(".")[2] for module, _ in modules))
    require(any(found.values()), f"{flag} names no module of this model; it can take {known}")
    if missing := [word for word, names in found.items() if not names]:
        notice(f"{flag} has no effect on {' '.join(missing)}; of this model, it can take {known}")
    return [name for names in found.values() for name in names]


def _globs(chosen: Sequence[str], weights: Collection[str]) -> tuple[str, ...]:
    """The names, without their layer where that takes in no other weight."""
    others = set(weights) - set(chosen)

    @functools.cache
    def is_enough(glob: str) -> bool:
        return not any(matches(other, [glob]) for other in others)

    short = (_LAYER.sub("", name) for name in chosen)
    globs = (glob if is_enough(glob) else name for glob, name in zip(short, chosen, strict=True))
    return tuple(dict.fromkeys(globs))
