"""Plans as text and as JSON."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxmodel.config import count_parameters
from jaxmodel.plan.collectives import Collective
from jaxmodel.plan.plans import Plan

_UNKNOWNS_SHOWN = 5
_ESTIMATED = (
    "This is an estimate from the traced step, so leave a fifth of the memory spare. Where the "
    "'tpu' extra installs, plan asks the TPU compiler."
)


def flags(plan: Plan) -> str:
    """The layout, as `jaxmodel train` takes it."""
    run = plan.config.train
    return f"--mesh {plan.config.mesh} --remat {run.remat} --accumulation {run.accumulation}"


def as_json(plans: Sequence[Plan]) -> dict[str, Any]:
    """The first plan, with the others under "alternatives". Unknown figures are null."""
    plan, run = plans[0], plans[0].config.train
    return {
        "parameters": count_parameters(plan.config.model),
        "topology": str(plan.topology),
        "method": plan.method,
        "batch_size": run.batch_size,
        "seq_len": run.seq_len,
        "dtype": run.dtype,
        **_layout(plan),
        "alternatives": [_layout(other) for other in plans[1:]],
    }


def _layout(plan: Plan) -> dict[str, Any]:
    counted = plan.fits and not plan.unknown_flops
    return {
        "mesh": plan.config.mesh.to_dict(),
        "remat": plan.config.train.remat,
        "accumulation": plan.config.train.accumulation,
        "fits": plan.fits,
        "bytes_per_device": plan.memory,
        "memory": _parts(plan) | {"chip": plan.topology.chip.memory},
        "flops_per_device": {
            "model": plan.model_flops,
            "executed": plan.flops if counted else None,
            "float32": plan.float32_flops if counted else None,
        },
        "collectives": [dataclasses.asdict(one) for one in plan.collectives],
        "unknown": _unknowns(plan),
        "step_seconds_lower_bound": max(plan.bounds.values()) if plan.fits else None,
    }


def _unknowns(plan: Plan) -> list[str]:
    """Which figures could not be read from the program, in words."""
    unknowns = [f"the FLOPs of {name}" for name in plan.unknown_flops]
    for one in plan.collectives:
        if one.axes is None:
            unknowns.append(f"the replica groups of {one.kind}")
        if one.count is None:
            unknowns.append(f"how often {one.kind} runs")
    return list(dict.fromkeys(unknowns))


def _parts(plan: Plan) -> dict[str, int | None]:
    return {"weights": plan.weights, "optimizer": plan.optimizer, "temporaries": plan.temporaries}


def _size(count: float) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:,.2f} MiB"


def as_text(plans: Sequence[Plan], *, megatron: bool = False) -> str:
    """With `megatron`, the advice names a launch script's flags, as `jaxmodel pretrain` needs."""
    plan, run = plans[0], plans[0].config.train
    lines = [
        f"{count_parameters(plan.config.model):,} parameters on {plan.topology} "
        f"({plan.topology.chips} chips), {run.batch_size} x {run.seq_len} tokens in {run.dtype}",
        f"{'Fits' if plan.fits else 'Does not fit'}: {flags(plan)}",
        *([_ESTIMATED] if plan.method == "estimated" else []),
        "",
        f"Memory on each device: {_size(plan.memory)} of {_size(plan.topology.chip.memory)}",
        *(f"  {name:<13}{_size(size):>12}" for name, size in _parts(plan).items() if size),
        "",
        *(_costs(plan) if plan.fits else [_advice(plan, megatron)]),
    ]
    if plans[1:]:
        lines += ["", f"Also {plan.method}:"]
    for other in plans[1:]:
        outcome = f"at least {max(other.bounds.values()):.3g} s" if other.fits else "does not fit"
        outcome += ", with costs that are unknown" if other.has_unknowns else ""
        lines.append(f"  {flags(other)}: {_size(other.memory)}, {outcome}")
    return "\n".join(lines)


def _costs(plan: Plan) -> list[str]:
    limit = max(plan.bounds, key=plan.bounds.__getitem__)
    lines = [
        f"FLOPs on each device: {_flops(plan)}",
        "",
        "Collectives in a step, with the bytes that each device sends at balanced routing:",
        *map(_collective_row, plan.collectives),
        "",
        f"A step takes at least {plan.bounds[limit]:.3g} s, set by the {limit}. This is a lower "
        "bound from the chip's published peaks, not a timing.",
    ]
    if unknowns := _unknowns(plan):
        lines += ["", "Unknown, and left out of that bound, since the program does not show them:"]
        lines += [f"  {what}" for what in unknowns[:_UNKNOWNS_SHOWN]]
        if others := unknowns[_UNKNOWNS_SHOWN:]:
            lines.append(f"  and {len(others)} more, which --json lists")
    return lines


def _flops(plan: Plan) -> str:
    if plan.unknown_flops:
        return f"unknown; the model's are {plan.model_flops:.3g}"
    return (
        f"{plan.flops:.3g} executed, {plan.flops / plan.model_flops:.2f} times the model's; "
        f"{plan.float32_flops / (plan.flops or 1):.1%} in float32"
    )


def _collective_row(one: Collective) -> str:
    axes = "unknown" if one.axes is None else ",".join(one.axes)
    count = "unknown" if one.count is None else one.count
    size = "unknown" if one.bytes is None else _size(one.bytes)
    return f"  {one.kind:<20}{axes:<15}{count:>7} x{size:>14}"


def _advice(plan: Plan, megatron: bool) -> str:
    if plan.weights + plan.optimizer >= (plan.temporaries or 0):
        cause, remedy = "The weights and the optimiser", "more fsdp"
        if megatron:
            replicated = plan.config.mesh.dp > 1
            remedy = "--use-distributed-optimizer" if replicated else "more tensor parallelism"
    else:
        cause = "The temporaries (activations and gradients)"
        remedy = "--remat full, more --accumulation, cp for a long sequence"
        if megatron:
            remedy = (
                "--recompute-granularity full, a smaller --micro-batch-size, "
                "--context-parallel-size for a long sequence"
            )
    return f"{cause} are too large: try {remedy}, or a larger slice."
