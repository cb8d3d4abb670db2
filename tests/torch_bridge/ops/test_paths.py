"""The predicates, the switches and the report."""

import dataclasses

import pytest
import torch

from jaxmodel.support.errors import InputError
from tests.helpers import assert_close
from tests.torch_bridge.npu.models import A2
from torch_bridge.ops import Operators, backends
from torch_bridge.ops.paths import why_not_fused
from torch_bridge.ops.table import FUSABLE
from torch_bridge.switches import PLAIN_VARIABLE


def blank(*shape, dtype=torch.bfloat16):
    """A tensor with no values, so a predicate that read one would fail."""
    return torch.empty(shape, dtype=dtype, device="meta")


def rotary(batch=2, heads=3, width=8, rows=1, interleaved=False):
    table = blank(rows, 5, width // 2)
    return "rotary", blank(batch, 5, heads, width), table, table, interleaved


def attention(operator, batch=1, heads=4, kv_heads=2, width=16, slots=9, dtype=torch.bfloat16):
    cache = blank(batch, slots, kv_heads, width, dtype=dtype)
    q = blank(batch, 1, heads, width, dtype=dtype)
    return f"{operator}_attention", q, cache, cache, 1.0, slots, None


def matmul(experts=2, inputs=3, outputs=4, rows=5):
    weights, counts = blank(experts, inputs, outputs), blank(experts, dtype=torch.int64)
    return "grouped_matmul", blank(rows, inputs), weights, counts


def permute(tokens=3, k=2, dtype=torch.bfloat16):
    return "permute", blank(tokens, 4, dtype=dtype), blank(tokens, k, dtype=torch.int64)


def norm(*shape, dtype=torch.bfloat16):
    return "rms_norm", blank(*shape, dtype=dtype), blank(shape[-1]), 1e-5


def add_norm(dtype):
    return "add_rms_norm", blank(2, 4), blank(2, 4, dtype=dtype), blank(4), 1e-5


EDGES = [
    (norm(2, 4), norm(4), "one axis"),
    (norm(*[2] * 8), norm(*[2] * 9), "8 axes"),
    (norm(2, 4, dtype=torch.float32), norm(2, 4, dtype=torch.float64), "float32"),
    (add_norm(torch.bfloat16), add_norm(torch.float32), "residual"),
    (rotary(width=894), rotary(width=896), "896"),
    (rotary(batch=999), rotary(batch=1000), "1000"),
    (rotary(333, interleaved=True), rotary(250, 4, interleaved=True), "batch times heads"),
    (rotary(rows=2), rotary(rows=2, interleaved=True), "each row"),
    (attention("prefill", heads=256), attention("prefill", heads=258), "256"),
    (attention("prefill", width=768), attention("prefill", width=769), "768"),
    (attention("prefill", slots=10**6), attention("prefill", slots=10**6 + 1), "million"),
    (attention("decode"), attention("decode", dtype=torch.float32), "bfloat16"),
    (attention("decode", heads=128), attention("decode", heads=130), "64"),
    (attention("decode", width=512), attention("decode", width=528), "512"),
    (attention("decode", width=32), attention("decode", width=24), "multiple of 16"),
    (attention("decode", slots=2**18), attention("decode", slots=2**18 + 1), "262144"),
    (attention("decode", batch=2**16), attention("decode", batch=2**16 + 1), "65536"),
    (("gating", blank(2, 2000), 1024), ("gating", blank(2, 2000), 1025), "1024"),
    (permute(k=512), permute(k=513), "512"),
    (permute(2**24 - 2, 1), permute(2**24 - 1, 1), "16777215"),
    (matmul(experts=2), matmul(experts=1), "from 2"),
    (matmul(experts=1024), matmul(experts=1025), "1024"),
    (matmul(outputs=65535), matmul(outputs=65536), "65536"),
    (matmul(rows=1), matmul(rows=0), "empty"),
]


@pytest.mark.parametrize(("inside", "outside", "reason"), EDGES)
def test_a_call_is_fused_up_to_each_documented_limit(inside, outside, reason, ascend):
    assert why_not_fused(FUSABLE[inside[0]], *inside[1:]) is None
    assert reason in why_not_fused(FUSABLE[outside[0]], *outside[1:])


@pytest.mark.parametrize(
    ("changes", "call", "reason"),
    [
        ({"soc": 253}, permute(), None),
        ({"soc": 202}, permute(), "not an A2 or A3"),
        ({"soc": 260}, permute(), "not an A2 or A3"),
        ({"version": (2, 7, 1)}, permute(), None),
        ({"version": (2, 7, 1)}, permute(dtype=torch.float16), "only bfloat16"),
        ({"version": (2, 6, 0)}, permute(), "older than 2.7.1"),
        ({"kernels": frozenset()}, permute(), "has no npu_moe_token_permute"),
    ],
)
def test_chip_and_version_decide_too(changes, call, reason, monkeypatch):
    monkeypatch.setattr(backends, "find_ascend", lambda _: dataclasses.replace(A2, **changes))
    found = why_not_fused(FUSABLE[call[0]], *call[1:])
    assert found is None if reason is None else reason in found


def test_the_report_counts_each_path_and_says_why(ascend, monkeypatch):
    monkeypatch.setenv(PLAIN_VARIABLE, "gelu, rotary")
    ops, x = Operators(plain=["swiglu"]), torch.ones(2, 4)
    ops.gelu(x)
    ops.swiglu(x, x)
    for value in (x, x, x[0]):
        ops.rms_norm(value, x[0], 1e-5)
    assert [" ".join(line.split()) for line in ops.report().splitlines()] == [
        "rms_norm 2 calls fused: npu_rms_norm",
        "rms_norm 1 calls plain: the input has one axis",
        "swiglu 1 calls plain: switched off",
        "gelu 1 calls plain: switched off",
    ]


def test_off_an_npu_everything_is_plain():
    ops = Operators()
    ops.gelu(torch.ones(2))
    assert ops.paths() == [("gelu", False, "the device is not an NPU", 1)]


def test_a_misspelt_switch_is_refused(monkeypatch):
    with pytest.raises(InputError, match="did you mean 'rotary'"):
        Operators(plain="gelu,rotery")
    monkeypatch.setenv(PLAIN_VARIABLE, "1")
    with pytest.raises(InputError, match=f"{PLAIN_VARIABLE}: '1' is not an operator"):
        Operators()


@pytest.mark.parametrize(
    "halves",
    [
        lambda x: x.chunk(2, -1),
        lambda x: x.chunk(2, -1)[::-1],
        lambda x: x[1:].chunk(3, -1)[1:],
        lambda x: x.mT.chunk(2, -1),
        lambda x: (x[..., :6], x.clone()[..., 6:]),
    ],
)
def test_swiglu_joins_any_two_tensors(halves, ascend):
    gate, up = halves(torch.randn(3, 4, 12))
    assert_close(FUSABLE["swiglu"].fused(gate, up), gate * gate.sigmoid() * up)
