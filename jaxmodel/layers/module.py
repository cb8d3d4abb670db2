"""The base of the Flax modules. A module only holds weights, and a call mutates nothing."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import AbstractMesh, Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike

from jaxmodel.config import ModelConfig
from jaxmodel.config.mesh import RULES, Rules
from jaxmodel.config.specs import Specs
from jaxmodel.config.tuning import DOWN, UP, Tuning
from jaxmodel.layers.cache import Cache, empty_cache
from jaxmodel.layers.context import Context
from jaxmodel.layers.parameters import (
    ArraySpec,
    Initializer,
    abstract,
    random_array,
    read_array,
    require_room,
)
from jaxmodel.layers.views import Location, NamedWeights, View, holds_views
from jaxmodel.ops.low_rank import LowRank
from jaxmodel.sharding import sharding
from jaxmodel.sharding.adopted import given_or_current, require_roles
from jaxmodel.sharding.explicit import with_auto_axes
from jaxmodel.support.errors import InputError, require, require_type, suggestion
from jaxmodel.support.progress import track


def compute_dtype(dtype: DTypeLike, option: str = "dtype") -> jnp.dtype:
    """The type that a caller asked to compute in."""
    allowed = ("float32", "bfloat16", "float16")
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    if name not in allowed:
        raise InputError(f"{option} must be one of {', '.join(allowed)}, not {dtype!r}")
    return jnp.dtype(name)


def checked_tuning(tuning: Tuning | None) -> Tuning:
    require_type(tuning, Tuning | None, "tuning must be a Tuning(lora=..., freeze=...)")
    return tuning or Tuning()


class Module(nnx.Module):
    """Holds sharded weights, and makes caches.

    Every subclass is built as `cls(config, rngs=..., mesh=..., dtype=...)`, which draws float32
    weights, already sharded over `mesh`, which is that of `jax.set_mesh` by default. Calls compute
    in `dtype`. An `initializer` in place of `rngs` gives the arrays itself. A `tuning` freezes
    weights, and adds adapters.

    Attributes:
        array_specs: The attribute name and the spec of each of its own arrays.
        prefix: What its stored names begin with, and the names in its own `aux` do not.
    """

    def __init__(
        self,
        config: ModelConfig,
        *,
        rngs: nnx.Rngs | None,
        mesh: Mesh | None,
        dtype: DTypeLike,
        tuning: Tuning | None,
    ) -> None:
        require(isinstance(config, ModelConfig), _usage(self))
        wanted = "mesh must be a Mesh, from jaxmodel.make_mesh or adopt_mesh"
        require_type(mesh, Mesh | AbstractMesh | None, wanted)
        require_roles(mesh)
        self.mesh = mesh if rngs is None else given_or_current(mesh)
        self.dtype = compute_dtype(dtype)
        self.tuning = checked_tuning(tuning)
        self.prefix = ""
        self.array_specs: tuple[tuple[str, ArraySpec], ...] = ()

    @classmethod
    def from_arrays(
        cls,
        config: ModelConfig,
        arrays: Mapping[str, ArrayLike] | Callable[[str], ArrayLike],
        *,
        weight_dtype: DTypeLike = "float32",
        **options: Any,
    ) -> Self:
        """Build from weights by their stored names, such as "layers.0.mlp.up".

        `arrays` may be a function that reads one. The options are the constructor's.
        """
        options["mesh"] = given_or_current(options.get("mesh"))
        build: Callable[..., Self] = functools.partial(cls, config, **options)
        shapes, weight_dtype = (
            build(initializer=abstract),
            compute_dtype(weight_dtype, "weight_dtype"),
        )
        specs = [spec for spec, _ in variables(shapes)]
        if shapes.tuning:
            weights = {name: spec.weight for spec in specs for name in spec.names}
            base = {
                k: dataclasses.replace(w, frozen=False)
                for k, w in weights.items()
                if not w.is_adapter
            }
            shapes.tuning.check(base)
        if isinstance(arrays, Mapping):
            _check_names([name for spec in specs for name in spec.names], arrays)
            arrays = arrays.__getitem__
        each = (
            s.nbytes if s.weight.frozen else s.nbytes // 4 * weight_dtype.itemsize for s in specs
        )
        require_room(sum(each), shapes.mesh, "the weights")
        read = {s.name: read_array(s, arrays, weight_dtype) for s in track(specs, "loading")}
        return build(initializer=lambda spec: read[spec.name])

    def choose_initializer(
        self, rngs: nnx.Rngs | None, initializer: Initializer | None, specs: Callable[[], Specs]
    ) -> Initializer:
        """The one that was given, or one that draws from `rngs` if the weights of `specs` fit."""
        if initializer and rngs is None:
            return initializer
        if initializer or not isinstance(rngs, nnx.Rngs):
            raise InputError(_usage(self))
        if self.tuning:
            self.tuning.check(specs())
        key = rngs.params()
        if not isinstance(key, jax.core.Tracer):
            require_room(4 * sum(spec.size for spec in specs().values()), self.mesh, "the weights")
        return functools.partial(random_array, key=key)

    def add_arrays(
        self,
        weights: Specs,
        initializer: Initializer,
        prefixes: Sequence[str] = ("",),
        rules: Rules = RULES,
    ) -> None:
        """An array for each weight and adapter. With several `prefixes`, it stacks those layers."""
        for name, weight in self.tuning.apply(weights, prefixes[0]).items():
            spec = ArraySpec(tuple(prefix + name for prefix in prefixes), weight)
            axes = (None,) * spec.stacked + weight.axes
            narrow = weight.frozen and weight.role in ("matrix", "embedding") and not weight.float32
            spec = dataclasses.replace(
                spec,
                sharding=sharding(self.mesh, axes, spec.shape, rules),
                dtype=self.dtype.name if narrow else spec.dtype,
            )
            self.array_specs += ((name, spec),)
            setattr(self, name, spec.variable(initializer(spec)))

    def arrays(self) -> dict[str, Any]:
        """This module's own weights, without its children's. An adapted one is a `LowRank`."""
        arrays = {name: getattr(self, name).get_value() for name, _ in self.array_specs}
        frozen = {name: arrays[name] for name, spec in self.array_specs if spec.weight.frozen}
        arrays |= jax.lax.stop_gradient(frozen)
        for name, spec in self.array_specs:
            if scale := spec.weight.adapter_scale:
                factors = arrays.pop(name + DOWN), arrays.pop(name + UP)
                arrays[name] = LowRank(arrays[name], *factors, scale)
        return arrays

    def weights(self) -> NamedWeights:
        """Every weight by its stored name, such as "layers.0.mlp.up". Assign to one to change it.

        On a module of gradients, it gives those.
        """
        return NamedWeights(weight_locations(self))

    def update_expert_biases(self, aux: Mapping[str, Array]) -> None:
        """Move each router's bias towards an even load, in place. Call it once a training step.

        `aux` is that of a call, or the metrics of `jaxmodel.loss`, with the whole step's loads.
        """
        require_type(aux, Mapping, "update_expert_biases takes the .aux of a call")
        sums = {**aux, **{self.prefix + name: x for name, x in aux.items()}}
        by_name = {spec.name: variable for spec, variable in variables(self)}
        for name, array in _updated_buffers(self, sums).items():
            Location(by_name[name], None).write(array)

    def buffers_after(self, sums: Mapping[str, Array]) -> dict[str, Array]:
        """Its own untrained arrays after an optimiser step that gave these `Aux.sums`."""
        return {}

    def with_weight_specs(self, context: Context) -> Context:
        """The context in which `layers.linear` finds how this module's weights are sharded."""
        specs = {name: spec.weight for name, spec in self.array_specs if not spec.weight.is_adapter}
        return dataclasses.replace(context, weight_specs=specs)

    def __setattr__(self, name: str, value: Any) -> None:
        old = vars(self).get(name)
        if old is not value and isinstance(old, View | Module) and holds_views(old):
            weight = isinstance(old, View)
            fix = f".{name}[...] = value" if weight else f"nnx.update(layer.{name}, state)"
            raise InputError(
                f"replacing {name} in one of model.layers would not reach the model; "
                f"change it in place, with {fix}"
            )
        super().__setattr__(name, value)

    @abc.abstractmethod
    def cache_specs(self, max_length: int) -> Any:
        """A tree of the `StateSpec`s of this module and its children."""

    def init_cache(self, batch_size: int, max_length: int) -> Cache:
        """An empty cache for `batch_size` rows of at most `max_length` real tokens each."""
        return empty_cache(self.cache_specs(max_length), batch_size, max_length, self.mesh)


def submodules(module: Module) -> Iterator[Module]:
    """The module and all of ours below it."""
    return (one for _, one in nnx.iter_modules(module) if isinstance(one, Module))


def variables(module: Module) -> Iterator[tuple[ArraySpec, nnx.Variable]]:
    """Every array of a module and its children."""
    for one in submodules(module):
        yield from ((spec, getattr(one, name)) for name, spec in one.array_specs)


def weight_locations(module: Module) -> dict[str, Location]:
    return {
        name: Location(variable, index if spec.stacked else None)
        for spec, variable in variables(module)
        for index, name in enumerate(spec.names)
    }


def updated_buffers(module: Module, sums: Mapping[str, Array]) -> dict[str, Array]:
    """All untrained arrays that an optimiser step changes, each by the name of its first weight."""
    updated = {k: x for one in submodules(module) for k, x in one.buffers_after(sums).items()}
    # Blocks of multi-token prediction run only in `jaxmodel.loss`, so a call leaves them out.
    specs = (spec.weight for spec, _ in variables(module))
    require(
        updated or all(weight.trainable or weight.frozen for weight in specs),
        "the expert biases need the routers' loads; give them, or return them among the loss's "
        "metrics, from the aux of the module's call",
    )
    return updated


@jax.jit
def _updated_buffers(module: Module, sums: dict[str, Array]) -> dict[str, Array]:
    return with_auto_axes(updated_buffers, module.mesh)(module, sums)


def _usage(module: Module) -> str:
    return f"{type(module).__name__} takes a ModelConfig, and rngs=nnx.Rngs(seed)"


def _check_names(wanted: list[str], arrays: Mapping[str, ArrayLike]) -> None:
    known = set(wanted)
    for name in arrays:
        if name not in known:
            raise InputError(f"the config has no weight {name!r}; {suggestion(name, wanted)}")
    for name in wanted:
        require(name in arrays, f"the weight {name!r} is missing; add it to the arrays")
