"""`jaxmodel describe`: a model's layers and sizes, without loading its weights."""

import argparse
import collections
import json
from typing import Any

from jaxmodel.checkpoint.sources import open_config, open_source
from jaxmodel.cli import source_flags
from jaxmodel.cli.arguments import flag_name
from jaxmodel.config import ModelConfig, RunConfig, count_parameters, preset
from jaxmodel.config.patterns import SYMBOL_OF
from jaxmodel.config.presets import PRESETS
from jaxmodel.config.weights import branch_specs
from jaxmodel.formats import folders
from jaxmodel.formats.adapters import Adapter
from jaxmodel.formats.run_paths import is_run
from jaxmodel.support.errors import InputError
from jaxmodel.terminal.console import Parser


def main(argv: list[str]) -> None:
    parser = Parser(
        "jaxmodel describe",
        "Show a model's layers and sizes, and the formats that it converts to.\n"
        "config.json is enough. If a folder has tensors too, they are checked.",
        "jaxmodel describe HuggingFaceTB/SmolLM2-135M-Instruct",
    )
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("model", metavar="MODEL", nargs="?", help="a run folder, a model folder or a hub id")
    add("--preset", metavar="NAME", help=f"describe a preset's model: {', '.join(PRESETS)}")
    add("--config", metavar="FILE.toml", help="describe the model of a TOML config")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    source_flags.add_arguments(parser)
    args = parser.parse_args(argv)
    format, config, adapter = _open(args)
    description = _description(format, config)
    if adapter:
        description |= {"base": adapter.base, "adapters": len(adapter.scales)}
        description["converts_to"] += ["peft"] * bool(adapter.scales and description["hf_families"])
    print(json.dumps(description, indent=2) if args.json else _table(description, config))


def _open(args: argparse.Namespace) -> tuple[str, ModelConfig, Adapter | None]:
    """The format, the config and, of a run with frozen weights, what it trained."""
    options = source_flags.read_options(args)
    if args.model is not None and is_run(args.model):
        stored = open_source(args.model, **options)
        return "run", stored.config, stored.adapter
    if args.model is not None:
        return *open_config(args.model, **options), None
    if options:
        raise InputError(f"{flag_name(next(iter(options)))} needs a MODEL")
    if args.preset is not None:
        return "preset", preset(args.preset).model, None
    return "config", RunConfig.from_toml(args.config).model, None


def _description(format: str, config: ModelConfig) -> dict[str, Any]:
    from jaxmodel.formats.hf.export import fitting_families

    families, obstacle = fitting_families(config)
    return {
        "format": format,
        "parameters": count_parameters(config),
        "active_parameters": count_parameters(config, active=True),
        "mtp_parameters": count_parameters(config, mtp=True) - count_parameters(config),
        "layers": [layer.name for layer in config.stack],
        "converts_to": folders.fitting_formats(config),
        "hf_families": families,
        "hf_obstacle": obstacle,
        "config": config.to_dict(),
    }


def _table(description: dict[str, Any], config: ModelConfig) -> str:
    total, active = description["parameters"], description["active_parameters"]
    rows = [
        ("format", description["format"]),
        ("parameters", f"{total:,}" + (f" ({active:,} for each token)" if active < total else "")),
        ("memory", f"{_size(4 * total)} in float32, {_size(2 * total)} in bfloat16"),
        ("hidden size", str(config.hidden_size)),
        ("vocabulary", f"{config.vocab_size}, {'tied' if config.tied_head else 'untied'} head"),
        ("max length", str(config.max_length or "none")),
        ("layers", f"{len(config.stack)}: {_pattern(description['layers'])}"),
    ]
    branches = collections.Counter(branch for layer in config.stack for branch in layer.branches)
    for branch, count in branches.items():
        size = sum(spec.size for spec in branch_specs(config, branch).values() if spec.trainable)
        rows.append((f"  {count} x {branch.kind}", f"{branch.summary()}; {size:,} parameters each"))
    if mtp := config.mtp:
        more = f"{description['mtp_parameters']:,} more parameters"
        rows.append(("multi-token", f"depth {mtp.depth}: {mtp.pattern}; {more}"))
    if "base" in description:
        base = description["base"] or "its own frozen weights"
        rows.append(("trained on", f"{base}, with {description['adapters']} adapters"))
    rows.append(("converts to", ", ".join(description["converts_to"])))
    rows.append(("as hf", ", ".join(description["hf_families"]) or description["hf_obstacle"]))
    width = max(len(label) for label, _ in rows) + 2
    return "\n".join(f"{label:<{width}}{text}" for label, text in rows)


def _size(count: int) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count / 1e3:.1f} kB"


def _pattern(names: list[str]) -> str:
    """The shortest period of the layers, and how often it repeats."""
    count = len(names)
    period = next(n for n in range(1, count + 1) if names[:n] * (count // n) == names)
    if set(names) <= set(SYMBOL_OF):
        text = "".join(SYMBOL_OF[name] for name in names[:period])
    else:
        text = ", ".join(names[:period])
    return text if period == count else f"({text}) x {count // period}"
