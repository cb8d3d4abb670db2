"""The kernels that `ops.families.routing` calls."""

import torch

from tests.torch_bridge.npu.references import one_type


def npu_moe_gating_top_k_softmax(x, finished=None, k=1):
    one_type(x)
    assert finished is None
    assert x.ndim in (2, 3)
    assert 0 < k <= min(x.shape[-1], 1024)
    weights, chosen = x.double().softmax(-1).topk(k)
    rows = torch.arange(chosen.numel()).view(k, -1).T.reshape(chosen.shape)
    return weights.to(x.dtype), chosen.int(), rows.int()
