"""Functions that the kernels share."""

import triton
import triton.language as tl


@triton.jit
def load(pointers, mask):
    """As float32, with zeros where `mask` is false."""
    return tl.load(pointers, mask=mask, other=0).to(tl.float32)


@triton.jit
def silu(x):
    return x / (1 + tl.exp(-x))


@triton.jit
def softplus(x):
    """Steps are mostly small, and `log(1 + e)` would lose their digits. A series keeps them."""
    e = tl.exp(-tl.abs(x))
    series = e * (1 - e * (0.5 - e * (1 / 3 - e * 0.25)))
    return tl.maximum(x, 0.0) + tl.where(e < 0.03, series, tl.log(1 + e))
