"""The plain operators against upstream's tensors, and against token-by-token float64 code."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import assert_close, upstream
from torch_bridge.ops import Operators, attention, experts, top_k
from torch_bridge.selfcheck.samples.attention import visible_keys

CASES, TENSORS = upstream("mamba2")[0]["cases"], upstream("mamba2")[1]
RENAMED = {"initial_states": "initial_state", "seq_idx": "segment_ids", "x_t": "x"}
ops = Operators()
seeds = st.integers(0, 2**16)


def cases(kind):
    return [name for name, case in CASES.items() if case["kind"] == kind]


def golden(name):
    case = CASES[name]
    inputs = {key.partition(".")[2]: torch.tensor(TENSORS[key]) for key in case["inputs"]}
    inputs = {RENAMED.get(key, key): value for key, value in inputs.items()}
    if "A" in inputs:
        inputs["A_log"] = (-inputs.pop("A")).log()
    return inputs, case["params"], [TENSORS[key] for key in case["outputs"]]


def gated(function, *args, z=None, **options):
    """Mamba2 gates in its norm, so its operators leave that to the caller."""
    y, state = function(*args, **options)
    return y if z is None else y * F.silu(z), state


def stepped(step):
    """A step that leaves its state alone, and returns the new one."""

    def run(x, dt, A_log, B, C, state, **options):
        state = state.clone()
        return step(x, dt, A_log, B, C, state, **options), state

    return run


def all_close(got, want, tolerance=1e-4):
    for ours, theirs in zip(got, want, strict=True):
        assert_close(ours.detach(), torch.as_tensor(theirs).detach(), tolerance)


@pytest.mark.parametrize("chunk_size", [None, 1, 7])
@pytest.mark.parametrize("name", cases("scan"))
def test_scan_matches_upstream(name, chunk_size):
    inputs, params, want = golden(name)
    low, high = params["dt_limit"]
    options = {"dt_softplus": params["dt_softplus"], "dt_limit": (low, high or math.inf)}
    all_close(
        gated(ops.mamba2_scan, inputs.pop("x"), **inputs, **options, chunk_size=chunk_size), want
    )


@pytest.mark.parametrize("name", cases("step"))
def test_step_matches_upstream(name):
    inputs, params, want = golden(name)
    all_close(gated(stepped(ops.mamba2_step), **inputs, **params), want)


@pytest.mark.parametrize("path", ["plain", "fused"])
@pytest.mark.parametrize("name", cases("norm"))
def test_gated_norm_matches_upstream(name, path, request):
    if path == "fused":
        request.getfixturevalue("ascend")
    inputs, params, want = golden(name)
    table = Operators()
    got = table.gated_rms_norm(inputs["input"], inputs.get("z"), inputs["weight"], **params)
    all_close([got], want)
    assert [found.operator for found in table.paths() if found.fused] == ["rms_norm"] * (
        path == "fused"
    )


def random_layout(length):
    """Padding anywhere, and documents that open only on real tokens after the first."""
    mask = torch.rand(2, length) < 0.7
    opens = (torch.rand(2, length) < 0.25) & mask & (mask.cumsum(1) > 1)
    return mask, opens, 3 + opens.cumsum(1)


def token_by_token(advance, state, mask, opens):
    """Every real token's output, and the last states. `advance(row, t, state)` gives both."""
    outputs, finals = [], []
    for row, current in enumerate(state.double()):
        for t in mask[row].nonzero().flatten():
            y, current = advance(row, t, current * ~opens[row, t])
            outputs.append(y.flatten())
        finals.append(current)
    return torch.cat([*outputs, torch.stack(finals).flatten()])


def assert_same_function(got, want, inputs):
    """Equal values, and equal gradients of a random projection."""
    all_close([got], [want])
    probe = torch.randn(want.shape)
    gradients = (
        torch.autograd.grad((y * probe).sum(), inputs, materialize_grads=True) for y in (got, want)
    )
    all_close(*([torch.cat([part.flatten() for part in side])] for side in gradients))


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


@settings(max_examples=20)
@given(seeds, st.integers(1, 13), st.integers(1, 6), st.sampled_from(["mamba1", "mamba2"]))
def test_scans_skip_padding_and_restart_documents(seed, length, chunk_size, kind):
    torch.manual_seed(seed)
    mask, opens, ids = random_layout(length)
    lanes, rates, groups = ((6, 3), (6,), (2,)) if kind == "mamba2" else ((6,), (6, 5), ())
    inputs = leaves(*[(2, length, *lanes)] * 2, (2, length, 6), *[(2, length, *groups, 5)] * 2)
    inputs += leaves(rates, lanes, (6,), (2, *lanes, 5))
    x, z, dt, B, C, A_log, D, bias, state = inputs

    def advance(row, t, current):
        step, A = F.softplus(dt[row, t].double() + bias), -A_log.double().exp()
        into, out = B[row, t], C[row, t]
        if kind == "mamba2":
            step, A = step[:, None], A[:, None, None]
            into, out = (part.repeat_interleave(3, 0)[:, None] for part in (into, out))
        current = (step[..., None] * A).exp() * current + (step * x[row, t])[..., None] * into
        return ((current * out).sum(-1) + D * x[row, t]) * F.silu(z[row, t]), current

    options = {"D": D, "dt_bias": bias, "dt_softplus": True}
    layout = {"mask": mask, "segment_ids": ids, "chunk_size": chunk_size}
    scan, step = (getattr(ops, f"{kind}_{form}") for form in ("scan", "step"))
    step = stepped(step)
    if kind == "mamba2":
        scan, step = functools.partial(gated, scan), functools.partial(gated, step)
    y, final = scan(x, dt, A_log, B, C, z=z, initial_state=state, **layout, **options)
    got = torch.cat([y[mask].flatten(), final.flatten()])
    assert_same_function(got, token_by_token(advance, state, mask, opens), inputs)

    first = (x[:, 0], dt[:, 0], A_log, B[:, 0], C[:, 0])
    y, final = step(*first, state=state, z=z[:, 0], **options)
    got = torch.cat([y.flatten(), final.flatten()])
    assert_same_function(
        got, token_by_token(advance, state, torch.ones_like(mask[:, :1]), opens), inputs
    )


def test_a_scan_longer_than_one_run_of_chunks():
    torch.manual_seed(0)
    length, opens = 700, torch.zeros(2, 700, dtype=torch.bool)
    opens[0, [64, 512]] = opens[1, [511, 641]] = True
    x, B, C = torch.randn(2, length, 8, 5), *torch.randn(2, 2, length, 1, 3)
    dt, A, state = 0.02 * torch.rand(2, length, 8), -torch.rand(8), torch.randn(2, 8, 5, 3)

    def advance(row, t, current):
        step = dt[row, t, :, None, None].double()
        current = (step * A[:, None, None]).exp() * current
        current = current + step * x[row, t, ..., None] * B[row, t]
        return (current * C[row, t]).sum(-1), current

    y, final = ops.mamba2_scan(
        x, dt, (-A).log(), B, C, initial_state=state, segment_ids=opens.cumsum(1)
    )
    want = token_by_token(advance, state, torch.ones_like(opens), opens)
    all_close([torch.cat([y.flatten(), final.flatten()])], [want])


def test_strong_decay_has_finite_gradients():
    x, B, C = leaves((1, 40, 2, 3), (1, 40, 1, 4), (1, 40, 1, 4))
    dt = torch.full((1, 40, 2), 50.0, requires_grad=True)
    y, _ = ops.mamba2_scan(x, dt, torch.tensor([16.0, 1.0]).log(), B, C)
    assert all(part.isfinite().all() for part in torch.autograd.grad(y.sum(), (x, dt, B, C)))


@settings(max_examples=25)
@given(seeds, st.integers(1, 9), st.integers(1, 5))
def test_conv_skips_padding_and_restarts_documents(seed, length, taps):
    torch.manual_seed(seed)
    lengths = torch.tensor([length, seed % (length + 1)])
    mask = torch.arange(length) < lengths[:, None]
    opens = (torch.rand(2, length) < 0.25) & mask & (mask.cumsum(1) > 1)
    ids = opens.cumsum(1)
    x, weight, bias, state = inputs = leaves((2, length, 3), (taps, 3), (3,), (2, taps - 1, 3))

    def advance(row, t, past):
        window = torch.cat([past, x[row, t, None]])
        return F.silu((window * weight).sum(0) + bias), window[1:]

    y, final = ops.causal_conv(x, weight, bias, state=state, lengths=lengths, segment_ids=ids)
    got = torch.cat([y[mask].flatten(), final.flatten()])
    assert_same_function(got, token_by_token(advance, state, mask, opens), inputs)


@pytest.mark.parametrize("function", [attention.attention, attention.matmul_attention])
@settings(max_examples=20)
@given(seed=seeds, queries=st.integers(1, 5), past=st.integers(0, 4), simple=st.booleans())
def test_attention_sees_only_its_own_document(function, seed, queries, past, simple):
    torch.manual_seed(seed)
    length = past + queries
    mask, _, ids = random_layout(length)
    visible = None if simple else visible_keys(queries, mask, ids)
    q, k, v = torch.randn(2, queries, 6, 5), *torch.randn(2, 2, length + 2, 2, 5)
    got = function(q, k, v, 0.7, length, visible)
    assert got.isfinite().all()
    for row, t, head in torch.cartesian_prod(*map(torch.arange, q.shape[:3])).tolist():
        at = past + t
        if simple or mask[row, at]:
            seen = [s for s in range(at + 1) if simple or (mask & (ids == ids[row, at]))[row, s]]
            scores = 0.7 * k[row, seen, head // 3].double() @ q[row, t, head].double()
            assert_close(got[row, t, head], scores.softmax(0) @ v[row, seen, head // 3].double())


@pytest.mark.parametrize("matmul", [experts.grouped_matmul, experts.tiled_matmul])
@settings(max_examples=25)
@given(seed=seeds, tokens=st.integers(1, 19), count=st.integers(1, 7), k=st.integers(1, 3))
def test_expert_operators_compose_to_the_dense_mixture(matmul, seed, tokens, count, k):
    torch.manual_seed(seed)
    k = min(k, count)
    x, weights, logits = inputs = leaves((tokens, 4), (count, 4, 3), (tokens, count))
    skewed = logits + 2 * torch.randn(count)
    gates, chosen = ops.gating(skewed, k)
    rows, places = ops.permute(x, chosen)
    got = ops.unpermute(matmul(rows, weights, ops.count_rows(chosen, count)), places, gates)
    shares = skewed.double().softmax(-1)
    shares = shares * (shares >= shares.topk(k).values[:, -1:])
    want = torch.einsum("te,ti,eio->to", shares, x.double(), weights.double())
    assert_same_function(got, want, inputs)


def test_ties_go_to_the_lower_expert():
    assert top_k(torch.tensor([[1.0, 2.0] * 20]), 3).tolist() == [[1, 3, 5]]


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_multiplies_pairs_as_complex_numbers(interleaved):
    x, angles = torch.randn(2, 5, 3, 10), torch.randn(2, 5, 3)
    first, second = ([0, 2, 4], [1, 3, 5]) if interleaved else ([0, 1, 2], [3, 4, 5])
    turned = torch.complex(x[..., first], x[..., second]) * 1.3 * (1j * angles[:, :, None]).exp()
    want = x.clone()
    want[..., first], want[..., second] = turned.real, turned.imag
    got = ops.rotary(x, angles.cos(), angles.sin(), interleaved=interleaved, magnitude=1.3)
    assert_close(got, want)


def test_norms_survive_values_whose_squares_overflow_float16():
    x, scale = 3000 * torch.randn(3, 8).half(), torch.randn(8).half()
    want = F.rms_norm(x.double(), (8,), scale.double(), 1e-5)
    assert_close(ops.rms_norm(x, scale, 1e-5), want, 2**-10)
    normed, total = ops.add_rms_norm(x, x.float(), scale, 1e-5)
    assert (normed.dtype, total.dtype) == (torch.float16, torch.float32)
    assert_close(normed, want, 2**-10)
