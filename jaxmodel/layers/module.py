"""The bases of the Flax modules. A module only holds weights, and a call mutates nothing."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxmodel.config import ModelConfig
from jaxmodel.config.mesh import RULES, Rules
from jaxmodel.config.specs import Specs
from jaxmodel.config.tuning import DOWN, UP, Tuning
from jaxmodel.layers.cache import Cache, empty_cache
from jaxmodel.layers.calls import Call, Inputs
from jaxmodel.layers.context import Context, LayerOutput, Result
from jaxmodel.layers.parameters import (
    ArraySpec,
    Initializer,
    abstract,
    random_array,
    read_array,
    require_room,
)
from jaxmodel.layers.views import View, holds_views
from jaxmodel.ops.low_rank import LowRank
from jaxmodel.sharding import sharding, target_platform
from jaxmodel.sharding.explicit import as_auto, call_with_auto_axes
from jaxmodel.support.errors import InputError, require, suggestion
from jaxmodel.support.progress import track


def compute_dtype(dtype: DTypeLike) -> jnp.dtype:
    """The type that a caller asked to compute in."""
    allowed = ("float32", "bfloat16", "float16")
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    if name not in allowed:
        raise InputError(f"dtype must be one of {', '.join(allowed)}, not {dtype!r}")
    return jnp.dtype(name)


class Module(nnx.Module):
    """Holds sharded weights, and makes caches.

    Every subclass is built as `cls(config, rngs=..., mesh=..., dtype=...)`, which draws float32
    weights, already sharded over `mesh`. Calls compute in `dtype`. An `initializer` in place of
    `rngs` gives the arrays itself. A `tuning` freezes weights, and adds adapters.

    Attributes:
        array_specs: The attribute name and the spec of each of its own arrays.
    """

    def __init__(
        self, config: ModelConfig, *, mesh: Mesh | None, dtype: DTypeLike, tuning: Tuning | None
    ) -> None:
        require(isinstance(config, ModelConfig), _usage(self))
        self.mesh, self.dtype = as_auto(mesh), compute_dtype(dtype)
        self.tuning = tuning or Tuning()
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
        build: Callable[..., Self] = functools.partial(cls, config, **options)
        shapes, weight_dtype = build(initializer=abstract), compute_dtype(weight_dtype)
        specs = [spec for spec, _ in variables(shapes)]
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
        for name, spec in self.array_specs:
            if scale := spec.weight.adapter_scale:
                factors = arrays.pop(name + DOWN), arrays.pop(name + UP)
                arrays[name] = LowRank(arrays[name], *factors, scale)
        return arrays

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


def _usage(module: Module) -> str:
    return f"{type(module).__name__} takes a ModelConfig, and rngs=nnx.Rngs(seed)"


def _check_names(wanted: list[str], arrays: Mapping[str, ArrayLike]) -> None:
    known = set(wanted)
    for name in arrays:
        if name not in known:
            raise InputError(f"the config has no weight {name!r}; {suggestion(name, wanted)}")
    for name in wanted:
        require(name in arrays, f"the weight {name!r} is missing; add it to the arrays")


class HiddenModule(Module):
    """A module that maps hidden states to hidden states."""

    def __init__(
        self, config: ModelConfig, *, mesh: Mesh | None, dtype: DTypeLike, tuning: Tuning | None
    ) -> None:
        super().__init__(config, mesh=mesh, dtype=dtype, tuning=tuning)
        self.hidden_size = config.hidden_size
        self.rope_seq_len = config.rope_seq_len

    @abc.abstractmethod
    def apply(self, x: Array, context: Context, states: Any) -> LayerOutput:
        """One pass that reads the cache's `states`, and leaves the writing to `commit`."""

    def commit(self, states: Any, update: Any, context: Context) -> Any:
        """The states after an update. Most updates are simply the new states."""
        return update

    def apply_and_commit(self, x: Array, context: Context, cache: Cache | None) -> LayerOutput:
        states = cache.states if cache else None
        hidden, update, aux = self.apply(x, context, states)
        return LayerOutput(hidden, states and self.commit(states, update, context), aux)

    def __call__(
        self, x: Float[Array, "batch seq hidden"], **options: Any
    ) -> Float[Array, "batch seq hidden"]:
        """The hidden states of `run`, which also returns the cache and the router losses."""
        if options.get("cache") is not None:
            raise InputError("a plain call would drop the new cache; use .run(x, cache=cache)")
        return self.run(x, **options).hidden

    def run(
        self,
        x: Float[Array, "batch seq hidden"],
        *,
        mask: Bool[Array, "batch seq"] | None = None,
        segment_ids: Int[Array, "batch seq"] | None = None,
        positions: Int[Array, "batch seq"] | None = None,
        cache: Cache | None = None,
        train: bool = False,
        key: PRNGKeyArray | None = None,
        taps: bool = False,
    ) -> Result:
        """Returns `(hidden, cache, aux)`. The options are those of `Model.__call__`."""
        if x.ndim != 3 or x.shape[-1] != self.hidden_size:
            raise InputError(f"x must be (batch, seq, {self.hidden_size}), not {x.shape}")
        inputs = Inputs.of(mask, segment_ids, positions, cache, key)
        inputs.check(*x.shape[:2])
        run = functools.partial(_run, platform=target_platform(self.mesh), train=train, taps=taps)
        return call_with_auto_axes(run, self, x, inputs)


@functools.partial(jax.jit, static_argnames=("platform", "train", "taps"))
def _run(
    module: HiddenModule, x: Array, inputs: Inputs, *, platform: str, train: bool, taps: bool
) -> Result:
    settings = {"mesh": module.mesh, "platform": platform, "train": train, "taps": taps}
    call = Call(inputs, x.shape, rope_seq_len=module.rope_seq_len, **settings)
    output = module.apply_and_commit(call.compact(x), call.context, inputs.cache)
    hidden, cache, aux = call.finish(output)
    return Result(hidden, cache, aux.flat())
