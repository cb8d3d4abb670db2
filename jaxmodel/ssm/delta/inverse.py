"""The inverse of a unit lower triangular matrix, by block doubling.

If the diagonal blocks A and D of [[A, 0], [C, D]] are inverted, its corner is `-D⁻¹ C A⁻¹`. Every
intermediate is part of the true inverse. The shorter product (I - L)(I + L²)(I + L⁴)... is not: on
nearly equal keys, its terms grow until float32 keeps no digit.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmodel.ops.dots import dot


def unit_lower_inverse(lower: Float[Array, "*b t t"]) -> Float[Array, "*b t t"]:
    """`(I + lower)⁻¹` in float32, from the part of `lower` that is below its diagonal."""
    size = lower.shape[-1]
    rows, columns = np.indices((size, size))

    def corners(width: int) -> Array:
        block = rows // width
        return jnp.where((block % 2 == 1) & (columns // width == block - 1), lower, 0)

    inverse = np.eye(size, dtype=np.float32) - corners(1)
    for level in range(1, (size - 1).bit_length()):
        inverse -= dot(dot(inverse, corners(2**level)), inverse)
    return inverse
