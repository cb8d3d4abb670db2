"""The inverse of a unit lower triangular matrix, by block doubling.

If the diagonal blocks A and D of [[A, 0], [C, D]] are inverted, its corner is `-D⁻¹ C A⁻¹`. Every
intermediate is part of the true inverse. The shorter product (I - L)(I + L²)(I + L⁴)... is not: on
nearly equal keys, its terms grow until float32 keeps no digit.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmodel.ops.dots import dot


def unit_lower_inverse(lower: Float[Array, "*b t t"], whole: float) -> Float[Array, "*b t t"]:
    """`(I + lower)⁻¹` in float32, from the part of `lower` that is below its diagonal.

    Matrices up to the size `whole` are multiplied with their zeros, which suits a matrix unit.
    Larger ones are cut into their blocks, which spares a CPU most of the work.
    """
    size, half = lower.shape[-1], lower.shape[-1] // 2
    if size <= whole or size % 2:
        return _masked_doubling(lower)
    blocks = jnp.stack([lower[..., :half, :half], lower[..., half:, half:]])
    first, second = unit_lower_inverse(blocks, whole)
    corner = -dot(dot(second, lower[..., half:, :half]), first)
    return jnp.block([[first, jnp.zeros_like(first)], [corner, second]])


def _masked_doubling(lower: Array) -> Array:
    size = lower.shape[-1]
    rows, columns = np.indices((size, size))

    def corners(width: int) -> Array:
        block = rows // width
        return jnp.where((block % 2 == 1) & (columns // width == block - 1), lower, 0)

    inverse = jnp.eye(size) - corners(1)
    for level in range(1, (size - 1).bit_length()):
        inverse -= dot(dot(inverse, corners(2**level)), inverse)
    return inverse
