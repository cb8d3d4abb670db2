"""Whole models on the fused path, through torch_npu's real schemas to the reference kernels."""

import functools

import pytest
import torch

from tests.helpers import assert_close, random_stored
from tests.torch_bridge.npu.models import CONFIGS, HYBRID_FUSED, LAYOUTS, fused_operators, logits
from torch_bridge import Model
from torch_bridge.switches import KERNELS

pytestmark = pytest.mark.usefixtures("ascend")

# Both paths round to 16 bits, at different places, in each of some twenty operators.
TOLERANCES = {"float32": 1e-4, "float16": 16 * 2**-10}


def build(name, dtype, plain=()):
    stored = random_stored(CONFIGS[name])
    return Model.from_stored(stored, device="cpu", dtype=dtype, plain=plain)


@functools.cache
def plain_logits(name, dtype, layout):
    return logits(build(name, dtype, plain="all"), LAYOUTS[layout])


def compare(name, dtype, layout, plain=()):
    model = build(name, dtype, plain)
    got = logits(model, LAYOUTS[layout])
    assert_close(got, plain_logits(name, dtype, layout), TOLERANCES[dtype], "logits")
    return fused_operators(model)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", CONFIGS)
def test_the_fused_path_gives_the_plain_logits(name, dtype, layout):
    assert compare(name, dtype, layout) >= {"rms_norm"}


@pytest.mark.parametrize("off", [None, *sorted(HYBRID_FUSED)])
def test_every_operator_is_fused_unless_it_is_switched_off(off):
    assert compare("hybrid", "float16", "padded", off or ()) == HYBRID_FUSED - {off}


def test_gradients_take_the_plain_path():
    model = build("hybrid", "float32").requires_grad_()
    model(torch.arange(10).view(2, 5)).logits.square().sum().backward()
    assert all(weight.grad.abs().max() > 0 for weight in model.weights().values())
    reasons = {path.reason for path in model.ops.paths() if path.operator in HYBRID_FUSED}
    assert reasons == {"gradients are needed"}


def without(*names):
    return lambda options: {key: value for key, value in options.items() if key not in names}


def changed(**changes):
    """Each change maps an argument's value, where there is one, to the wrong one."""
    return lambda options: {
        key: changes[key](value) if key in changes and value is not None else value
        for key, value in options.items()
    }


def top_left(options):
    return options | {"sparse_mode": 2} if options["sparse_mode"] == 3 else options


MISTAKES = {
    "prefill mask polarity": ("prefill_attention", "padded", changed(atten_mask=torch.logical_not)),
    "causal mask polarity": ("prefill_attention", "whole", changed(atten_mask=torch.logical_not)),
    "decode mask polarity": ("decode_attention", "packed", changed(atten_mask=torch.logical_not)),
    "no prefill mask": ("prefill_attention", "whole", without("atten_mask")),
    "no decode mask": ("decode_attention", "padded", without("atten_mask")),
    "causal from the first key": ("prefill_attention", "whole", top_left),
    "no prefill scale": ("prefill_attention", "whole", without("scale")),
    "no decode scale": ("decode_attention", "whole", without("scale")),
    "no cache lengths": ("decode_attention", "whole", without("actual_seq_lengths_kv")),
    "no key head count": ("decode_attention", "whole", without("num_key_value_heads")),
    "totals for counts": ("grouped_matmul", "whole", changed(group_list=lambda x: x.cumsum(0))),
    "counts for totals": ("grouped_matmul", "whole", without("group_list_type")),
    "int32 counts": ("grouped_matmul", "whole", changed(group_list=torch.Tensor.int)),
    "gates in reverse": ("unpermute", "whole", changed(probs=lambda x: x.flip(1))),
    "the other pairing": ("rotary", "whole", changed(rotary_mode=lambda _: "interleave")),
}


def plant(monkeypatch, operator, mistake):
    kernel = getattr(torch.ops.npu, KERNELS[operator])
    monkeypatch.setattr(
        torch.ops.npu, KERNELS[operator], lambda *args, **options: kernel(*args, **mistake(options))
    )


@pytest.mark.parametrize(("operator", "layout", "mistake"), MISTAKES.values(), ids=MISTAKES)
def test_a_planted_mistake_fails(operator, layout, mistake, monkeypatch):
    plant(monkeypatch, operator, mistake)
    with pytest.raises(AssertionError):
        compare("hybrid", "float16", layout)


@pytest.mark.parametrize(
    ("name", "operator", "mistake"),
    [
        ("parallel", "rms_norm", without("epsilon")),
        ("parallel", "add_rms_norm", without("epsilon")),
        ("parallel", "gelu", without("approximate")),
    ],
)
def test_a_default_left_in_place_fails(name, operator, mistake, monkeypatch):
    plant(monkeypatch, operator, mistake)
    with pytest.raises(AssertionError, match="logits: off by"):
        compare(name, "float32", "whole")


def test_the_schema_refuses_a_misspelt_argument(monkeypatch):
    plant(monkeypatch, "prefill_attention", lambda options: options | {"pre_tokens": 8})
    with pytest.raises(RuntimeError, match="pre_tokens"):
        compare("hybrid", "float32", "whole")
