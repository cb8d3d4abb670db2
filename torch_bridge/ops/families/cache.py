"""Writes into a KV cache.

On an NPU, `scatter_` along any axis but the last transposes its whole target and back.
"""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from torch_bridge.ops.limits import Version, first_broken
from torch_bridge.ops.operator import Operator
from torch_bridge.ops.paths import Dispatcher


class CacheOperators(Dispatcher):
    def write_cache(
        self,
        cache: Float[Tensor, "slots heads width"],
        slots: Int[Tensor, " count"],
        new: Float[Tensor, "count heads width"],
    ) -> Float[Tensor, "slots heads width"]:
        """`cache[slots] = new`, in place. A slot that is named twice gets unspecified values."""
        return self._run(WRITE_CACHE, cache, slots, new)


def _plain_write_cache(cache: Tensor, slots: Tensor, new: Tensor) -> Tensor:
    return cache.index_copy_(0, slots, new)


def _fused_write_cache(cache: Tensor, slots: Tensor, new: Tensor) -> Tensor:
    return torch.ops.npu.npu_scatter_nd_update_(cache, slots.unsqueeze(1), new)


def _write_cache_limits(version: Version, cache: Tensor, slots: Tensor, new: Tensor) -> str | None:
    return first_broken((cache.dtype == new.dtype, "the cache has another type than its new rows"))


WRITE_CACHE = Operator(
    "write_cache", _plain_write_cache, _fused_write_cache, _write_cache_limits, writes=(0,)
)
