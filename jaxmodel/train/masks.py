"""Masks, labels and matrix layouts for optax, from what each weight is declared to be.

An array's rank says nothing here: repeated layers, heads and experts each add an axis.
"""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import optax
from flax import nnx

from jaxmodel.config.specs import ZEROS, Role, WeightSpec
from jaxmodel.config.tuning import matches, require_matches
from jaxmodel.layers.module import Module
from jaxmodel.layers.parameters import ArraySpec
from jaxmodel.support.errors import InputError, require

OfWeights = Callable[[Any], Any]
"""From a tree of a model's arrays to one of the same structure."""


def decay_mask(model: nnx.Module) -> OfWeights:
    """For `optax.adamw(mask=...)`: true on trained matrices, convs and embeddings.

    `model` is one of ours, or any module that holds some. Its other variables go by their rank. The
    mask takes the model, an `nnx.state` of it, or the dict that `make_train_step` gives optimisers.
    """
    return SpecTable(model).each(lambda spec: spec.weight.decay and spec.weight.trains)


def weight_roles(model: nnx.Module) -> OfWeights:
    """Labels for `optax.partition`: "matrix", "conv", "vector" or "embedding". See `decay_mask`."""
    return SpecTable(model).each(lambda spec: spec.weight.role)


def matrix_layouts(model: nnx.Module) -> OfWeights:
    """For `optax.contrib.muon(muon_weight_dimension_numbers=...)`. See `decay_mask`.

    Each layer of a stack and each expert is a matrix of its own. Other weights get None.
    """
    return SpecTable(model).each(lambda s: matrix_layout(s) if s.weight.role == "matrix" else None)


def name_mask(model: nnx.Module, *globs: str) -> OfWeights:
    """True on weights whose stored names match a glob, as in `LoraConfig`. See `decay_mask`."""
    table = SpecTable(model)
    names = [name for spec in table.specs.values() for name in spec.names]
    require_matches("name_mask", globs, names, "weight")
    for spec in table.specs.values():
        chosen = [name for name in spec.names if matches(name, globs)]
        if others := chosen and [name for name in spec.names if name not in chosen]:
            raise InputError(
                f"{chosen[0]} shares an array with {others[0]}, so a mask takes both or neither; "
                "to train only some layers, use model.with_tuning(Tuning(freeze=...))"
            )
    return table.each(lambda spec: matches(spec.name, globs))


def matrix_layout(spec: ArraySpec) -> optax.contrib.MuonDimensionNumbers:
    weight = spec.weight
    inputs, outputs = (
        tuple(spec.stacked + weight.axes.index(axis) for axis in axes)
        for axes in (weight.inputs, weight.outputs)
    )
    return optax.contrib.MuonDimensionNumbers(inputs, outputs)


class SpecTable:
    """Finds the spec of an array by its path, in any of the trees that hold a model's arrays.

    Attributes:
        specs: By the array's name in a module of ours, and by its path in any other.
    """

    def __init__(self, model: nnx.Module) -> None:
        require(isinstance(model, nnx.Module), f"pass the model, not a {type(model).__name__}")
        ours = {
            _joined((*path, name)): spec
            for path, module in nnx.iter_modules(model)
            if isinstance(module, Module)
            for name, spec in module.array_specs
        }
        self.specs: dict[str, ArraySpec] = {}
        self._keys: dict[str, str] = {}
        for path, node in nnx.iter_graph(model):
            if isinstance(node, nnx.Variable):
                spec = ours.get(place := _joined(path)) or _by_rank(place, node)
                key = spec.name if isinstance(model, Module) else place
                self.specs[key] = spec
                self._keys |= {place: key, key: key}

    def key(self, path: jax.tree_util.KeyPath) -> str:
        place = jax.tree_util.keystr(path, simple=True, separator=".")
        if key := self._keys.get(place) or self._keys.get(place.removesuffix(".value")):
            return key
        raise InputError(
            f"the model that this was made for has no array {place!r}; make the optimiser and its "
            "masks from the model that is trained, with its adapters"
        )

    def each(self, function: Callable[[ArraySpec], Any]) -> OfWeights:
        def of_tree(tree: Any) -> Any:
            return jax.tree.map_with_path(lambda at, _: function(self.specs[self.key(at)]), tree)

        return of_tree


def _joined(path: Iterable[object]) -> str:
    return ".".join(map(str, path))


def _by_rank(name: str, variable: nnx.Variable) -> ArraySpec:
    """Another module's variable, laid out as Flax's layers have theirs."""
    shape = getattr(variable.get_value(), "shape", ())
    role: Role = "vector" if len(shape) < 2 else "matrix" if len(shape) == 2 else "conv"
    role = "embedding" if name.endswith("embedding") else role
    axes, trains = tuple(map(str, range(len(shape)))), isinstance(variable, nnx.Param)
    return ArraySpec(
        (name,), WeightSpec(shape, axes, ZEROS, role, axes[:-1], axes[-1:], trainable=trains)
    )
