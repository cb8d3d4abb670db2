"""Checking and preparing the arguments of the scans."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxmodel.support.errors import InputError

NO_LIMIT = (0.0, math.inf)


def check_shapes(**arguments: tuple[Array | None, str]) -> dict[str, int]:
    """The size of each named axis, given each argument and its axes, such as "batch seq"."""
    sizes: dict[str, int] = {}
    for name, (value, layout) in arguments.items():
        if value is None:
            continue
        axes, shape = layout.split(), np.shape(value)
        known = ", ".join(f"{axis}={sizes[axis]}" if axis in sizes else axis for axis in axes)
        if len(shape) != len(axes) or any(
            sizes.setdefault(axis, size) != size for axis, size in zip(axes, shape, strict=True)
        ):
            raise InputError(f"{name} must have the shape ({known}), not {shape}")
        if 0 in shape:
            raise InputError(f"{name} is empty, with the shape {shape}")
    return sizes


def check_floating(name: str, value: Array) -> None:
    """Results take the type of this argument, so integers would be truncated."""
    if not jnp.issubdtype(value.dtype, jnp.floating):
        raise InputError(f"{name} must hold floating-point numbers, not {value.dtype}")


def check_chunk_size(chunk_size: int | None) -> None:
    if chunk_size is not None and not (isinstance(chunk_size, int | np.integer) and chunk_size > 0):
        raise InputError(f"chunk_size must be a positive integer or None, not {chunk_size!r}")


def step_sizes(
    dt: Float[Array, "..."],
    bias: Float[Array, " last"] | None,
    softplus: bool,
    limit: tuple[float, float] = (-math.inf, math.inf),
) -> Float[Array, "..."]:
    """The float32 time steps: bias, softplus, then the clamp."""
    if np.shape(limit) != (2,) or not limit[0] <= limit[1]:
        raise InputError(f"dt_limit must be two numbers (low, high), not {limit!r}")
    low, high = limit
    step = dt.astype(jnp.float32)
    if bias is not None:
        step = step + bias.astype(jnp.float32)
    if softplus:
        step = jax.nn.softplus(step)
    # Unlike `clip`, these keep the whole gradient on a bound, as PyTorch does.
    if low > (0 if softplus else -math.inf):
        step = jnp.where(step < low, low, step)
    return jnp.where(step > high, high, step) if high < math.inf else step


def document_starts(segment_ids: Int[Array, "batch seq"] | None) -> Bool[Array, "batch seq"] | None:
    """True where a token begins a document. A row's first token continues the state."""
    if segment_ids is None:
        return None
    return jnp.pad(segment_ids[:, 1:] != segment_ids[:, :-1], ((0, 0), (1, 0)))


def gate(y: Float[Array, "..."], z: Float[Array, "..."] | None) -> Float[Array, "..."]:
    """`y * silu(z)`, computed in float32 and returned in the type of `y`."""
    return y if z is None else (y * jax.nn.silu(z.astype(jnp.float32))).astype(y.dtype)
