"""Calls of the kernels as the layers of published models make them, on tensors with no values."""

import functools

import torch

from torch_bridge.ops.table import FUSABLE

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16


def blank(*shape, dtype=F32):
    return torch.empty(shape, dtype=dtype, device="meta")


def layout(packed, state):
    tokens = {
        "mask": blank(2, 99, dtype=torch.bool),
        "segment_ids": blank(2, 99, dtype=torch.int32),
    }
    return tokens | {"initial_state": state} if packed else {}


def conv_and_norm(dtype, packed, channels, inner, taps=4, group_size=None, norm_first=False):
    whole, weights = (
        blank(2, 99, channels + inner + 24, dtype=dtype),
        blank(taps, channels, dtype=dtype),
    )
    x, z, state = (
        whole[..., :channels],
        whole[..., -inner:],
        blank(2, taps - 1, channels, dtype=dtype),
    )
    tokens = {
        "lengths": blank(2, dtype=torch.int64),
        "segment_ids": blank(2, 99, dtype=torch.int32),
    }
    yield "causal_conv", (x, weights, weights[0]), tokens | {"state": state} if packed else {}
    yield "conv_step", (x[:, :1], weights, weights[0], state, F32), {}
    if group_size:
        y, scale = blank(2, 99, inner, dtype=dtype if packed else F32), blank(inner, dtype=dtype)
        yield "gated_rms_norm", (y, z, scale, 1e-5, group_size, norm_first), {}


def mamba2(heads, width, groups, size, dtype, packed, taps=4):
    inner, state = heads * width, blank(2, heads, width, size)
    widths = [inner, groups * size, groups * size]
    yield from conv_and_norm(dtype, packed, sum(widths), inner, taps, inner // groups)
    options = {"D": blank(heads), "dt_bias": blank(heads), "dt_softplus": True}
    for name, tokens, kind in (("scan", (2, 99), dtype), ("step", (2,), F32)):
        x, B, C = blank(*tokens, sum(widths), dtype=kind).split(widths, -1)
        dt = blank(*tokens, inner + sum(widths) + heads, dtype=dtype)[..., :heads]
        B, C = (part.unflatten(-1, (groups, size)) for part in (B, C))
        args = x.unflatten(-1, (heads, width)), dt, blank(heads), B, C
        if name == "scan":
            yield "mamba2_scan", args, options | layout(packed, state)
        else:
            yield "mamba2_step", (*args, state), options


def mamba1(channels, size, dtype, packed):
    yield from conv_and_norm(dtype, packed, channels, channels)
    x, B = blank(2, 99, channels, dtype=dtype), blank(2, 99, 2 * size + 48, dtype=dtype)[..., :size]
    options = {"D": blank(channels), "dt_bias": blank(channels), "dt_softplus": True}
    A_log, state = blank(channels, size), blank(2, channels, size)
    yield "mamba1_scan", (x, x, A_log, B, B), options | {"z": x} | layout(packed, state)
    x, B = x[:, 0], B[:, 0]
    yield "mamba1_step", (x, x, A_log, B, B, state), options | {"z": x}


def delta(heads, key_heads, size, width, dtype, packed):
    channels = 2 * key_heads * size + heads * width
    yield from conv_and_norm(dtype, packed, channels, heads * width, 4, width, True)
    k, rates = blank(2, key_heads, size), blank(2, heads)
    yield (
        "delta_step",
        (k, k, blank(2, heads, width), rates, rates, blank(2, heads, size, width)),
        {},
    )


MODELS = {
    "mamba2-130m": functools.partial(mamba2, 24, 64, 1, 128),
    "mamba2-2.7b": functools.partial(mamba2, 80, 64, 1, 128),
    "Nemotron-H-8B": functools.partial(mamba2, 128, 64, 8, 128),
    "Nemotron-Nano-9B": functools.partial(mamba2, 128, 80, 8, 128),
    "Zamba2-7B": functools.partial(mamba2, 112, 64, 2, 64),
    "Falcon-H1-34B": functools.partial(mamba2, 32, 128, 2, 256),
    "odd sizes and 8 taps": functools.partial(mamba2, 6, 20, 3, 5, taps=8),
    "mamba-2.8b": functools.partial(mamba1, 5120, 16),
    "Mamba-1 with the widest state": functools.partial(mamba1, 1000, 128),
    "Qwen3-Next": functools.partial(delta, 32, 16, 128, 128),
    "the widest delta rule": functools.partial(delta, 6, 3, 256, 192),
}
FEW = (
    ("mamba2-2.7b", BF16, False),
    ("Nemotron-H-8B", F32, True),
    ("Falcon-H1-34B", BF16, True),
    ("mamba-2.8b", BF16, True),
    ("Qwen3-Next", F16, True),
)


def calls(everything):
    """An operator's name, a label, and a call of its kernel."""
    cases = [(m, t, packed) for m in MODELS for t in (F32, BF16, F16) for packed in (False, True)]
    for model, dtype, packed in cases if everything else FEW:
        for name, args, options in MODELS[model](dtype, packed):
            label = f"{model}, {dtype}{', packed' * packed}"
            yield name, label, functools.partial(FUSABLE[name].fused, *args, **options)
