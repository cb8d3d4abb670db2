"""Each mixer operator as a float64 loop over tokens, and seeded calls to try it on."""

import math

import torch
import torch.nn.functional as F

from tests.helpers import assert_close

# In 16 bits only the result is rounded, by under an epsilon: the interpreter truncates bfloat16.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2**-7, torch.float16: 2**-10}


def sliced(*shape, dtype):
    """Random values in a slice of wider rows, as a layer's operands are. NaN lies around it."""
    *tokens, width = shape
    whole = torch.full((*tokens, width + 5), math.nan, dtype=dtype)
    return whole[..., 2:-3].normal_()


def layout(length, packed):
    """Padding anywhere, and documents that open on real tokens, some at the edge of a chunk."""
    mask, opens = torch.ones(2, length, dtype=torch.bool), torch.zeros(2, length, dtype=torch.bool)
    if not packed:
        return mask, opens, {}
    mask[1] = torch.rand(length) < 0.8
    opens[0, 63:66] = opens[0, 128:129] = True
    opens[1] = torch.rand(length) < 0.04
    opens &= mask & (mask.cumsum(1) > 1)
    return mask, opens, {"mask": mask, "segment_ids": 2**30 + 3 * opens.cumsum(1)}


def walk(advance, state, mask, opens):
    """The real tokens' outputs, and the last states."""
    outputs, finals = [], []
    for row, current in enumerate(state.double()):
        for t in mask[row].nonzero().flatten().tolist():
            y, current = advance(row, t, current * ~opens[row, t])
            outputs.append(y)
        finals.append(current)
    return torch.stack(outputs), torch.stack(finals)


def agree(got, want, dtype):
    assert got.dtype == dtype
    assert_close(got.double(), want, TOLERANCES[dtype])


def check_scan(scan, step, dtype, length, packed, lanes, size, groups=None, bare=False, rate=0.0):
    """`lanes` is (heads, width) for Mamba2, which has `groups`, and (channels,) for Mamba-1."""
    mask, opens, options = layout(length, packed)
    x = sliced(2, length, math.prod(lanes), dtype=dtype).unflatten(2, lanes)
    dt, z = (sliced(2, length, lanes[0], dtype=dtype) for _ in range(2))
    B, C = (sliced(2, length, (groups or 1) * size, dtype=dtype) for _ in range(2))
    A_log = rate + torch.randn(lanes[:1] if groups else (*lanes, size))
    state = torch.randn(2, *lanes, size) * packed
    options |= {"initial_state": state} if packed else {}
    D, bias, limit = (
        torch.randn(lanes if packed else lanes[:1]),
        torch.randn(lanes[0]) - 5,
        (0, math.inf),
    )
    shared = {"D": D, "dt_bias": bias, "dt_softplus": True}
    if bare:
        dt, shared = dt.abs() / 8, {}
    elif groups and packed:
        shared["dt_limit"] = limit = (0.002, 0.05)
    if groups:
        B, C = (part.unflatten(2, (groups, size)) for part in (B, C))
    gate = {} if groups or bare else {"z": z}

    def advance(row, t, current):
        size = dt[row, t].double() if bare else F.softplus(dt[row, t].double() + bias).clamp(*limit)
        A, into, out = -A_log.double().exp(), B[row, t].double(), C[row, t].double()
        if groups:
            size, A = size[:, None], A[:, None, None]
            into, out = (y.repeat_interleave(lanes[0] // groups, 0)[:, None] for y in (into, out))
        current = (size[..., None] * A).exp() * current + (size * x[row, t])[..., None] * into
        y = (current * out).sum(-1)
        if not bare:
            y = y + (D.view(len(D), -1) if groups else D) * x[row, t].double()
        return y * F.silu(z[row, t].double()) if gate else y, current

    y, final = scan(x, dt, A_log, B, C, **gate, **shared, **options)
    want, want_final = walk(advance, state, mask, opens)
    agree(y[mask], want, dtype)
    agree(final, want_final, torch.float32)

    state = torch.randn(state.shape)
    want, want_final = walk(advance, state, torch.ones_like(mask[:, :1]), opens)
    first = {name: value[:, 0] for name, value in gate.items()}
    agree(step(x[:, 0], dt[:, 0], A_log, B[:, 0], C[:, 0], state, **first, **shared), want, dtype)
    agree(state, want_final, torch.float32)


def check_conv(conv, step, dtype, length, packed, channels, taps, real=None):
    x, weight = sliced(2, length, channels, dtype=dtype), torch.randn(taps, channels).to(dtype)
    bias = torch.randn(channels).to(dtype) if packed else None
    state, lengths = torch.randn(2, taps - 1, channels).to(dtype), torch.tensor([length, length])
    lengths[1] = length if real is None else real
    mask = torch.arange(length) < lengths[:, None]
    opens = (torch.rand(2, length) < 0.3 * packed) & mask & (mask.cumsum(1) > 1)
    options = {"state": state, "lengths": lengths, "segment_ids": opens.cumsum(1)} if packed else {}

    def advance(row, t, past):
        window = torch.cat([past, x[row, t, None]])
        return F.silu((window * weight).sum(0) + (bias if packed else 0)), window[1:]

    y, final = conv(x, weight, bias, **options)
    want, want_final = walk(advance, state * packed, mask, opens)
    agree(y[mask], want, dtype)
    assert torch.equal(final.double(), want_final)

    want, want_final = walk(advance, state, torch.ones_like(mask[:, :1]), opens)
    agree(step(x[:, :1], weight, bias, state, torch.float32)[:, 0], want, torch.float32)
    assert torch.equal(state.double(), want_final)


def check_norm(norm, dtype, tokens, groups, size, norm_first, shared_scale):
    # Squares of these overflow float16.
    x, gate = (
        300 * sliced(2, tokens, groups * size, dtype=dtype),
        sliced(2, tokens, groups * size, dtype=dtype),
    )
    scale, eps = torch.randn(size if shared_scale else groups * size).to(dtype), 900.0
    gates = F.silu(gate.double())
    y = (x.double() if norm_first else x * gates).unflatten(2, (groups, size))
    y = (y / (y.square().mean(-1, keepdim=True) + eps).sqrt() * scale.view(-1, size)).flatten(2)
    for given in (x, x.float()):
        agree(
            norm(given, gate, scale, eps, size, norm_first), y * gates if norm_first else y, dtype
        )


def check_delta_step(step, dtype, heads, key_heads, size, width):
    q, k = (sliced(2, key_heads * size, dtype=dtype).unflatten(1, (-1, size)) for _ in range(2))
    v, state = (
        sliced(2, heads * width, dtype=dtype).unflatten(1, (-1, width)),
        torch.randn(2, heads, size, width),
    )
    log_decay, beta = -torch.rand(2, heads), torch.rand(2, heads)
    query, key = (y.double().repeat_interleave(heads // key_heads, 1) for y in (q, k))
    query, key = (y / (y.square().sum(-1, keepdim=True) + 1e-6).sqrt() for y in (query, key))
    want = state.double() * log_decay.double().exp()[..., None, None]
    missing = v - torch.einsum("bhkv,bhk->bhv", want, key)
    want = want + torch.einsum("bh,bhk,bhv->bhkv", beta.double(), key, missing)
    y = step(q, k, v, log_decay, beta, state)
    agree(y, torch.einsum("bhkv,bhk->bhv", want, query) / size**0.5, dtype)
    agree(state, want, torch.float32)


MAMBA2, MAMBA1, CONV = (
    ("mamba2_scan", "mamba2_step"),
    ("mamba1_scan", "mamba1_step"),
    ("causal_conv", "conv_step"),
)
CASES = {
    "mamba2, packed": (check_scan, MAMBA2, 150, True, (6, 20), 5, 3),
    "mamba2, two bands": (check_scan, MAMBA2, 70, False, (2, 80), 128, 1),
    "mamba2, whole chunks": (check_scan, MAMBA2, 128, True, (2, 16), 16, 2),
    "mamba2, one token": (check_scan, MAMBA2, 1, True, (4, 3), 7, 2),
    "mamba2, bare": (check_scan, MAMBA2, 9, False, (2, 3), 7, 1, True),
    "mamba2, strong decay": (check_scan, MAMBA2, 70, False, (2, 3), 7, 1, True, 9.0),
    "mamba1, packed": (check_scan, MAMBA1, 67, True, (11,), 5),
    "mamba1, two bands": (check_scan, MAMBA1, 5, False, (150,), 16),
    "mamba1, bare": (check_scan, MAMBA1, 3, False, (7,), 3, None, True),
    "conv, packed": (check_conv, CONV, 40, True, 7, 4, 21),
    "conv, bands": (check_conv, CONV, 6, False, 600, 3),
    "conv, shorter than its taps": (check_conv, CONV, 2, True, 5, 5, 1),
    "conv, an empty row": (check_conv, CONV, 3, True, 5, 2, 0),
    "norm, groups": (check_norm, ("gated_rms_norm",), 19, 3, 20, False, False),
    "norm, one scale for all groups": (check_norm, ("gated_rms_norm",), 3, 3, 16, True, True),
    "norm, wide": (check_norm, ("gated_rms_norm",), 1, 2, 2100, False, False),
    "norm, wide and first": (check_norm, ("gated_rms_norm",), 1, 1, 2100, True, False),
    "delta step": (check_delta_step, ("delta_step",), 6, 2, 5, 7),
    "delta step, bands": (check_delta_step, ("delta_step",), 2, 1, 128, 40),
}


def check(case, dtype, path):
    """`path` gives the function to try for an operator's name."""
    torch.manual_seed(0)
    function, names, *sizes = CASES[case]
    function(*map(path, names), dtype, *sizes)
