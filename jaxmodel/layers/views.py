"""One layer's part of a stacked weight, read and written as if it were an array of its own."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike

from jaxmodel.layers.parameters import Buffer
from jaxmodel.sharding.explicit import place_like
from jaxmodel.support.errors import InputError, suggestion

_VALUE = vars(nnx.Variable)["_raw_value"]  # Every way to read or write a variable ends here.


class Location(NamedTuple):
    """The variable that holds a weight, and the weight's index there if that is a stack."""

    variable: nnx.Variable
    layer: int | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.variable.get_value().shape[self.layer is not None :]

    def read(self) -> Array:
        array = self.variable.get_value()
        return array if self.layer is None else array[self.layer]

    def write(self, value: ArrayLike) -> None:
        """It keeps its type and sharding. `value` is copied, since a step donates weights."""
        old = jnp.asarray(self.variable.get_value())
        new = place_like(jnp.broadcast_to(jnp.array(value, old.dtype), self.shape), old)
        if self.layer is not None:
            new = place_like(jax.lax.dynamic_update_index_in_dim(old, new, self.layer, 0), old)
        self.variable.set_value(new)


class NamedWeights(Mapping[str, Array]):
    """A module's weights by their stored names. Assigning one changes the module."""

    def __init__(self, locations: Mapping[str, Location]) -> None:
        self._locations = locations

    def __iter__(self) -> Iterator[str]:
        return iter(self._locations)

    def __len__(self) -> int:
        return len(self._locations)

    def __contains__(self, name: object) -> bool:
        return name in self._locations

    def __getitem__(self, name: str) -> Array:
        if name not in self._locations:
            raise KeyError(self._unknown(name))
        return self._locations[name].read()

    def __setitem__(self, name: str, value: ArrayLike) -> None:
        self.update({name: value})

    def update(self, weights: Mapping[str, ArrayLike]) -> None:
        """Assign several. If a name or a shape is wrong, none is changed."""
        for name, value in weights.items():
            if name not in self._locations:
                raise InputError(self._unknown(name))
            if np.shape(value) != (shape := self._locations[name].shape):
                raise InputError(f"{name} must have the shape {shape}, not {np.shape(value)}")
        for name, value in weights.items():
            self._locations[name].write(value)

    def _unknown(self, name: str) -> str:
        return f"there is no weight {name!r}; {suggestion(str(name), self._locations)}"


class View(nnx.Variable):
    """A variable that stands for a `Location`. A copy, such as `jit` makes, is a plain one."""

    __slots__ = ("_entry",)

    def _target(self) -> Location | None:
        try:
            return object.__getattribute__(self, "_entry")
        except AttributeError:  # Flax makes copies without calling a constructor.
            return None

    @property
    def _raw_value(self) -> Any:
        return entry.read() if (entry := self._target()) else _VALUE.__get__(self)

    @_raw_value.setter
    def _raw_value(self, value: Any) -> None:
        if entry := self._target():
            entry.write(value)
        else:
            _VALUE.__set__(self, value)


class ParamView(View, nnx.Param):
    pass


class LoRAParamView(View, nnx.LoRAParam):
    pass


class BufferView(View, Buffer):
    pass


def view(location: Location, like: nnx.Variable) -> View:
    """A variable with the kind and the metadata of `like`."""
    kinds: dict[type, type[View]] = {
        nnx.Param: ParamView,
        nnx.LoRAParam: LoRAParamView,
        Buffer: BufferView,
    }
    part = kinds[type(like)](None, **like.get_metadata())
    part._entry = location
    return part


def holds_views(value: object) -> bool:
    """Whether this variable, or one in this module, stands for part of another."""
    return any(isinstance(node, View) and node._target() for _, node in nnx.iter_graph(value))
