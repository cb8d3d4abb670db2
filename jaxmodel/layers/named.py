"""A module's arrays by name. Repeated layers are stacked in them."""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax
from jaxtyping import Array

from jaxmodel.layers.module import Module, submodules, variables, weight_locations
from jaxmodel.layers.parameters import ArraySpec
from jaxmodel.layers.views import view

SomeModule = TypeVar("SomeModule", bound=Module)


def share_weights(module: Module, owner: Module) -> None:
    """Make every weight of `module` a view of the one of that name in `owner`."""
    locations = weight_locations(owner)
    for one in list(submodules(module)):
        for name, spec in one.array_specs:
            setattr(one, name, view(locations[spec.name], getattr(one, name)))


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
