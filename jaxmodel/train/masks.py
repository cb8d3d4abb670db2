"""Masks, labels and matrix layouts for optax, from what each weight is declared to be.

An array's rank says nothing here: repeated layers, heads and experts each add an axis.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jaxmodel.config.specs import ZEROS, Role, WeightSpec
from jaxmodel.config.tuning import matches, require_matches
from jaxmodel.layers.module import Module
from jaxmodel.layers.parameters import ArraySpec
from jaxmodel.support.errors import InputError, require

_FLAX_NAMES: dict[str, Role | None] = {
    "bias": "vector",
    "scale": "vector",
    "embedding": "embedding",
    "kernel": None,
}

Modules = nnx.Module | Sequence[nnx.Module]
OfWeights = Callable[[Any], Any]
"""From a tree of a model's arrays to one of the same structure."""


def decay_mask(model: Modules) -> OfWeights:
    """For `optax.adamw(mask=...)`: true on trained matrices, convs and embeddings.

    `model` is one of ours, a module that holds some, or a list of those. The mask takes any tree
    that holds their arrays: the model, an `nnx.state`, Linen's parameters, or the dict that
    `make_train_step` gives optimisers. Other arrays go by Flax's names, and then by their rank.
    """
    return SpecTable(model).each(lambda spec: spec.weight.decay and spec.weight.trains)


def trained_mask(model: Modules) -> OfWeights:
    """False on frozen weights and expert biases. See `decay_mask`."""
    return SpecTable(model).each(lambda spec: spec.weight.trains)


def weight_roles(model: Modules) -> OfWeights:
    """Labels for `optax.partition`: "matrix", "conv", "vector" or "embedding". See `decay_mask`."""
    return SpecTable(model).each(lambda spec: spec.weight.role)


def matrix_layouts(model: Modules) -> OfWeights:
    """For `optax.contrib.muon(muon_weight_dimension_numbers=...)`. See `decay_mask`.

    Each layer of a stack and each expert is a matrix of its own. Other weights get None.
    """
    return SpecTable(model).each(lambda s: matrix_layout(s) if s.weight.role == "matrix" else None)


def name_mask(model: Modules, *globs: str) -> OfWeights:
    """True on weights whose names match a glob, as in `LoraConfig`. See `decay_mask`.

    Inside a module of yours, a stored name follows the path of the module that has it.
    """
    table = SpecTable(model)
    require_matches(
        "name_mask", globs, [n for s in table.specs.values() for n in s.names], "weight"
    )
    for spec in table.specs.values():
        chosen = [name for name in spec.names if matches(name, globs)]
        if others := chosen and [name for name in spec.names if name not in chosen]:
            raise InputError(
                f"{chosen[0]} shares an array with {others[0]}, so a mask takes both or neither; "
                "to train only some layers, use model.with_tuning(Tuning(freeze=...))"
            )
    return table.each(lambda spec: matches(spec.name, globs))


def matrix_layout(spec: ArraySpec) -> optax.contrib.MuonDimensionNumbers:
    """The axes count from the end, since stacking and `nnx.vmap` add theirs in front."""
    axes, weight = spec.weight.axes, spec.weight
    inputs, outputs = (
        tuple(axes.index(axis) - len(axes) for axis in own)
        for own in (weight.inputs, weight.outputs)
    )
    return optax.contrib.MuonDimensionNumbers(inputs, outputs)


class SpecTable:
    """Finds an array's spec by the end of its path, in any tree that holds a model's arrays.

    Attributes:
        specs: By the array's path in the model and, in a module of ours, by its name too.
    """

    def __init__(self, model: Modules) -> None:
        self.specs: dict[str, ArraySpec] = {}
        for one in model if isinstance(model, list | tuple) else [model]:
            if not isinstance(one, nnx.Module):
                raise InputError(f"pass an NNX model, not a {type(one).__name__}")
            ours = _our_specs(one)
            for path, node in nnx.iter_graph(one):
                if isinstance(node, nnx.Variable):
                    place, trains = _joined(path), isinstance(node, nnx.Param)
                    shape = getattr(node.get_value(), "shape", ())
                    self.specs[place] = ours.get(place) or _foreign(place, shape, trains)
            self.specs |= {spec.name: spec for spec in ours.values()}

    def find(self, path: jax.tree_util.KeyPath, leaf: Any) -> ArraySpec:
        place, shape = place_of(path), jnp.shape(leaf)
        parts = place.split(".")
        for start in range(len(parts)):
            spec = self.specs.get(".".join(parts[start:]))
            if spec and shape[len(shape) - len(spec.weight.shape) :] == spec.weight.shape:
                return spec
        require(
            len(shape) < 2 or parts[-1] in _FLAX_NAMES,
            f"the model that this was made for has no array {place!r} of shape {shape}; make the "
            "optimiser and its masks from all modules that are trained, with their adapters",
        )
        return _foreign(place, shape, True)

    def each(self, function: Callable[[ArraySpec], Any]) -> OfWeights:
        return lambda tree: jax.tree.map_with_path(lambda *x: function(self.find(*x)), tree)


def place_of(path: jax.tree_util.KeyPath) -> str:
    """An array's path, whether or not a variable still wraps it."""
    boxed = path[-1:] == (jax.tree_util.GetAttrKey("value"),)
    return jax.tree_util.keystr(path[: len(path) - boxed], simple=True, separator=".")


def _joined(path: Iterable[object]) -> str:
    return ".".join(map(str, path))


def _our_specs(model: nnx.Module) -> dict[str, ArraySpec]:
    """By path. Their names begin with the path of the outermost module of ours that has them."""
    modules = {tuple(at): one for at, one in nnx.iter_modules(model) if isinstance(one, Module)}
    found = {}
    for path, module in modules.items():
        root = next(path[:end] for end in range(len(path) + 1) if path[:end] in modules)
        for name, spec in module.array_specs:
            names = tuple(_joined((*root, stored)) for stored in spec.names)
            found[_joined((*path, name))] = dataclasses.replace(spec, names=names)
    return found


def _foreign(place: str, shape: tuple[int, ...], trains: bool) -> ArraySpec:
    """Another module's array, laid out as Flax's layers have theirs."""
    role: Role = "vector" if len(shape) < 2 else "matrix" if len(shape) == 2 else "conv"
    role = _FLAX_NAMES.get(place.rpartition(".")[2]) or role
    axes = tuple(map(str, range(len(shape))))
    weight = WeightSpec(shape, axes, ZEROS, role, axes[:-1], axes[-1:], trainable=trains)
    return ArraySpec((place,), weight)
