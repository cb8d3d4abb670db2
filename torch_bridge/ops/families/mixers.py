"""The conv, the scans and the gated norm."""

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from torch_bridge.ops import conv, delta, elementwise, scan
from torch_bridge.ops.families.elementwise import ElementwiseOperators


class MixerOperators(ElementwiseOperators):
    causal_conv = staticmethod(conv.causal_conv)
    mamba2_scan = staticmethod(scan.mamba2_scan)
    mamba2_step = staticmethod(scan.mamba2_step)
    mamba1_scan = staticmethod(scan.mamba1_scan)
    mamba1_step = staticmethod(scan.mamba1_step)
    delta_scan = staticmethod(delta.delta_scan)
    delta_step = staticmethod(delta.delta_step)

    def gated_rms_norm(
        self,
        x: Float[Tensor, "*batch width"],
        gate: Float[Tensor, "*batch width"] | None,
        scale: Float[Tensor, " width"],
        eps: float,
        *,
        group_size: int | None = None,
        norm_before_gate: bool = False,
    ) -> Float[Tensor, "*batch width"]:
        """Mamba2's norm: an RMSNorm of each `group_size` channels, gated by `silu(gate)`."""
        y = x.float()
        if gate is not None and not norm_before_gate:
            y = F.silu(gate.float()).mul_(y)
        if group_size in (None, x.shape[-1]):
            y = self.rms_norm(y, scale, eps)
        else:
            # Given a scale for each group, the fused kernel would take one mean over them all.
            groups = y.unflatten(-1, (-1, group_size))
            y = self.rms_norm(groups, y.new_ones(groups.shape[-1]), eps).flatten(-2) * scale
        if gate is not None and norm_before_gate:
            y = y * F.silu(gate.float())
        return elementwise.cast(y, x.dtype)
