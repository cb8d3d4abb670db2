"""The gated delta rule: torch_npu's kernel for the scan, and a Triton one for the step.

torch_npu has a step too, but it keeps the state in bfloat16, where a slow decay rounds to none.
"""

from typing import Any

import torch
from torch import Tensor

from torch_bridge.ops import delta
from torch_bridge.ops.families.mixers import triton_operator
from torch_bridge.ops.limits import Version, first_broken
from torch_bridge.ops.operator import Operator
from torch_bridge.ops.paths import Dispatcher


def _fused_scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    mask: Tensor | None = None,
    segment_ids: None = None,
    chunk_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The kernel takes the rows end to end, and a state whose last axis is the keys'."""
    batch, length, heads, width = v.shape
    log_decay, beta = delta.rates(log_decay, beta, mask)
    state = v.new_zeros(batch, heads, width, k.shape[3])
    if initial_state is not None:
        state.copy_(initial_state.mT)
    y, state = torch.ops.npu.npu_chunk_gated_delta_rule(
        *(delta.unit_length(part, v.dtype).flatten(0, 1) for part in (q, k)),
        v.flatten(0, 1).contiguous(),
        beta=beta.to(v.dtype).flatten(0, 1),
        initial_state=state,
        actual_seq_lengths=v.new_full((batch,), length, dtype=torch.int32),
        scale=k.shape[3] ** -0.5,
        g=log_decay.flatten(0, 1),
    )
    return y.view(v.shape), state.float().mT


def _scan_limits(
    version: Version, q: Tensor, k: Tensor, v: Tensor, *others: Any, **options: Any
) -> str | None:
    return first_broken(
        (v.dtype == torch.bfloat16, "the kernel takes only bfloat16"),
        (k.shape[3] == v.shape[3] == 128, "keys or values are not 128 wide"),
        (v.shape[2] <= 64, "more than 64 heads"),
        (options.get("segment_ids") is None, "the rows hold documents"),
        # A step with padding comes here too, and would round its state at every token.
        (v.shape[1] >= 16, "fewer than 16 tokens"),
    )


def _step_limits(q: Tensor, *others: Any) -> str | None:
    return first_broken((q.shape[2] <= 256, "keys are wider than 256"))


DELTA_SCAN = Operator("delta_scan", delta.delta_scan, _fused_scan, _scan_limits, unproven=True)
DELTA_STEP = triton_operator("delta", delta.delta_step, _step_limits, writes=(5,))


class DeltaOperators(Dispatcher):
    delta_scan, delta_step = DELTA_SCAN, DELTA_STEP
