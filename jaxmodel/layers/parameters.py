"""Where a module's arrays come from: drawn at random or read by name, and already sharded."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from jaxmodel.config.specs import Init, WeightSpec
from jaxmodel.sharding.explicit import constrain_to, with_auto_axes
from jaxmodel.support.errors import InputError
from jaxmodel.support.memory import host_memory, require_memory


class Buffer(nnx.Variable):
    """A weight that gradients do not train: a frozen one, or a router's expert bias."""


@dataclasses.dataclass(frozen=True)
class ArraySpec:
    """One array of a module. It holds one weight, or stacks those of several repeated layers.

    Attributes:
        names: The stored names of its weights, such as "layers.0.mlp.up".
        dtype: The type that it is trained in or, if it is frozen, held in.
    """

    names: tuple[str, ...]
    weight: WeightSpec
    sharding: NamedSharding | None = None
    dtype: str = "float32"

    @property
    def name(self) -> str:
        """An array goes by the name of its first weight."""
        return self.names[0]

    @property
    def stacked(self) -> bool:
        return len(self.names) > 1

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.names),) * self.stacked + self.weight.shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize

    def variable(self, value: Array) -> nnx.Variable:
        """It is tagged with its role, and has its sharding where Flax's tools look for it."""
        trained = nnx.LoRAParam if self.weight.is_adapter else nnx.Param
        metadata: dict[str, Any] = {"tag": self.weight.role}
        if self.sharding:
            metadata |= {"out_sharding": tuple(self.sharding.spec), "mesh": self.sharding.mesh}
        kind = trained if self.weight.trains else Buffer
        return kind(value, eager_sharding=False, **metadata)  # The value is sharded already.


Initializer = Callable[[ArraySpec], Any]
"""Gives each array of a module that is being built."""


def abstract(spec: ArraySpec) -> jax.ShapeDtypeStruct:
    """An `Initializer` of shapes, which allocates nothing."""
    return jax.ShapeDtypeStruct(spec.shape, spec.dtype, sharding=spec.sharding)


def require_room(size: int, mesh: Mesh | None, what: str) -> None:
    """Refuse `size` bytes that would not fit even if they were spread evenly over the mesh."""
    devices = mesh.local_devices if mesh else jax.local_devices()[:1]
    limit = (devices[0].memory_stats() or {}).get("bytes_limit")
    room = limit * len(devices) if limit else host_memory()
    share = size * len(devices) // (mesh.size if mesh else 1)
    require_memory(share, room, what, "make it smaller, or spread it over a larger mesh")


def read_array(spec: ArraySpec, read: Callable[[str], ArrayLike], dtype: DTypeLike) -> Array:
    """The array whose weights `read` gives by name, straight into its shards.

    The host holds one layer's weight at a time, and of the stack only what its own devices take.
    """
    whole = (slice(None),) * len(spec.shape)
    indices = spec.sharding.addressable_devices_indices_map(spec.shape) if spec.sharding else {}
    shape = spec.sharding.shard_shape(spec.shape) if spec.sharding else spec.shape
    # Devices that hold copies share one buffer. A slice cannot be a key, so its text is.
    distinct = {str(index): index or whole for index in indices.values() or [whole]}
    dtype = spec.dtype if spec.weight.float32 or spec.weight.frozen else dtype
    shards = {key: np.empty(shape, dtype) for key in distinct}
    for layer, name in enumerate(spec.names):
        weight = np.asarray(read(name))
        if weight.shape != spec.weight.shape:
            raise InputError(f"{name} must have the shape {spec.weight.shape}, not {weight.shape}")
        for key, index in distinct.items():
            shards[key][layer if spec.stacked else ...] = weight[index[spec.stacked :]]
    if spec.sharding is None:
        return jax.device_put(shards[str(whole)])
    placed = [jax.device_put(shards[str(index)], device) for device, index in indices.items()]
    return jax.make_array_from_single_device_arrays(spec.shape, spec.sharding, placed)


def random_array(spec: ArraySpec, key: PRNGKeyArray) -> Array:
    """Initial weights. They depend on the seed and the name, never on the mesh."""
    salt = jnp.uint32(zlib.crc32(spec.name.encode()))
    return _sampler(spec.weight.init, spec.shape, spec.sharding)(key, salt).astype(spec.dtype)


@functools.lru_cache(maxsize=512)
def _sampler(init: Init, shape: tuple[int, ...], placement: NamedSharding | None) -> Callable:
    def draw(key: PRNGKeyArray, salt: Array) -> Array:
        return constrain_to(_draw(init, shape, jax.random.fold_in(key, salt)), placement)

    if placement is None:
        return jax.jit(draw)
    return jax.jit(with_auto_axes(draw, placement.mesh, placement.spec), out_shardings=placement)


def _draw(init: Init, shape: tuple[int, ...], key: PRNGKeyArray) -> Array:
    uniform = functools.partial(jax.random.uniform, key, shape, jnp.float32)
    match init.distribution:
        case "constant":
            return jnp.full(shape, init.args[0], jnp.float32)
        case "normal":
            return init.args[0] * jax.random.normal(key, shape, jnp.float32)
        case "uniform":
            return uniform(*init.args)
        case "log_of_uniform":
            return jnp.log(uniform(*init.args))
        case "log_of_index":
            return jnp.broadcast_to(jnp.log(jnp.arange(1, shape[-1] + 1, dtype=jnp.float32)), shape)
        case "step_bias":
            low, high, floor = init.args
            step = jnp.maximum(jnp.exp(uniform(math.log(low), math.log(high))), floor)
            return step + jnp.log(-jnp.expm1(-step))
