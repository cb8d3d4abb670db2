"""Plain norms, rotary embedding and activations. Most return the type of their input."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

_ZERO = torch.zeros((), device="cpu")


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, which is slow enough to show in decoding even where it changes nothing."""
    return x if x.dtype is dtype else x.to(dtype)


def multiply(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """A float32 product of the shape of `x`, rounded to `dtype` as it is written.

    That saves a launch and a pass. torch_npu allows it for `mul`, but not for `addcmul`.
    """
    if dtype is torch.float32 or x.is_cpu or tracks_gradients(x, factor):
        return cast(x * factor, dtype)
    return torch.mul(x, factor, out=x.new_empty(x.shape, dtype=dtype))


def tracks_gradients(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


@functools.cache
def constant(value: float, device: torch.device) -> Float[Tensor, "1"]:
    """As an operand, it also makes an operator compute in float32, which saves a cast."""
    with torch.inference_mode(False):
        return torch.full((1,), value, dtype=torch.float32, device=device)


def rms_norm(
    x: Float[Tensor, "*batch width"],
    scale: Float[Tensor, "*groups width"],
    eps: float,
    dtype: torch.dtype | None = None,
) -> Float[Tensor, "*batch width"]:
    """`x / sqrt(mean(x²) + eps) * scale` over the last axis, computed in float32."""
    dtype = dtype or x.dtype
    if x.is_cpu:  # A CPU casts mixed operands anyway, once for each operator.
        x = cast(x, torch.float32)
        if (width := x.shape[-1]) == x.numel() and torch.is_inference_mode_enabled():
            # For one token, Python's arithmetic is quicker than three more operators.
            factor = (torch.linalg.vector_norm(x).item() ** 2 / width + eps) ** -0.5
            return cast(torch.addcmul(_ZERO, x, scale, value=factor), dtype)
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    square = torch.addcmul(constant(eps, x.device), length, length, value=1 / x.shape[-1])
    y = x * square.rsqrt_()
    return cast(y.mul_(scale), dtype) if x.is_cpu else multiply(y, scale, dtype)


def gated_rms_norm(
    x: Float[Tensor, "*batch width"],
    gate: Float[Tensor, "*batch width"] | None,
    scale: Float[Tensor, " width"] | Float[Tensor, " group_size"],
    eps: float,
    group_size: int,
    norm_before_gate: bool,
    *,
    normalize: Callable[[Tensor, Tensor, float, torch.dtype], Tensor] = rms_norm,
) -> Float[Tensor, "*batch width"]:
    """An RMSNorm of each group of channels, gated by `silu(gate)`, in the gate's type."""
    shape, dtype = x.shape, (x if gate is None else gate).dtype
    if gate is not None:
        gate = F.silu(cast(gate, torch.float32))
        if not norm_before_gate:
            x, gate = gate.mul_(x), None
    if grouped := group_size != shape[-1]:
        x = x.unflatten(-1, (-1, group_size))
        scale = scale if len(scale) == group_size else scale.view(-1, group_size)
    y = normalize(x, scale, eps, dtype if gate is None else torch.float32)
    y = y.reshape(shape) if grouped else y
    return y if gate is None else multiply(y, gate, dtype)


def add_rms_norm(
    x: Float[Tensor, "*batch width"],
    residual: Float[Tensor, "*batch width"],
    scale: Float[Tensor, " width"],
    eps: float,
) -> tuple[Float[Tensor, "*batch width"], Float[Tensor, "*batch width"]]:
    """The norm of `residual + x` in the type of `x`, and that sum in the wider of the two."""
    total = residual + x
    return rms_norm(cast(total, x.dtype), scale, eps), total


def layer_norm(
    x: Float[Tensor, "*batch width"],
    scale: Float[Tensor, " width"],
    bias: Float[Tensor, " width"],
    eps: float,
) -> Float[Tensor, "*batch width"]:
    """LayerNorm over the last axis, computed in float32."""
    return F.layer_norm(x.float(), x.shape[-1:], scale.float(), bias.float(), eps).to(x.dtype)


def rotary(
    x: Float[Tensor, "batch seq heads width"],
    cos: Float[Tensor, "#batch seq pairs"],
    sin: Float[Tensor, "#batch seq pairs"],
    interleaved: bool,
) -> Float[Tensor, "batch seq heads width"]:
    """Rotate every pair of channels: (2i, 2i + 1) if interleaved, else (i, i + pairs)."""
    cos, sin = cos.unsqueeze(2), sin.unsqueeze(2)
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    rotated = ((a * cos).addcmul_(b, sin, value=-1), (b * cos).addcmul_(a, sin))
    joined = torch.stack(rotated, -1).flatten(-2) if interleaved else torch.cat(rotated, -1)
    return cast(joined, x.dtype)


def swiglu(
    gate: Float[Tensor, "*batch width"], up: Float[Tensor, "*batch width"]
) -> Float[Tensor, "*batch width"]:
    return F.silu(gate).mul_(up)


def gelu(x: Float[Tensor, "*shape"], tanh: bool) -> Float[Tensor, "*shape"]:
    if tanh or x.device.type != "npu":
        return F.gelu(x, approximate="tanh" if tanh else "none")
    # On an NPU, F.gelu computes the tanh form whatever it is asked for.
    x32 = x.float()
    return (0.5 * x32 * (1 + torch.erf(x32 * 0.5**0.5))).to(x.dtype)
