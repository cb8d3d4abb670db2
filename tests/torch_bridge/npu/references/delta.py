"""The kernel that `ops.families.delta` calls."""

import torch

from tests.torch_bridge.npu.references import one_type


def npu_chunk_gated_delta_rule(
    query, key, value, *, beta, initial_state, actual_seq_lengths, scale, g
):
    """The manual also limits a row to 8 tokens, but its example has 100, and calls it prefill."""
    one_type(query, key, value, beta, initial_state, among=[torch.bfloat16])
    (tokens, key_heads, size), (_, heads, width) = key.shape, value.shape
    assert (g.dtype, actual_seq_lengths.dtype) == (torch.float32, torch.int32)
    assert query.shape == key.shape
    assert beta.shape == g.shape == (len(value), heads)
    assert initial_state.shape == (len(actual_seq_lengths), heads, width, size)
    assert actual_seq_lengths.sum() == tokens == len(value)
    assert heads <= 64
    assert heads % key_heads == 0
    assert size == width == 128
    query, key = (x.double().repeat_interleave(heads // key_heads, 1) for x in (query, key))
    outputs, finals = [], []
    rows = torch.arange(tokens).split(actual_seq_lengths.tolist())
    for row, state in zip(rows, initial_state.double(), strict=True):
        for t in row:
            state = state * g[t].double().exp()[:, None, None]
            write = beta[t, :, None] * (value[t] - (state @ key[t, :, :, None])[..., 0])
            state = state + write[:, :, None] * key[t, :, None]
            outputs.append(scale * (state @ query[t, :, :, None])[..., 0])
        finals.append(state)
    return torch.stack(outputs).bfloat16(), torch.stack(finals).bfloat16()
