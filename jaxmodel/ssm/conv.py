"""The depthwise causal convolution in front of the scans."""

import functools

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from jaxmodel.ops.sums import materialize, materialize_gradient, scale_channels
from jaxmodel.sharding import target_platform
from jaxmodel.sharding.shards import on_shards, shard_axes, shard_count
from jaxmodel.ssm.arguments import check_floating, check_shapes
from jaxmodel.support.errors import InputError


def causal_conv(
    x: Float[Array, "batch seq *channels"],
    weight: Float[Array, "taps *channels"],
    *,
    bias: Float[Array, "*channels"] | None = None,
    history: Float[Array, "batch taps-1 *channels"] | None = None,
    segment_ids: Int[Array, "batch seq"] | None = None,
    lengths: Int[Array, " batch"] | None = None,
    mesh: Mesh | None = None,
) -> tuple[Float[Array, "batch seq *channels"], Float[Array, "batch taps-1 *channels"]]:
    """`silu(bias + sum(weight[k] * x[t - (taps - 1) + k]))`, summed in float32.

    Args:
        history: The inputs before each row's first document, oldest first; zero by default.
        segment_ids: A token sees nothing before the last change of id.
        lengths: Each row's number of real tokens, which padding follows. The new history ends
            with the last of them.
        mesh: Shard the batch, the sequence and the first axis of the channels over this mesh.

    Returns:
        The output, and the history for the next call. Both have the type of `x`.
    """
    channels = " ".join(f"channels{axis or ''}" for axis in range(max(x.ndim - 2, 1)))
    check_shapes(
        x=(x, f"batch seq {channels}"),
        weight=(weight, f"taps {channels}"),
        bias=(bias, channels),
        segment_ids=(segment_ids, "batch seq"),
        lengths=(lengths, "batch"),
    )
    check_floating("x", x)
    batch, length, halo_size = *x.shape[:2], len(weight) - 1
    shape = (batch, halo_size, *x.shape[2:])
    if history is None:
        history = jnp.zeros(shape, x.dtype)
    elif history.shape != shape:
        raise InputError(f"history must be (batch, taps - 1, ...) = {shape}, not {history.shape}")
    rows, seq, width = shard_axes(mesh, batch=batch, seq=length, channels=x.shape[2])
    if length // shard_count(mesh, seq) < halo_size:
        seq = None  # The halo would span several shards, and so short a sequence is cheap whole.

    def on_shard(
        x: Array, weight: Array, bias: Array | None, history: Array, lookback: Array, lengths: Array
    ) -> tuple[Array, Array]:
        if seq and halo_size:
            to_next = [(shard, shard + 1) for shard in range(jax.lax.axis_size(seq) - 1)]
            halo = jax.lax.ppermute(x[:, -halo_size:], seq, to_next)
            history = jnp.where(jax.lax.axis_index(seq) == 0, history, halo)
        window = jnp.concatenate([history, x], axis=1)
        y = _convolve(window, weight, bias, lookback, target_platform(mesh))
        if not (seq and halo_size):
            return y, _history(window, lookback, lengths, halo_size)
        shard, size = jax.lax.axis_index(seq), x.shape[1]
        ends = jnp.full(len(x), length) if lengths is None else lengths
        last = _history(window, lookback, jnp.clip(ends - shard * size, 0, size), halo_size)
        return y, jax.lax.psum(_masked(jnp.maximum(ends - 1, 0) // size == shard, last), seq)

    token_spec, history_spec = P(rows, seq, width), P(rows, None, width)
    specs = (token_spec, P(None, width), P(width), history_spec, P(rows, seq), P(rows))
    return on_shards(on_shard, mesh, specs, (token_spec, history_spec))(
        x, weight, bias, history.astype(x.dtype), _lookback(segment_ids, halo_size), lengths
    )


def _lookback(segment_ids: Array | None, halo_size: int) -> Array | None:
    """How many of the `halo_size` inputs before each token belong to its document."""
    if segment_ids is None or segment_ids.shape[1] == 1:
        return None
    length = segment_ids.shape[1]
    earlier = jnp.pad(segment_ids, ((0, 0), (halo_size, 0)), mode="edge")
    lookback = jnp.full(segment_ids.shape, halo_size)
    for start in range(halo_size):
        lookback = jnp.where(
            earlier[:, start : start + length] == segment_ids, lookback, halo_size - start - 1
        )
    return lookback


def _masked(mask: Array, x: Array) -> Array:
    return jnp.where(jnp.expand_dims(mask, range(mask.ndim, x.ndim)), x, 0)


# Else the gradient would keep a float32 copy of the input for every tap.
@functools.partial(jax.checkpoint, static_argnums=4)
def _convolve(
    window: Array, weight: Array, bias: Array | None, lookback: Array | None, platform: str
) -> Array:
    halo_size = len(weight) - 1
    length = window.shape[1] - halo_size
    weight = weight if bias is None else jnp.concatenate([weight, bias[None]])
    weight = weight.astype(jnp.float32)
    weight = materialize(weight, platform) if length > 1 else weight
    total = jnp.float32(0) if bias is None else weight[-1]
    for tap in range(halo_size + 1):
        seen = window[:, tap : tap + length].astype(jnp.float32)
        if lookback is not None and tap < halo_size:
            seen = _masked(lookback >= halo_size - tap, seen)
        total = total + scale_channels(seen, weight[tap], platform)
    return jax.nn.silu(materialize_gradient(total, platform)).astype(window.dtype)


def _history(window: Array, lookback: Array | None, lengths: Array | None, halo_size: int) -> Array:
    """The last `halo_size` real inputs, with zeros for those of earlier documents."""
    length = window.shape[1] - halo_size
    if lengths is None:
        last = window[:, length:]
    else:
        last = jax.vmap(lambda row, end: jax.lax.dynamic_slice_in_dim(row, end, halo_size))(
            window, lengths
        )
    if lookback is None:
        return last
    if lengths is None:
        last_lookback = lookback[:, -1]
    else:  # An empty row reads the first token's lookback, which is always the full halo.
        last_lookback = lookback[jnp.arange(len(lookback)), jnp.maximum(lengths - 1, 0)]
    return _masked(last_lookback[:, None] >= jnp.arange(halo_size)[::-1], last)
