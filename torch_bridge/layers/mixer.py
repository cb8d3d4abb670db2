"""What the recurrent mixers share."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from jaxmodel.config.branches import BranchConfig
from torch_bridge.cache import State
from torch_bridge.layers.base import Branch
from torch_bridge.layers.call import Call
from torch_bridge.layers.source import WeightSource
from torch_bridge.layers.weights import JoinedWeights, joined_biases

SomeMixer = TypeVar("SomeMixer", bound=BranchConfig)


def is_step(call: Call) -> bool:
    """Whether each row has one real token. `reset_rows` has seen to any new document."""
    return call.seq == 1 and call.mask is None


class Mixer(Branch[SomeMixer]):
    """A branch with a causal conv before a scan. Its cache holds "conv" and "scan".

    Args:
        convs: The names of the conv's kernels, in the order of its channels.
        scan_shape: The shape of one row's scan state.
    """

    def __init__(
        self,
        source: WeightSource,
        config: SomeMixer,
        convs: Sequence[str],
        scan_shape: tuple[int, ...],
    ) -> None:
        super().__init__(source, config)
        self.conv_kernel, self.conv_bias = JoinedWeights(self, convs), joined_biases(self, convs)
        self._scan_shape = scan_shape

    def empty_state(self, batch_size: int, max_length: int) -> State:
        kernel = self.conv_kernel()
        taps, channels = kernel.shape
        return {
            "conv": kernel.new_zeros(batch_size, taps - 1, channels),
            "scan": kernel.new_zeros(batch_size, *self._scan_shape, dtype=torch.float32),
        }

    def convolve(
        self,
        x: Float[Tensor, "batch seq channels"],
        call: Call,
        state: State | None,
        step_dtype: torch.dtype = torch.float32,
    ) -> Float[Tensor, "batch seq channels"]:
        """`silu(conv(x) + bias)`. The last inputs are kept in the state.

        A step's result has `step_dtype`. The scans compute in float32, so that saves them casts.
        """
        kernel, bias = self.conv_kernel(), self.conv_bias() if self.conv_bias else None
        if state is not None and is_step(call):
            return self.ops.conv_step(x, kernel, bias, state["conv"], step_dtype)
        y, inputs = self.ops.causal_conv(
            x,
            kernel,
            bias,
            state=state["conv"] if state else None,
            lengths=call.lengths,
            segment_ids=call.segment_ids,
        )
        if state is not None:
            state["conv"].copy_(inputs)
        return y
