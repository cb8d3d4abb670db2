"""The one matmul: every projection, expert and head goes through `multiply`.

Two things vary, and neither knows of the other. A `Product` says which rows meet which matrix: all
rows one matrix, or each row its expert's. The weight is a leaf: an array, or a pytree of arrays
whose type is registered with `multiply`, as `low_rank.LowRank` is.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxmodel.ops import cpu
from jaxmodel.ops.dots import einsum, tensordot, tensordot_with_tangent
from jaxmodel.ops.kernels import choose

Weights = Mapping[str, Any]
"""A module's weights by name. Only `multiply` looks inside one that is a matrix."""


class Product(Protocol):
    """A way to multiply rows by a plain array."""

    def __call__(self, x: Array, matrix: Array) -> Array:
        """The product, computed in the type of `x`."""

    def per_row(self, vector: Array) -> Array:
        """A vector over the outputs, such as a bias, in a shape that broadcasts to the product."""

    def over_one_axis(self) -> "Product":
        """The same pairing of rows and matrices, for an `x` with a single axis of channels."""


def project(
    weights: Weights, name: str, x: Float[Array, "..."], product: Product
) -> Float[Array, "..."]:
    """`x` times the weight `name`, plus its bias if it has one."""
    return add_bias(weights, name, multiply(weights[name], x, product), product)


def add_bias(
    weights: Weights, name: str, y: Float[Array, "..."], product: Product
) -> Float[Array, "..."]:
    """`y` plus the bias of the weight `name`, if it has one."""
    bias = weights.get(f"{name}_bias")
    return y if bias is None else y + product.per_row(bias).astype(y.dtype)


@functools.singledispatch
def multiply(weight: Any, x: Float[Array, "..."], product: Product) -> Float[Array, "..."]:
    """`x` times one weight. A new type of leaf registers its rule here, in terms of `product`."""
    return product(x, weight)


@functools.singledispatch
def as_array(weight: Any) -> Float[Array, "..."]:
    """A weight as a plain array, for latent attention, which reads a cache through its matrices."""
    return weight


def cast(weight: Any, dtype: DTypeLike) -> Any:
    """A weight with its floating-point arrays in the compute type, as it should cross a mesh."""
    return jax.tree.map(
        lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, weight
    )


@dataclasses.dataclass(frozen=True)
class Dense:
    """All rows times one matrix.

    Attributes:
        axes: How many of the last axes of `x` are summed over.
        transposed: The matrix is (outputs, inputs), as the head is.
        out: The type of the result, if not that of `x`.
    """

    platform: str
    axes: int = 1
    transposed: bool = False
    out: DTypeLike | None = None

    def __call__(self, x: Array, matrix: Array) -> Array:
        on_cpu = choose("matmul", self.platform, x.dtype).name == "cpu"
        streams = math.prod(x.shape[: -self.axes]) == 1 and matrix.size >= cpu.STREAMED_FROM
        if on_cpu and streams and not self.transposed and self.out is None:
            return cpu.stream_one_row(x, matrix, self.axes)
        matrix = (matrix.T if self.transposed else matrix).astype(x.dtype)
        if on_cpu:
            return cpu.matmul(x, matrix, self.axes, self.out)
        if self.out in (None, x.dtype):
            return tensordot(x, matrix, self.axes)
        return tensordot_with_tangent(x, matrix, self.axes, self.out, tensordot)

    def per_row(self, vector: Array) -> Array:
        return vector

    def over_one_axis(self) -> Self:
        return dataclasses.replace(self, axes=1)


@dataclasses.dataclass(frozen=True)
class Gathered:
    """A few rows, each times the matrix that `index` picks from (matrices, inputs, outputs).

    There is no loop or kernel here on purpose. Inside a scan over layers, XLA would copy all of a
    layer's matrices to make the operand of one. Slices fuse with the scan's own slice instead.
    """

    platform: str
    index: Int[Array, " rows"]

    def __call__(self, x: Array, matrix: Array) -> Array:
        if choose("matmul", self.platform, x.dtype).name == "cpu":
            return cpu.stream_gathered(x, matrix, self.index)
        rows = zip(x, self.index, strict=True)
        return jnp.stack([einsum("i,io->o", row, matrix[i]) for row, i in rows])

    def per_row(self, vector: Array) -> Array:
        return vector[self.index]

    def over_one_axis(self) -> Self:
        return self
