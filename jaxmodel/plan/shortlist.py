"""Rough arithmetic that chooses which layouts to plan. It is never reported."""

import collections
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from jaxmodel.config import MeshConfig, MoEConfig, RunConfig, flops_per_token
from jaxmodel.config.specs import WeightSpec
from jaxmodel.config.training import Remat
from jaxmodel.config.weights import branch_specs, vocabulary_specs
from jaxmodel.plan.topology import Topology
from jaxmodel.support.errors import InputError

# For each setting: the work relative to the model's, and how many copies of each projection's
# output a layer keeps for the backward pass.
_REMAT: dict[Remat, tuple[float, float]] = {
    "none": (1, 4),
    "selective": (1.1, 1),
    "full": (4 / 3, 0),
}
_WORKING_COPIES = 8  # Of the widest layer, while its gradients are computed.
_LOGIT_BYTES = 2**31
_MARGIN = 0.85


class _Estimate(NamedTuple):
    memory: float
    seconds: float
    config: RunConfig


def shortlist(
    config: RunConfig, topology: Topology, *, remat: Remat | None, accumulation: int | None
) -> list[RunConfig]:
    """For each mesh the fastest layout that should fit, fastest first; then the smallest of all."""
    estimates = []
    for mesh in _meshes(config, topology.device_count):
        rows = config.train.batch_size // mesh.data_shards
        for setting, microbatches in itertools.product(
            [remat] if remat else _REMAT, _divisors(rows)
        ):
            if microbatches == (accumulation or microbatches):
                train = config.train.replace(remat=setting, accumulation=microbatches)
                estimates.append(_estimate(config.replace(mesh=mesh, train=train), topology))
    if not estimates:
        raise InputError(
            f"no mesh of {topology.device_count} devices divides this model and a batch of "
            f"{config.train.batch_size} x {config.train.seq_len}; change --batch-size"
        )
    fitting = [e for e in estimates if e.memory < _MARGIN * topology.chip.memory]
    fastest: dict[MeshConfig, RunConfig] = {}
    for estimate in sorted(fitting, key=lambda e: (e.seconds, e.memory)):
        fastest.setdefault(estimate.config.mesh, estimate.config)
    smallest = min(estimates, key=lambda e: (e.memory, e.seconds)).config
    return [*fastest.values(), smallest]


def _divisors(number: int) -> list[int]:
    return [d for d in range(1, min(number, 1024) + 1) if number % d == 0]


def _meshes(config: RunConfig, chips: int) -> Iterator[MeshConfig]:
    experts = any(config.model.branches(MoEConfig))
    sizes = _divisors(chips)
    for tp, cp, ep in itertools.product((1, 2, 4, 8), sizes, sizes if experts else [1]):
        rest, remainder = divmod(chips, tp * cp * ep)
        if remainder or config.train.seq_len % (cp * tp) or config.train.batch_size % (rest * ep):
            continue
        for axis in ("fsdp", "dp"):
            mesh = MeshConfig(tp=tp, cp=cp, ep=ep, **{axis: rest})
            try:
                config.model.check_mesh(mesh)
            except InputError:
                continue
            yield mesh


def _estimate(config: RunConfig, topology: Topology) -> _Estimate:
    model, mesh, train, chip = config.model, config.mesh, config.train, topology.chip
    work, saved_copies = _REMAT[train.remat]
    itemsize = 2 if train.dtype == "bfloat16" else 4
    tokens = train.batch_size * train.seq_len / mesh.devices  # As if every axis sharded them.
    residual = tokens * model.hidden_size * itemsize
    vocabulary = sum(spec.size for spec in vocabulary_specs(model).values())
    dense, experts, widths, routed = float(vocabulary), 0.0, [], 0
    for branch, count in collections.Counter(
        b for x in model.named_layers().values() for b in x.branches
    ).items():
        specs = branch_specs(model, branch).values()
        experts += count * sum(spec.size for spec in specs if spec.per_expert)
        dense += count * sum(spec.size for spec in specs if not spec.per_expert)
        widths += [sum(_activation_width(spec) for spec in specs)] * count
        if isinstance(branch, MoEConfig) and mesh.ep * mesh.tp > 1:
            routed += count * branch.router.top_k * (1 if branch.extends_ep(mesh) else mesh.tp)

    gathered = (dense + experts / mesh.ep) / mesh.tp
    activations = tokens * itemsize * (saved_copies * sum(widths) + _WORKING_COPIES * max(widths))
    memory = (
        gathered / mesh.fsdp * (4 + 4 + itemsize)  # Weights, gradients, and the copy computed with.
        + (dense + experts) * 8 / mesh.devices
        + (activations + residual * len(widths)) / train.accumulation
        + vocabulary * 4 / mesh.tp
        + _LOGIT_BYTES
    )
    passes = 2 + (train.remat == "full")
    traffic = (
        gathered * itemsize * (passes + 1) * train.accumulation * (1 - 1 / mesh.fsdp)
        + gathered / mesh.fsdp * 8 * train.accumulation * (mesh.dp * mesh.cp * mesh.ep > 1)
        + residual * 2 * passes * (len(widths) * (mesh.tp - 1) + routed)
        + residual * math.log2(mesh.cp) * len(widths) / 8
    )
    flops = flops_per_token(model, train.seq_len) * tokens * work
    return _Estimate(memory, flops / chip.flops + traffic / chip.link_bandwidth, config)


def _activation_width(spec: WeightSpec) -> int:
    """How many values a matrix that reads or writes the residual produces for each token."""
    if spec.role != "matrix":
        return 0
    if "embed" in spec.outputs:  # An expert's rows also pass through buffers with headroom.
        return spec.fan_out * (3 * spec.top_k if spec.top_k else 1)
    return spec.fan_out * (spec.top_k or 1) if "embed" in spec.inputs else 0
