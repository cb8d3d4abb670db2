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


def npu_moe_gating_top_k(
    x, k, *, bias=None, k_group=1, group_count=1, group_select_mode=0, norm_type=0
):
    one_type(x, *([] if bias is None else [bias]))
    (tokens, experts), size = x.shape, x.shape[1] // group_count
    assert experts % group_count == 0
    assert size > 2
    assert -(-size // 32) * 32 * group_count <= 2048
    assert 1 <= k_group <= group_count
    assert 1 <= k <= size * k_group
    assert bias is None or bias.shape == (experts,)
    scores = {0: x.double().softmax(-1), 1: x.double().sigmoid()}[norm_type]
    chosen, best = [], {0: 1, 1: 2}[group_select_mode]
    for row in (scores if bias is None else scores + bias).tolist():
        groups = [range(first, first + size) for first in range(0, experts, size)]
        groups.sort(key=lambda group: -sum(sorted(row[group.start : group.stop])[-best:]))
        within = [expert for group in groups[:k_group] for expert in group]
        chosen.append(sorted(within, key=lambda expert: (-row[expert], -expert))[:k])
    # The manuals leave open whether the gates hold the bias, so nothing may depend on them.
    gates = x.new_full((tokens, k), torch.nan)
    return gates, torch.tensor(chosen, dtype=torch.int32), scores.float()
