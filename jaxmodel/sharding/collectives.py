"""The gathers and reduce-scatters around a matmul, for use inside `shard_map`.

Each one's gradient is the other. Left to the compiler, the sums would start as all-reduces, which
send twice the bytes, and which it does not always turn into reduce-scatters.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Shaped

from jaxmodel.config.mesh import RULES, Rules
from jaxmodel.sharding.axes import partition
from jaxmodel.sharding.shards import axis_names, shard_axes

Names = tuple[str, ...]


class TokenLayout(NamedTuple):
    """The mesh axes that shard the tokens of a (batch, seq, ...) array.

    Attributes:
        split: Those that shard the sequence between branches only. Inside a branch they shard the
            heads or the channels.
    """

    batch: Names
    seq: Names
    split: Names

    @classmethod
    def of(cls, mesh: Mesh | None, shape: Sequence[int]) -> "TokenLayout":
        axes = shard_axes(mesh, batch=shape[0], seq=shape[1], residual_seq=shape[1])
        batch, seq, residual = map(axis_names, axes)
        return cls(batch, seq, residual[len(seq) :])

    def residual(self) -> PartitionSpec:
        return PartitionSpec(self.batch or None, self.seq + self.split or None)

    def inner(self, *channels: Any) -> PartitionSpec:
        return PartitionSpec(self.batch or None, self.seq or None, *channels)

    def gather(self, x: Shaped[Array, "batch seq ..."]) -> Shaped[Array, "batch _ ..."]:
        """From the `residual` layout to the `inner` one."""
        return gather(x, self.split, 1)

    def scatter(self, x: Shaped[Array, "batch seq ..."], over: Names) -> Array:
        """The sum of the partial results along the mesh axes `over`, in the `residual` layout."""
        if self.split:
            return jax.lax.psum_scatter(x, over, scatter_dimension=1, tiled=True)
        return jax.lax.psum(x, over)


def gather(x: Shaped[Array, "..."], over: Any, axis: int) -> Shaped[Array, "..."]:
    """Join the shards of one axis that lie along the mesh axes `over`, if there are any."""
    return jax.lax.all_gather(x, over, axis=axis, tiled=True) if over else x


def weight_spec(mesh: Mesh | None, weight: Any, axes: Names, rules: Rules = RULES) -> Any:
    """How each array of a weight with these logical axes is sharded."""

    def of(own: Any, w: Array) -> PartitionSpec | None:
        return partition(mesh, own, w.shape, rules) if mesh else None

    return _map_with_axes(of, axes, weight)


def gather_weight(weight: Any, spec: Any, axes: Names) -> Any:
    """A weight that is whole along its "embed" axis, which `fsdp` shards."""

    def whole(own: Any, w: Array, spec: PartitionSpec | None) -> Array:
        if "embed" not in own or spec is None:
            return w
        return gather(w, spec[own.index("embed")], own.index("embed"))

    return _map_with_axes(whole, axes, weight, spec)


def _map_with_axes(function: Callable, axes: Names, weight: Any, *others: Any) -> Any:
    """A weight's arrays have its axes, unless it says otherwise in `array_axes`."""
    each = weight.array_axes(axes) if hasattr(weight, "array_axes") else itertools.repeat(axes)
    own = iter(each)
    return jax.tree.map(lambda *arrays: function(next(own), *arrays), weight, *others)
