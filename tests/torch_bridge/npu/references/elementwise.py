"""The kernels that `ops.families.elementwise` calls."""

import math

import torch

from tests.torch_bridge.npu.references import one_type


def npu_rms_norm(x, gamma, epsilon=1e-6):
    one_type(x, gamma)
    assert 2 <= x.ndim <= 8
    assert gamma.shape == x.shape[-gamma.ndim :]
    mean = x.double().square().mean(tuple(range(-gamma.ndim, 0)), keepdim=True)
    rstd = (mean + epsilon) ** -0.5
    return (x * rstd * gamma).to(x.dtype), rstd.float()


def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    one_type(x1, x2, gamma)
    assert x1.shape == x2.shape
    return *npu_rms_norm(x1 + x2, gamma, epsilon), x1 + x2


def npu_rotary_mul(x, r1, r2, rotary_mode="half"):
    one_type(x, r1, r2)
    batch, length, heads, width = x.shape
    assert width % 2 == 0
    assert width < 896
    assert r1.shape == r2.shape
    assert max(r1.abs().max(), r2.abs().max()) <= 1
    if rotary_mode == "half":
        assert max(batch, heads) < 1000
        assert r1.shape in ((1, length, 1, width), (batch, length, 1, width), x.shape)
        turned = torch.cat([-x[..., width // 2 :], x[..., : width // 2]], -1)
    else:
        assert rotary_mode == "interleave"
        assert batch * heads < 1000
        assert r1.shape == (1, length, 1, width)
        turned = torch.empty_like(x)
        turned[..., 0::2], turned[..., 1::2] = -x[..., 1::2], x[..., 0::2]
    return (x.double() * r1 + turned.double() * r2).to(x.dtype)


def npu_swiglu(x, dim=-1):
    one_type(x)
    assert x.shape[dim] % 2 == 0
    first, second = x.double().chunk(2, dim)
    return (first * first.sigmoid() * second).to(x.dtype)


def npu_gelu(x, *, approximate="none"):
    one_type(x)
    v = x.double()
    curves = {
        "none": torch.erf(v / math.sqrt(2)),
        "tanh": torch.tanh(math.sqrt(2 / math.pi) * (v + 0.044715 * v**3)),
    }
    return (v * (1 + curves[approximate]) / 2).to(x.dtype)
