"""The kernel that `ops.families.latent` calls."""

import torch

from tests.torch_bridge.npu.references import HALVES, one_type


def npu_fused_infer_attention_score_v2(
    query,
    key,
    value,
    *,
    query_rope,
    key_rope,
    actual_seq_kvlen,
    block_table,
    block_size,
    num_query_heads=1,
    num_key_value_heads=0,
    softmax_scale=1.0,
    input_layout="BSH",
):
    """Only its form for latent attention, which needs pages and takes no mask."""
    one_type(query, key, value, query_rope, key_rope, among=HALVES)
    assert all(x.is_contiguous() for x in (query, key, value, query_rope, key_rope, block_table))
    batch, heads = len(query), num_query_heads
    assert (input_layout, num_key_value_heads or heads) == ("BSND", 1)
    assert heads in (1, 2, 4, 8, 16, 32, 64, 128)
    assert (query.shape, query_rope.shape) == ((batch, 1, heads, 512), (batch, 1, heads, 64))
    assert block_size in (16, 128)
    assert key.shape == value.shape == (len(key), block_size, 512)
    assert key_rope.shape == (len(key), block_size, 64)
    assert (block_table.dtype, len(block_table)) == (torch.int32, batch)
    assert max(actual_seq_kvlen) <= min(block_table.shape[1] * block_size, 262144)
    outputs = []
    for q, q_rope, pages, length in zip(
        query, query_rope, block_table, actual_seq_kvlen, strict=True
    ):
        k, k_rope, v = (
            x[pages.long()].flatten(0, 1)[:length].double() for x in (key, key_rope, value)
        )
        scores = q.double() @ k.T + q_rope.double() @ k_rope.T
        outputs.append((softmax_scale * scores).softmax(-1) @ v)
    return torch.stack(outputs).to(query.dtype), torch.zeros(0)
