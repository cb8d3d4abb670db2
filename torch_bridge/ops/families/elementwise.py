"""Norms, rotary embedding and activations."""

import torch
from jaxtyping import Float
from torch import Tensor

from torch_bridge.ops import elementwise
from torch_bridge.ops.limits import Version, first_broken
from torch_bridge.ops.operator import Operator
from torch_bridge.ops.paths import Dispatcher


class ElementwiseOperators(Dispatcher):
    layer_norm = staticmethod(elementwise.layer_norm)

    def rms_norm(
        self, x: Float[Tensor, "*batch width"], scale: Float[Tensor, " width"], eps: float
    ) -> Float[Tensor, "*batch width"]:
        """RMSNorm over the last axis. For a zero-centred norm, pass `1 + scale`."""
        return self._run(RMS_NORM, x, scale, eps)

    def add_rms_norm(
        self,
        x: Float[Tensor, "*batch width"],
        residual: Float[Tensor, "*batch width"],
        scale: Float[Tensor, " width"],
        eps: float,
    ) -> tuple[Float[Tensor, "*batch width"], Float[Tensor, "*batch width"]]:
        """The RMSNorm of `residual + x`, in the type of `x`, and that sum."""
        return self._run(ADD_RMS_NORM, x, residual, scale, eps)

    def rotary(
        self,
        x: Float[Tensor, "batch seq heads width"],
        cos: Float[Tensor, "#batch seq pairs"],
        sin: Float[Tensor, "#batch seq pairs"],
        *,
        interleaved: bool = False,
        magnitude: float | Float[Tensor, "#batch #seq 1 1"] = 1.0,
    ) -> Float[Tensor, "batch seq heads width"]:
        """Rotate the first `2 * pairs` channels of each head, and multiply them by `magnitude`.

        The tables must be true cosines and sines: the fused kernel needs them within [-1, 1].
        """
        width = 2 * cos.shape[-1]
        whole = width == x.shape[-1]
        rotated = self._run(ROTARY, x if whole else x[..., :width], cos, sin, interleaved)
        if isinstance(magnitude, Tensor) or magnitude != 1:
            rotated = (rotated * magnitude).to(x.dtype)
        return rotated if whole else torch.cat([rotated, x[..., width:]], -1)

    def swiglu(
        self, gate: Float[Tensor, "*batch width"], up: Float[Tensor, "*batch width"]
    ) -> Float[Tensor, "*batch width"]:
        """`silu(gate) * up`."""
        return self._run(SWIGLU, gate, up)

    def gelu(self, x: Float[Tensor, "*shape"], *, tanh: bool = False) -> Float[Tensor, "*shape"]:
        """The exact GELU, or its tanh approximation."""
        return self._run(GELU, x, tanh)


def _concatenated(left: Tensor, right: Tensor) -> Tensor:
    """The two joined along the last axis, without a copy if they are halves of one tensor."""
    *rows, width = left.shape
    if (
        left.untyped_storage().data_ptr() == right.untyped_storage().data_ptr()
        and left.stride() == right.stride()
        and right.storage_offset() - left.storage_offset() == width * left.stride(-1)
    ):
        return left.as_strided((*rows, 2 * width), left.stride())
    return torch.cat([left, right], -1)


def _fused_rms_norm(x: Tensor, scale: Tensor, eps: float) -> Tensor:
    return torch.ops.npu.npu_rms_norm(x, scale.to(x.dtype), epsilon=eps)[0]


def _rms_norm_limits(version: Version, x: Tensor, scale: Tensor, eps: float) -> str | None:
    return first_broken((x.ndim >= 2, "the input has one axis"))


RMS_NORM = Operator("rms_norm", elementwise.rms_norm, _fused_rms_norm, _rms_norm_limits)


def _fused_add_rms_norm(
    x: Tensor, residual: Tensor, scale: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    y, _, total = torch.ops.npu.npu_add_rms_norm(x, residual, scale.to(x.dtype), epsilon=eps)
    return y, total


def _add_rms_norm_limits(
    version: Version, x: Tensor, residual: Tensor, scale: Tensor, eps: float
) -> str | None:
    return _rms_norm_limits(version, x, scale, eps) or first_broken(
        (residual.dtype == x.dtype, "the residual has another type than the input"),
        (residual.shape == x.shape, "the residual has another shape than the input"),
    )


ADD_RMS_NORM = Operator(
    "add_rms_norm", elementwise.add_rms_norm, _fused_add_rms_norm, _add_rms_norm_limits
)


def _fused_rotary(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    def for_each_channel(table: Tensor) -> Tensor:
        table = table.to(x.dtype)
        return torch.stack([table, table], -1 if interleaved else -2).flatten(-2).unsqueeze(2)

    mode = "interleave" if interleaved else "half"
    return torch.ops.npu.npu_rotary_mul(
        x, for_each_channel(cos), for_each_channel(sin), rotary_mode=mode
    )


def _rotary_limits(
    version: Version, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> str | None:
    batch, _, heads, width = x.shape
    return first_broken(
        (width < 896, "the rotary width is 896 or more"),
        (not interleaved or len(cos) == 1, "interleaved pairs with positions for each row"),
        (not interleaved or batch * heads < 1000, "batch times heads is 1000 or more"),
        (max(batch, heads) < 1000, "batch or heads is 1000 or more"),
    )


ROTARY = Operator("rotary", elementwise.rotary, _fused_rotary, _rotary_limits)


def _fused_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return torch.ops.npu.npu_swiglu(_concatenated(gate, up), dim=-1)


def _swiglu_limits(version: Version, gate: Tensor, up: Tensor) -> str | None:
    return first_broken(
        ((gate.shape, gate.dtype) == (up.shape, up.dtype), "gate and up differ in shape or type")
    )


SWIGLU = Operator("swiglu", elementwise.swiglu, _fused_swiglu, _swiglu_limits)


def _fused_gelu(x: Tensor, tanh: bool) -> Tensor:
    return torch.ops.npu.npu_gelu(x, approximate="tanh" if tanh else "none")


def _gelu_limits(version: Version, x: Tensor, tanh: bool) -> str | None:
    return None


GELU = Operator("gelu", elementwise.gelu, _fused_gelu, _gelu_limits)
