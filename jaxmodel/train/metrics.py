"""The metrics of a step, and their display as a progress bar or as log lines."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxmodel.config import ModelConfig, MoEConfig
from jaxmodel.train.multihost import is_primary, say_once

StepRecord = dict[str, Any]
_FIRST = ("loss", "cross_entropy", "learning_rate", "grad_norm", "weight_norm", "tokens")
_OF_ROUTERS = ("load", "balance_loss", "z_loss", "dropped", "rounds")


def step_record(step: int, metrics: Mapping[str, np.ndarray], model: ModelConfig) -> StepRecord:
    """A line of `metrics.jsonl`: the step's scalars, with those of the layers summarised."""
    layers = {
        name: branch.kind
        for name, layer in model.named_layers().items()
        for branch in layer.branches
        if isinstance(branch, MoEConfig)
    }
    left_out = {"step"} if layers else {"step", "router_loss"}
    names = (name for name in metrics if not name.startswith(("layers.", "mtp.")))
    record: StepRecord = {"step": step} | {
        name: float(metrics[name])
        for name in (*_FIRST, *names)
        if name in metrics and name not in left_out and not np.ndim(metrics[name])
    }
    # A user's loss may run only some layers, or leave their statistics out.
    layers = {
        i: k for i, k in layers.items() if all(f"{i}.{k}.{x}" in metrics for x in _OF_ROUTERS)
    }
    if not layers:
        return record

    def of_layers(name: str) -> list[np.ndarray]:
        return [np.asarray(metrics[f"{i}.{kind}.{name}"], float) for i, kind in layers.items()]

    shares = [load / max(load.sum(), 1) for load in of_layers("load")]
    return record | {
        "balance_loss": float(np.mean(of_layers("balance_loss"))),
        "z_loss": float(np.mean(of_layers("z_loss"))),
        "dropped": float(np.sum(of_layers("dropped"))),
        "dispatch_rounds": int(np.max(of_layers("rounds"))),
        "max_expert_load": max(float(share.max()) * len(share) for share in shares),
        "expert_load": {
            i.removeprefix("layers."): s.round(5).tolist()
            for i, s in zip(layers, shares, strict=True)
        },
    }


def scalars(record: Mapping[str, Any]) -> dict[str, float]:
    """A record as the single numbers that a dashboard plots."""
    found = {k: v for k, v in record.items() if k not in ("step", "expert_load")}
    for layer, shares in record.get("expert_load", {}).items():
        found[f"expert_load/layer_{layer}/max"] = max(shares) * len(shares)
        found[f"expert_load/layer_{layer}/min"] = min(shares) * len(shares)
    return found


def validation_record(nats: float, tokens: float, *, bytewise: bool) -> StepRecord:
    mean = nats / tokens if tokens else math.nan
    bits = {"validation_bits_per_byte": mean / math.log(2)} if bytewise else {}
    return {"validation_loss": mean} | bits


def _status(record: StepRecord) -> str:
    return f"loss {record['loss']:.4f}  {record['tokens_per_second']:,.0f} tokens/s"


def _line(record: StepRecord, steps: int) -> str:
    line = f"step {record['step']}/{steps}"
    if "loss" in record:
        line += f"  {_status(record)}  MFU {record['mfu']:.1%}  grad norm {record['grad_norm']:.3g}"
    if "learning_rate" in record:
        line += f"  lr {record['learning_rate']:.3g}"
    if "validation_loss" in record:
        line += f"  validation {record['validation_loss']:.4f}"
    if "validation_bits_per_byte" in record:
        line += f" ({record['validation_bits_per_byte']:.3f} bits/byte)"
    return line


@contextlib.contextmanager
def display(start: int, steps: int, every: int | None) -> Iterator[Callable[[StepRecord], None]]:
    """Yield a function that shows a record: as a bar on a terminal, else as a line now and then."""
    live = is_primary() and sys.stderr.isatty()
    every = every or (None if live else 10)

    def print_line(record: StepRecord) -> None:
        step = record["step"]
        due = every and (step % every == 0 or step == start + 1)
        if due or step == steps or "validation_loss" in record:
            say_once(_line(record, steps))

    if not live:
        yield print_line
        return
    from rich import console, progress

    bar = progress.Progress(
        progress.MofNCompleteColumn(),
        progress.BarColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}"),
        console=console.Console(stderr=True),
        transient=True,
    )
    task = bar.add_task("", total=steps, completed=start)

    def advance(record: StepRecord) -> None:
        if "loss" in record:
            bar.update(task, completed=record["step"], description=_status(record))
        print_line(record)

    bar.start()
    try:
        yield advance
    finally:
        with contextlib.suppress(OSError):  # The terminal has hung up.
            bar.stop()
