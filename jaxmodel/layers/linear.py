"""A branch's dense projections, and their collectives on a mesh.

The weight's declared axes decide. Where `tp` shards its outputs, the sequence is gathered before
the matmul. Where `tp` shards its inputs, the partial sums are reduce-scattered after it. Otherwise
each device multiplies its own tokens. The weight is gathered over `fsdp` in the compute type.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxmodel.config.specs import WeightSpec
from jaxmodel.layers.context import Context
from jaxmodel.ops.matmul import Dense, Weights, add_bias, cast, multiply, project
from jaxmodel.sharding import mesh_sizes, partition
from jaxmodel.sharding.collectives import TokenLayout, gather_weight, weight_spec
from jaxmodel.sharding.shards import on_shards, spec_axes


def linear(
    weights: Weights, name: str, x: Float[Array, "batch seq ..."], context: Context
) -> Float[Array, "batch seq ..."]:
    """`x @ weight + bias`, summed over all channels of `x`."""
    return linears(weights, [name], x, context)[name]


def linears(
    weights: Weights, names: Sequence[str], x: Float[Array, "batch seq ..."], context: Context
) -> dict[str, Float[Array, "batch seq ..."]]:
    """Several `linear`s of one input, which then crosses the mesh once, as does its gradient."""
    product, mesh = Dense(context.platform, x.ndim - 2), context.mesh
    if mesh is None or mesh.size == 1:
        return {name: project(weights, name, x, product) for name in names}
    matrices = {name: cast(weights[name], x.dtype) for name in names}
    # The backward pass gathers each weight again, since keeping them would undo what fsdp saves.
    # A layer that is recomputed does so anyway.
    regather = mesh_sizes(mesh).fsdp > 1 and context.remat == "none"
    results = sharded_products(matrices, context.weight_specs, x, product, mesh, regather)
    return {name: add_bias(weights, name, results[name], product) for name in names}


def sharded_products(
    matrices: Weights, specs: Any, x: Array, product: Dense, mesh: Mesh, regather: bool = False
) -> dict[str, Array]:
    """`x` times each matrix. `specs` has their `WeightSpec`s, whose inputs must be alike."""
    tokens, first = TokenLayout.of(mesh, x.shape), specs[next(iter(matrices))]
    inputs = _channels(mesh, first, first.inputs)
    outputs = {name: _channels(mesh, specs[name], specs[name].outputs) for name in matrices}
    summed = spec_axes(inputs)
    layouts = {name: weight_spec(mesh, w, specs[name].axes) for name, w in matrices.items()}
    # `x` comes with the sequence already gathered if tp shards its channels, or has summed them.
    whole = bool(summed) or ("embed" not in first.inputs and all(map(any, outputs.values())))
    # A result stays so, unless it goes to the residual or needed no gather in the first place.
    is_inner = {k: any(outputs[k]) or (whole and "embed" not in specs[k].outputs) for k in outputs}

    def times(name: str, matrix: Any, x: Array) -> Array:
        return multiply(gather_weight(matrix, layouts[name], specs[name].axes), x, product)

    def on_shard(matrices: Weights, x: Array) -> dict[str, Array]:
        gathered, results = x if whole or not any(is_inner.values()) else tokens.gather(x), {}
        for name, matrix in matrices.items():
            one: Any = functools.partial(times, name)
            one = jax.checkpoint(one) if regather else one
            y = one(matrix, gathered if is_inner[name] else x)
            if summed:
                y = jax.lax.psum(y, summed) if is_inner[name] else tokens.scatter(y, summed)
            results[name] = y
        return results

    before = tokens.inner(*inputs) if whole else tokens.residual()
    after = {k: tokens.inner(*outputs[k]) if is_inner[k] else tokens.residual() for k in outputs}
    return on_shards(on_shard, mesh, (layouts, before), after)(matrices, x)


def _channels(mesh: Mesh, spec: WeightSpec, axes: tuple[str, ...]) -> list[Any]:
    """The mesh axes that shard some of a weight's axes once it is gathered."""
    sharded = dict(zip(spec.axes, partition(mesh, spec.axes, spec.shape), strict=True))
    return [None if axis == "embed" else sharded[axis] for axis in axes]


def scaled(x: Float[Array, "..."], factor: float) -> Float[Array, "..."]:
    return x if factor == 1 else x * factor
