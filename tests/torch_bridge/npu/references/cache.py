"""The kernel that `ops.families.cache` calls."""

import torch

from tests.torch_bridge.npu.references import one_type


def npu_scatter_nd_update_(target, indices, updates):
    one_type(target, updates)
    assert indices.dtype in (torch.int32, torch.int64)
    assert indices.shape == (len(updates), 1)
    assert updates.shape[1:] == target.shape[1:]
    places = indices[:, 0].tolist()
    assert 0 <= min(places) <= max(places) < len(target)
    for place, row in zip(places, updates, strict=True):
        target[place] = row if places.count(place) == 1 else row + 100  # A race has no winner.
    return target
