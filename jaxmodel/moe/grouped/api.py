"""The grouped matmul: its arguments, and the choice of implementation."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmodel.config.branches.moe import GroupedImplementation
from jaxmodel.moe.grouped import megablox, reference, xla
from jaxmodel.ops.kernels import choose
from jaxmodel.ops.matmul import Dense, Product, Weights, project
from jaxmodel.sharding import target_platform
from jaxmodel.support.errors import InputError


def grouped_matmul(
    x: Float[Array, "rows inputs"],
    weights: Float[Array, "groups inputs outputs"],
    group_sizes: Int[Array, " groups"],
    *,
    implementation: GroupedImplementation = "auto",
) -> Float[Array, "rows outputs"]:
    """`y[r] = x[r] @ weights[g]`, where row r lies in group g.

    The first `group_sizes[0]` rows are group 0, the next `group_sizes[1]` group 1, and so on.
    Groups may be empty, and rows after the last group give zeros. It is computed in the type of
    `x`, on one device: on a mesh, call it inside `jax.shard_map(..., check_vma=False)`.

    Args:
        implementation: "megablox" (a TPU's), "xla", "reference", or "auto" to choose for JAX's
            default backend. One that is named never falls back to another. Except in the
            reference, the product and both gradients cost what the rows need, however many groups
            there are.
    """
    x, weights, sizes = jnp.asarray(x), jnp.asarray(weights), jnp.asarray(group_sizes)
    if x.ndim != 2 or weights.shape[:-1] != (*sizes.shape, x.shape[1]) or sizes.ndim != 1:
        raise InputError(
            "grouped_matmul needs the shapes (M, K), (E, K, N) and (E,), "
            f"not {x.shape}, {weights.shape} and {sizes.shape}"
        )
    if not (jnp.issubdtype(x.dtype, jnp.floating) and jnp.issubdtype(sizes.dtype, jnp.integer)):
        raise InputError(
            f"x must be floating and group_sizes integer, not {x.dtype} and {sizes.dtype}"
        )
    if not isinstance(sizes, jax.core.Tracer):
        known = jax.device_get(sizes)
        if (known < 0).any() or known.sum() > len(x):
            raise InputError(
                f"group_sizes must be at least 0 and add up to at most the {len(x)} rows; "
                f"their least is {known.min()} and their sum {known.sum()}"
            )
    platform = target_platform(None)
    if x.size == 0 or weights.size == 0:
        return jnp.zeros((len(x), weights.shape[2]), x.dtype)
    return _grouped_matmul(x, weights, sizes.astype(jnp.int32), implementation, platform)


@functools.partial(jax.jit, static_argnames=("implementation", "platform"))
def _grouped_matmul(
    x: Array, weights: Array, sizes: Array, implementation: str, platform: str
) -> Array:
    def multiply(weights: Weights, rows: Array, product: Product) -> Array:
        return project(weights, "matrix", rows, product)

    return map_groups(multiply, {"matrix": weights}, x, sizes, implementation, platform)


def map_groups(
    function: Callable[[Weights, Any, Product], Any],
    weights: Weights,
    rows: Any,
    sizes: Int[Array, " groups"],
    implementation: str,
    platform: str,
) -> Any:
    """`function(weights, rows, product)`, in which each run of rows meets its group's weights.

    `rows` and the result are pytrees, and the function must treat each row alone.
    """
    x, matrix = jax.tree.leaves(rows)[0], max(jax.tree.leaves(weights), key=jnp.size)
    shape = {"inputs": x.shape[1], "outputs": matrix.shape[-1]}
    name, height = choose("grouped matmul", platform, x.dtype, implementation, shape=shape)
    if name == "xla":
        dense = Dense(platform)
        return xla.map_tiles(lambda one, tile: function(one, tile, dense), weights, rows, sizes)
    kernel: Callable = reference.matmul
    if name == "megablox":
        kernel = functools.partial(megablox.matmul, height=height)
    return function(weights, rows, _Grouped(kernel, sizes, len(x)))


@dataclasses.dataclass(frozen=True)
class _Grouped:
    """The `Product` of a kernel that takes all groups at once."""

    kernel: Callable[[Array, Array, Array], Array]
    sizes: Int[Array, " groups"]
    rows: int

    def __call__(self, x: Array, matrix: Array) -> Array:
        return self.kernel(x, matrix, self.sizes)

    def per_row(self, vector: Array) -> Array:
        return jnp.repeat(vector, self.sizes, axis=0, total_repeat_length=self.rows)

    def over_one_axis(self) -> Self:
        return self
