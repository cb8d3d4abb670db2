"""torch_npu's kernels for the delta rule, latent attention and sigmoid routing, in whole models."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import assert_close, random_stored
from tests.torch_bridge.npu.models import LAYOUTS, SPECIAL, TOKENS, fused_operators, logits
from tests.torch_bridge.ops.test_fused import changed, plant, without
from tests.torch_bridge.ops.test_paths import blank
from torch_bridge import Model
from torch_bridge.ops import Operators, delta
from torch_bridge.ops.paths import why_not_fused
from torch_bridge.ops.routing import Groups
from torch_bridge.ops.table import FUSABLE

pytestmark = pytest.mark.usefixtures("ascend")

TOLERANCES = {"float32": 1e-4, "float16": 16 * 2**-10, "bfloat16": 4 * 2**-7}


def long_logits(model):
    """Two prefills on one cache, the first with padding, and a step."""
    tokens, cache = torch.tensor(TOKENS).repeat(1, 2), model.init_cache(3, 60)
    mask = torch.arange(28) < torch.tensor([[28], [9], [27]])
    with torch.no_grad():
        first = model(tokens, mask=mask, cache=cache).logits[mask]
        later = (model(part, cache=cache).logits for part in (tokens, tokens[:, :1]))
        return torch.cat([first, *(part.flatten(0, 1) for part in later)])


def compare(operator):
    """Only this operator differs between the two models."""
    config, dtype = SPECIAL[operator]
    fused, plain = (
        Model.from_stored(random_stored(config), device="cpu", dtype=dtype, plain=off)
        for off in ((), operator)
    )
    run = long_logits if operator == "delta_scan" else lambda m: logits(m, LAYOUTS["whole"])
    assert_close(run(fused), run(plain), TOLERANCES[dtype], "logits")
    assert fused_operators(fused) - fused_operators(plain) == {operator}


@pytest.mark.parametrize("operator", SPECIAL)
def test_the_kernel_gives_the_plain_logits(operator):
    compare(operator)


MISTAKES = {
    "a transposed state": ("delta_scan", changed(initial_state=lambda x: x.mT)),
    "a decay for its logarithm": ("delta_scan", changed(g=torch.exp)),
    "no scale": ("latent_attention", without("softmax_scale")),
    "whole pages": ("latent_attention", changed(actual_seq_kvlen=lambda n: [128] * len(n))),
    "another row's pages": ("latent_attention", changed(block_table=lambda x: x.flip(0))),
    "a softmax": ("sigmoid_top_k", without("norm_type")),
    "groups by their best": ("sigmoid_top_k", without("group_select_mode")),
    "no bias": ("sigmoid_top_k", without("bias")),
}


@pytest.mark.parametrize(("operator", "mistake"), MISTAKES.values(), ids=MISTAKES)
def test_a_planted_mistake_fails(operator, mistake, monkeypatch):
    plant(monkeypatch, operator, mistake)
    with pytest.raises(AssertionError, match="logits"):
        compare(operator)


@settings(max_examples=20)
@given(st.integers(0, 2**16), st.integers(1, 4), st.integers(3, 6), st.integers(1, 2))
def test_both_paths_choose_the_same_experts(seed, groups, size, ranked):
    torch.manual_seed(seed)
    kept, ops = seed % groups + 1, Operators()
    args = torch.randn(9, groups * size), torch.randn(groups * size) / 4, kept + 2
    args += (Groups(groups, kept, ranked),)
    assert torch.equal(ops.sigmoid_top_k(*args), Operators(plain="all").sigmoid_top_k(*args))
    assert ops.paths()[0].fused


def rule(tokens=16, heads=64, size=128, dtype=torch.bfloat16, **options):
    k, v = blank(1, tokens, 1, size, dtype=dtype), blank(1, tokens, heads, 128, dtype=dtype)
    return "delta_scan", (k, k, v, blank(1, tokens, heads), blank(1, tokens, heads)), options


def latent(heads=16, rank=512, visible=None, dtype=torch.float16):
    q, latents = blank(2, 1, heads, 576, dtype=dtype), blank(2, 9, 1, 576, dtype=dtype)
    return "latent_attention", (q, latents, rank, 1.0, visible), {}


def choice(experts, groups=None):
    return "sigmoid_top_k", (blank(2, experts), None, 2, groups), {}


@pytest.mark.parametrize(
    ("inside", "outside", "reason"),
    [
        (rule(), rule(tokens=15), "16 tokens"),
        (rule(), rule(heads=65), "64 heads"),
        (rule(), rule(size=64), "128 wide"),
        (rule(), rule(dtype=torch.float16), "bfloat16"),
        (rule(), rule(segment_ids=blank(1, 16, dtype=torch.int32)), "documents"),
        (latent(128), latent(96), "power of 2"),
        (latent(), latent(rank=544), "512 + 64"),
        (latent(), latent(visible=blank(2, 1, 9, dtype=torch.bool)), "mask"),
        (latent(), latent(dtype=torch.float32), "float16"),
        (choice(2048), choice(2049), "2048"),
        (choice(192, Groups(64, 2, 2)), choice(195, Groups(65, 2, 2)), "2048"),
        (choice(9, Groups(3, 2, 2)), choice(6, Groups(3, 2, 2)), "fewer than 3"),
        (choice(9, Groups(3, 2, 2)), choice(9, Groups(3, 2, 3)), "best 2"),
    ],
)
def test_a_call_is_fused_up_to_each_limit(inside, outside, reason):
    found = [why_not_fused(FUSABLE[name], *args, **kw) for name, args, kw in (inside, outside)]
    assert found[0] is None
    assert reason in found[1]


def test_a_bfloat16_state_would_never_forget():
    """Why torch_npu's own step is not used."""
    q = torch.ones(1, 1, 4)
    exact, rounded = torch.ones(2, 1, 1, 4, 4)
    for _ in range(1000):
        for state in (exact, rounded):
            delta.delta_step(q, q, q, torch.full((1, 1), -1e-3), torch.zeros(1, 1), state)
        rounded.copy_(rounded.bfloat16())
    assert_close(exact, torch.full_like(exact, torch.e**-1))
    assert (rounded == 1).all()
