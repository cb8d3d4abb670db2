"""The flag tables as text. Running this module prints `docs/megatron-flags.md`."""

import textwrap
from collections.abc import Iterable

from jaxmodel.formats.megatron import value_types as types
from jaxmodel.formats.megatron.flag_table import SECTIONS, Flag
from jaxmodel.formats.megatron.stacks import GPT_MODULES, MAMBA_MODULES, REFUSED_MODULES
from jaxmodel.formats.megatron.unsupported_flags import NO_EFFECT, REFUSED

_HEAD = f"""# Megatron and MindSpeed flags

<!-- Generated: python -m jaxmodel.formats.megatron.reference > docs/megatron-flags.md -->

Every flag that `jaxmodel pretrain` knows; [megatron.md](megatron.md) is the manual. Defaults are
upstream's. An honoured flag that does not apply to the model, such as `--long-factor` without
longrope, is reported with those that have no effect. Any other flag is an error.

A size is {types.SIZE.wording}, and a length {types.LENGTH.wording}.
A count is {types.COUNT.wording}. Ranges and comparisons, such as `> 0`, allow fractions.
"""
_SHORT = {
    types.SIZE: "size",
    types.LENGTH: "length",
    types.COUNT: "count",
    types.TEXT: "word",
    types.WORDS: "words",
    types.NUMBER: "number",
    types.AMOUNT: "`>= 0`",
    types.POSITIVE: "`> 0`",
    types.SHARE: "`[0, 1]`",
    types.RATE: "`[0, 1)`",
}


def summary() -> str:
    """The names of the honoured flags, for `--help`."""
    return "\n".join(
        textwrap.fill(
            f"{title}: {' '.join(flag.name for flag in flags)}",
            width=100,
            subsequent_indent="    ",
            break_on_hyphens=False,
        )
        for title, flags in SECTIONS.items()
    )


def markdown() -> str:
    lines = [_HEAD, "## Honoured"]
    for title, flags in SECTIONS.items():
        lines += [
            "",
            f"### {title}",
            "",
            "| Flag | Value | Default | Meaning |",
            "|---|---|---|---|",
        ]
        lines += map(_row, flags)
    lines += ["", "## No effect here", "", *_by_reason((f.name, f.meaning) for f in NO_EFFECT)]
    values = [
        (f"{flag.name} {value}", reason)
        for flags in (*SECTIONS.values(), NO_EFFECT)
        for flag in flags
        for value, reason in flag.refused.items()
    ]
    known = ", ".join(f"`{module}`" for module in (*MAMBA_MODULES, *GPT_MODULES))
    specs = [(f"--spec {module}", reason) for module, reason in REFUSED_MODULES.items()]
    specs.append(("--spec", f"any other module but {known}"))
    lines += ["", "## Refused", "", *_by_reason([*REFUSED.items(), *values, *specs])]
    return "\n".join(lines)


def _row(flag: Flag) -> str:
    default = flag.default
    if isinstance(default, tuple):
        default = ",".join(map(str, default))
    value = "switch"
    if kind := flag.value_type:
        value = _SHORT.get(kind) or kind.wording.replace("[0]*3+[1]*5", "`[0]*3+[1]*5`")
    return f"| `{flag.name}` | {value} | {'' if default is None else default} | {flag.meaning} |"


def _by_reason(pairs: Iterable[tuple[str, str]]) -> list[str]:
    names: dict[str, list[str]] = {}
    for name, reason in pairs:
        names.setdefault(reason, []).append(f"`{name}`")
    rows = [f"| {reason} | {' '.join(group)} |" for reason, group in names.items()]
    return ["| Why | Flags |", "|---|---|", *rows]


if __name__ == "__main__":
    print(markdown())
