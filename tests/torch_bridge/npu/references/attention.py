"""The kernels that `ops.families.attention` calls."""

import functools
import math

import torch

from tests.torch_bridge.npu.references import HALVES, one_type


def attend(query, key, value, scale, hidden):
    """Layout BSND. A true entry of `hidden` takes no part."""
    assert key.shape == value.shape
    assert (len(query), query.shape[3]) == (len(key), key.shape[3])
    assert query.shape[2] <= 256
    assert query.shape[2] % key.shape[2] == 0
    assert not hidden.all(-1).any(), "a fully hidden row"
    copies = query.shape[2] // key.shape[2]
    key, value = (part.double().repeat_interleave(copies, 2) for part in (key, value))
    scores = scale * torch.einsum("bqnd,bknd->bnqk", query.double(), key)
    weights = scores.masked_fill(hidden, -math.inf).softmax(-1)
    return torch.einsum("bnqk,bknd->bqnd", weights, value).to(query.dtype).contiguous()


def npu_fusion_attention(
    query,
    key,
    value,
    head_num,
    input_layout,
    pse=None,
    padding_mask=None,
    atten_mask=None,
    scale=1.0,
    keep_prob=1.0,
    pre_tockens=2**31 - 1,
    next_tockens=2**31 - 1,
    inner_precise=0,
    prefix=None,
    actual_seq_qlen=None,
    actual_seq_kvlen=None,
    sparse_mode=0,
):
    one_type(query, key, value)
    assert pse is padding_mask is prefix is actual_seq_qlen is actual_seq_kvlen is None
    assert (input_layout, keep_prob, inner_precise) == ("BSND", 1, 0)
    batch, queries, heads, width = query.shape
    keys = key.shape[1]
    assert head_num == heads
    assert width <= 768
    assert max(queries, keys) <= 2**20
    ahead = torch.arange(keys) - torch.arange(queries)[:, None]
    if atten_mask is None:
        hidden = torch.zeros(queries, keys, dtype=torch.bool)  # Whatever sparse_mode says.
    elif sparse_mode in (0, 1):
        assert atten_mask.dtype in (torch.bool, torch.uint8)
        assert atten_mask.shape[-2:] == (queries, keys)
        assert atten_mask.shape[:-2] in ((), (1, 1), (batch, 1), (batch, heads))
        hidden = atten_mask.bool()
        outside = (ahead > next_tockens) | (-ahead > pre_tockens)
        assert sparse_mode == 1 or (hidden | ~outside).all(), "the band and the mask disagree"
    else:
        assert sparse_mode in (2, 3)
        assert atten_mask.dtype in (torch.bool, torch.uint8)
        assert torch.equal(atten_mask.bool(), fixed_mask()), "not the fixed causal mask"
        hidden = ahead > (0 if sparse_mode == 2 else keys - queries)
    statistics = torch.zeros(batch, heads, queries, 8)
    return attend(query, key, value, scale, hidden), statistics, statistics, torch.zeros(0), 0, 0, 0


@functools.cache
def fixed_mask():
    return torch.arange(2048) > torch.arange(2048)[:, None]


def npu_fused_infer_attention_score(
    query,
    key,
    value,
    *,
    atten_mask=None,
    actual_seq_lengths_kv=None,
    num_heads=1,
    scale=1.0,
    input_layout="BSH",
    num_key_value_heads=0,
):
    one_type(query, key, value, among=HALVES)
    assert all(part.is_contiguous() for part in (query, key, value))
    batch, queries, heads, width = query.shape
    slots, kv_heads = key.shape[1:3]
    assert (input_layout, queries) == ("BSND", 1)
    assert (num_heads, num_key_value_heads or num_heads) == (heads, kv_heads)
    assert batch <= 65536
    assert heads <= 64 * kv_heads
    assert width in range(16, 513, 16)
    assert slots <= 262144
    lengths = actual_seq_lengths_kv or [slots] * batch
    assert len(lengths) == batch
    assert max(lengths) <= slots
    hidden = torch.arange(slots) >= torch.tensor(lengths).view(batch, 1, 1, 1)
    if atten_mask is not None:
        assert atten_mask.dtype in (torch.bool, torch.int8, torch.uint8)
        assert atten_mask.shape == (batch, 1, 1, slots)
        assert atten_mask.is_contiguous()
        hidden = hidden | atten_mask.bool()
    return attend(query, key, value, scale, hidden), torch.zeros(0)
