"""A matrix with a low-rank adapter, as a leaf of the one matmul."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmodel.ops.dots import dot
from jaxmodel.ops.matmul import Product, as_array, multiply


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LowRank:
    """`base + scale * down @ up`. The sum is never formed, since 16 bits would round it away.

    `base` is (inputs..., outputs...), `down` (inputs..., rank) and `up` (rank, outputs...). With
    experts, each has that axis first.
    """

    base: Any
    down: Any
    up: Any
    scale: float = dataclasses.field(metadata={"static": True})

    def array_axes(self, axes: tuple[str, ...]) -> list[tuple[str | None, ...]]:
        """The logical axes of its arrays, given those of the matrix."""
        cut = self.down.ndim - 1
        return [axes, (*axes[:cut], None), (*axes[: self.expert_axes], None, *axes[cut:])]

    @property
    def expert_axes(self) -> int:
        return self.down.ndim + self.up.ndim - self.base.ndim - 2


@multiply.register
def _(weight: LowRank, x: Float[Array, "..."], product: Product) -> Float[Array, "..."]:
    narrow = product(x, weight.down) * weight.scale
    return product(x, weight.base) + product.over_one_axis()(narrow, weight.up)


@as_array.register
def _(weight: LowRank) -> Float[Array, "..."]:
    rank, experts = weight.down.shape[-1], weight.base.shape[: weight.expert_axes]
    down, up = weight.down.reshape(*experts, -1, rank), weight.up.reshape(*experts, rank, -1)
    return weight.base + weight.scale * dot(down.astype(jnp.float32), up).reshape(weight.base.shape)
