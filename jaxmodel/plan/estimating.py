"""A plan from the traced step, which needs no TPU compiler and takes seconds."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from jaxmodel import train
from jaxmodel.config import MeshConfig, RunConfig
from jaxmodel.config.mesh import MESH_AXES
from jaxmodel.layers.named import specs_of
from jaxmodel.plan.collectives import Collective, bytes_sent, summed
from jaxmodel.plan.flops import SPLASH_MATMULS, causal_score_flops
from jaxmodel.plan.graph import Graph, Operation, executed, graph_of
from jaxmodel.plan.liveness import temporary_bytes
from jaxmodel.plan.plans import Plan, filled_share
from jaxmodel.plan.topology import Topology
from jaxmodel.sharding.shards import axis_names, shard_count, spec_axes
from jaxmodel.train.optimizer_state import moment_sharding

_KINDS = {
    "all_gather": "all-gather",
    "reduce_scatter": "reduce-scatter",
    "psum": "all-reduce",
    "pmax": "all-reduce",
    "all_to_all": "all-to-all",
    "ragged_all_to_all": "ragged-all-to-all",
    "ppermute": "collective-permute",
}


def estimate_plan(config: RunConfig, topology: Topology) -> Plan:
    """Trace `config`'s step for a TPU, on a mesh that has no devices."""
    chip, sizes = topology.chip, tuple(getattr(config.mesh, axis) for axis in MESH_AXES)
    device = AbstractDevice(chip.kinds[0], chip.cores // chip.devices, "tpu")
    mesh: Any = AbstractMesh(sizes, MESH_AXES, (AxisType.Auto,) * 5, abstract_device=device)
    state = train.abstract_state(config, mesh=mesh)
    plan = Plan.of_state(config, topology, state, "estimated")
    if plan.memory > chip.memory:
        return plan
    graph = step_graph(config, state)
    plan = dataclasses.replace(plan, temporaries=temporary_bytes(graph))
    filled = filled_share(config)
    costs = [(_flops(op, filled), count, op) for op, count in executed(graph)]
    known = [(flops * count, op) for flops, count, op in costs if flops and count]
    unknown = (op.name for flops, count, op in costs if flops is None or (flops and not count))
    collectives = [*written_collectives(graph, config.mesh), *_gathers_of_updates(state.model)]
    return dataclasses.replace(
        plan,
        fits=plan.memory <= chip.memory,
        flops=sum(flops for flops, _ in known),
        float32_flops=sum(flops for flops, op in known if op.params.get("precision")),
        unknown_flops=tuple(dict.fromkeys(unknown)),
        collectives=tuple(summed(collectives)),
    )


def step_graph(config: RunConfig, state: train.TrainState) -> Graph:
    arguments = state, train.abstract_batch(config, mesh=state.model.mesh)
    jaxpr = train.make_train_step(config).trace(*arguments).jaxpr.jaxpr
    layouts = (x.sharding for x in jax.tree.leaves(arguments))
    return graph_of(jaxpr, [shard_count(x.mesh, spec_axes(x.spec)) if x else 1 for x in layouts])


def written_collectives(graph: Graph, mesh: MeshConfig) -> Iterator[Collective]:
    """Those in the source. The compiler adds small ones, for vectors and statistics."""
    for operation, count in executed(graph):
        if kind := _KINDS.get(operation.name):
            named = axis_names(operation.params.get("axis_name") or operation.params.get("axes"))
            axes = tuple(axis for axis in MESH_AXES if axis in named and getattr(mesh, axis) > 1)
            peers = math.prod(getattr(mesh, axis) for axis in axes)
            size = bytes_sent(kind, [x.bytes for x in operation.inputs], peers)
            if axes:
                yield Collective(kind, axes, count, count and round(count * size))


def _gathers_of_updates(model: Any) -> Iterator[Collective]:
    """A device updates the part of a weight whose moments it holds, and gets the rest back."""
    for spec in specs_of(model).values():
        moments = moment_sharding(spec, model.mesh)
        if spec.weight.trains and moments and spec.sharding:
            used, own = spec_axes(moments.spec), spec_axes(spec.sharding.spec)
            if axes := tuple(axis for axis in MESH_AXES if axis in used and axis not in own):
                size = 4 * math.prod(moments.shard_shape(spec.shape))
                sent = bytes_sent("all-gather", [size], shard_count(moments.mesh, axes))
                yield Collective("all-gather", axes, 1, round(sent))


def _flops(operation: Operation, filled: float) -> float | None:
    """Of one execution on one device. None for a kernel that declares no cost."""
    params, inputs = operation.params, operation.inputs
    if operation.name == "dot_general":
        depth = math.prod(inputs[0].aval.shape[axis] for axis in params["dimension_numbers"][0][0])
        return 2 * depth * operation.outputs[0].size / (operation.outputs[0].shards or 1)
    if operation.name != "pallas_call":
        return 0
    if params["cost_estimate"]:
        return params["cost_estimate"].flops * (filled if "gmm" in operation.scope else 1)
    for part, matmuls in SPLASH_MATMULS.items():
        if (params["name"] or "").startswith(f"splash_mha_{part}"):
            q, k = [x.aval.shape for x in inputs if x.aval.dtype == "bfloat16"][:2]
            block = next(
                mapping.block_aval.shape[-2]
                for mapping in params["grid_mapping"].block_mappings[1:]
                if mapping.array_aval.shape == k
            )
            return matmuls * causal_score_flops(q, k, block)
    return None
