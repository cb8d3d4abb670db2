"""The kernels that `ops.families.experts` calls."""

import torch

from tests.torch_bridge.npu.references import one_type


def npu_moe_token_permute(tokens, indices):
    one_type(tokens)
    assert indices.dtype in (torch.int32, torch.int64)
    assert tokens.ndim == indices.ndim == 2
    assert len(tokens) == len(indices)
    assert indices.shape[1] <= 512
    assert indices.numel() < 16777215
    flat = indices.flatten().tolist()
    order = torch.tensor(sorted(range(len(flat)), key=lambda choice: (flat[choice], -choice)))
    return tokens[order // indices.shape[1]], order.argsort().int()


def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs=None):
    one_type(permuted_tokens)
    assert sorted_indices.dtype == torch.int32
    assert permuted_tokens.ndim == 2
    assert sorted_indices.shape == (len(permuted_tokens),)
    assert len(sorted_indices) < 16777215
    rows = permuted_tokens[sorted_indices.long()]
    if probs is None:
        return rows
    one_type(permuted_tokens, probs)
    assert probs.shape[1] <= 512
    return (rows.double().view(*probs.shape, -1) * probs[..., None]).sum(1).to(rows.dtype)


def npu_grouped_matmul(
    x,
    weight,
    *,
    antiquant_scale=None,
    antiquant_offset=None,
    group_list=None,
    split_item=0,
    group_type=None,
    group_list_type=0,
):
    (rows,), (matrices,) = x, weight
    assert (split_item, group_type) == (2, 0)
    assert (rows.ndim, matrices.ndim) == (2, 3)
    assert rows.is_contiguous()
    assert matrices.is_contiguous() or matrices.mT.is_contiguous()
    assert rows.shape[1] == matrices.shape[1]
    assert max(matrices.shape[1:]) < 65536
    assert len(matrices) <= 1024
    assert (group_list.dtype, group_list.shape) == (torch.int64, (len(matrices),))
    assert group_list_type == 0 or (group_list_type == 1 and len(matrices) != 1)
    ends = (group_list.cumsum(0) if group_list_type else group_list).tolist()
    assert ends == sorted(ends), "the running totals decrease"
    assert ends[-1] <= len(rows), "the groups have more rows than there are"
    if matrices.dtype == torch.int8:
        (scale,), (offset,) = antiquant_scale, antiquant_offset
        one_type(rows, scale, offset)
        assert rows.dtype in (torch.float16, torch.bfloat16)
        assert scale.shape == offset.shape == matrices.shape[::2]
        matrices = (matrices.double() + offset[:, None]) * scale[:, None]
    else:
        one_type(rows, matrices)
        assert antiquant_scale is antiquant_offset is None
    runs = zip([0, *ends], ends, matrices, strict=False)
    products = [rows[a:b].double() @ w.double() for a, b, w in runs]
    unwritten = torch.full((len(rows) - ends[-1], matrices.shape[2]), torch.nan)
    return [torch.cat([*products, unwritten]).to(rows.dtype)]
