"""A module's weights by their stored names, and its arrays, in which repeats are stacked."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from jaxmodel.layers.auxiliary import Aux
from jaxmodel.layers.branch import Branch
from jaxmodel.layers.module import Module, submodules, variables
from jaxmodel.layers.parameters import ArraySpec
from jaxmodel.layers.views import view

SomeModule = TypeVar("SomeModule", bound=Module)


class Location(NamedTuple):
    """The variable that holds a weight, and the weight's index there if that is a stack."""

    variable: nnx.Variable
    layer: int | None

    def read(self) -> Array:
        array = self.variable.get_value()
        return array if self.layer is None else array[self.layer]


def weight_locations(module: Module) -> dict[str, Location]:
    return {
        name: Location(variable, index if spec.stacked else None)
        for spec, variable in variables(module)
        for index, name in enumerate(spec.names)
    }


def named_weights(module: Module) -> dict[str, Array]:
    """Every weight by its stored name. It also reads a module of gradients."""
    return {name: location.read() for name, location in weight_locations(module).items()}


def share_weights(module: Module, owner: Module) -> None:
    """Make every weight of `module` a view of the one of that name in `owner`."""
    locations = weight_locations(owner)
    for one in list(submodules(module)):
        for name, spec in one.array_specs:
            setattr(one, name, view(*locations[spec.name]))


def specs_of(module: Module) -> dict[str, ArraySpec]:
    return {spec.name: spec for spec, _ in variables(module)}


def arrays_of(module: Module) -> dict[str, Array]:
    """The arrays as they lie in memory, each by the name of its first weight."""
    return {spec.name: variable.get_value() for spec, variable in variables(module)}


def with_arrays(module: SomeModule, arrays: Mapping[str, Any]) -> SomeModule:
    """A copy of the module in which some of `arrays_of` are replaced."""
    copy = jax.tree.map(lambda leaf: leaf, module)
    for spec, variable in variables(copy):
        if spec.name in arrays:
            variable.set_value(arrays[spec.name])
    return copy


def updated_buffers(module: Module, aux: Aux) -> dict[str, Array]:
    """The untrained ones of `arrays_of`, after an optimiser step that gave `aux`."""
    updated: dict[str, Array] = {}
    for branch in submodules(module):
        if not isinstance(branch, Branch):
            continue
        first, *others = branch.prefixes
        sums = {k.removeprefix(first): x for k, x in aux.sums.items() if k.startswith(first)}
        if others:
            sums = {k: jnp.stack([aux.sums[p + k] for p in branch.prefixes]) for k in sums}
        updated |= {first + name: x for name, x in branch.updated_buffers(sums).items()}
    specs = specs_of(module)
    return {name: x for name, x in updated.items() if not specs[name].weight.frozen}
