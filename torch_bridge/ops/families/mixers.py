"""The conv, the Mamba scans and the gated norm. Their kernels are Triton's."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from torch_bridge.ops import backends, conv, elementwise, scan
from torch_bridge.ops.families.elementwise import ElementwiseOperators
from torch_bridge.ops.limits import Version, first_broken
from torch_bridge.ops.operator import Operator

_OLDEST_TRITON = (3, 2)


def triton_operator(
    module: str,
    plain: Callable[..., Any],
    limits: Callable[..., str | None],
    writes: tuple[int, ...] = (),
) -> Operator:
    """The operator whose kernel has the name of `plain`, in `torch_bridge.kernels.{module}`."""

    def fused(*args: Any, **options: Any) -> Any:
        kernels = importlib.import_module(f"torch_bridge.kernels.{module}")
        return getattr(kernels, plain.__name__)(*args, **options)

    def all_limits(version: Version, *args: Any, **options: Any) -> str | None:
        return first_broken(
            (version >= _OLDEST_TRITON, "Triton is older than 3.2"),
            (all(args[at].is_contiguous() for at in writes), "the state is not contiguous"),
        ) or limits(*args, **options)

    return Operator(plain.__name__, plain, fused, all_limits, writes=writes, unproven=True)


def _conv_limits(x: Tensor, weight: Tensor, *others: Any, **options: Any) -> str | None:
    return first_broken((2 <= len(weight) <= 8, "the kernel takes from 2 to 8 taps"))


def _scan_limits(
    largest: int, x: Tensor, dt: Tensor, A_log: Tensor, B: Tensor, *others: Any, **options: Any
) -> str | None:
    return first_broken((B.shape[-1] <= largest, f"the state is wider than {largest}"))


def _norm_limits(x: Tensor, gate: Tensor | None, *others: Any) -> str | None:
    return first_broken(
        (gate is not None, "there is no gate"), (x.ndim >= 2, "the input has one axis")
    )


_mamba2_limits, _mamba1_limits = (functools.partial(_scan_limits, size) for size in (256, 128))

CAUSAL_CONV = triton_operator("conv", conv.causal_conv, _conv_limits)
CONV_STEP = triton_operator("conv", conv.conv_step, _conv_limits, writes=(3,))
MAMBA2_SCAN = triton_operator("mamba2", scan.mamba2_scan, _mamba2_limits)
MAMBA2_STEP = triton_operator("mamba2", scan.mamba2_step, _mamba2_limits, writes=(5,))
MAMBA1_SCAN = triton_operator("mamba1", scan.mamba1_scan, _mamba1_limits)
MAMBA1_STEP = triton_operator("mamba1", scan.mamba1_step, _mamba1_limits, writes=(5,))
GATED_RMS_NORM = triton_operator("norm", elementwise.gated_rms_norm, _norm_limits)


class MixerOperators(ElementwiseOperators):
    causal_conv, conv_step = CAUSAL_CONV, CONV_STEP
    mamba2_scan, mamba2_step = MAMBA2_SCAN, MAMBA2_STEP
    mamba1_scan, mamba1_step = MAMBA1_SCAN, MAMBA1_STEP

    def gated_rms_norm(
        self,
        x: Float[Tensor, "*batch width"],
        gate: Float[Tensor, "*batch width"] | None,
        scale: Float[Tensor, " width"] | Float[Tensor, " group_size"],
        eps: float,
        *,
        group_size: int | None = None,
        norm_before_gate: bool = False,
    ) -> Float[Tensor, "*batch width"]:
        """An RMSNorm of each `group_size` channels, gated by `silu(gate)`, in the gate's type."""
        args = x, gate, scale, eps, group_size or x.shape[-1], norm_before_gate
        around_fused_norm = backends.find_ascend(x.device) and "rms_norm" not in self.plain
        return self._run(
            GATED_RMS_NORM, *args, instead=self._gate_fused_norm if around_fused_norm else None
        )

    def _gate_fused_norm(self, *args: Any) -> Tensor:
        return elementwise.gated_rms_norm(*args, normalize=self._group_norm)

    def _group_norm(self, x: Tensor, scale: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        if scale.ndim == 1:
            return elementwise.cast(self.rms_norm(x.float(), scale, eps), dtype)
        # Given a scale for each group, the fused kernel would take one mean over them all.
        ones = x.new_ones(x.shape[-1], dtype=torch.float32)
        return elementwise.multiply(self.rms_norm(x.float(), ones, eps), scale, dtype)
