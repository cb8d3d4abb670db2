"""The gated delta rule's mixer."""

import torch.nn.functional as F

from jaxmodel.config import DeltaConfig
from torch_bridge.cache import State
from torch_bridge.layers.base import Aux, Hidden
from torch_bridge.layers.call import Call
from torch_bridge.layers.linear import Linear
from torch_bridge.layers.mixer import Mixer, is_step
from torch_bridge.layers.source import WeightSource


class GatedDelta(Mixer[DeltaConfig]):
    """Gated DeltaNet (arXiv 2412.06464): (batch, seq, hidden) in and out.

    q, k, v, z, beta and dt are projections of the input. q, k and v pass through a causal conv and
    SiLU, and q and k get unit length. Each head has a (key_dim, head_dim) state S:

        S = exp(-exp(A_log) softplus(dt + dt_bias)) S
        S = S + sigmoid(beta) k (v - Sᵀ k)ᵀ
        y = Sᵀ q / sqrt(key_dim)

    The output is `out_proj(rms_norm(y) * silu(z))`, with the norm over each head.
    """

    def __init__(self, source: WeightSource, config: DeltaConfig) -> None:
        scan_shape = (config.heads, config.key_dim, config.head_dim)
        super().__init__(source, config, ["q_conv", "k_conv", "v_conv"], scan_shape)
        self.in_linear = Linear(self, *(f"{n}_proj" for n in ("q", "k", "v", "z", "beta", "dt")))
        self.out_linear = Linear(self, "out_proj")
        self._widths = [sum(self.conv_kernel.widths), *self.in_linear.widths[3:]]

    def forward(self, x: Hidden, call: Call, state: State | None, aux: Aux) -> Hidden:
        config, params = self.config, self.params
        qkv, z, beta, dt = self.in_linear(x).split_with_sizes(self._widths, -1)
        q, k, v = self.convolve(qkv, call, state).split_with_sizes(self.conv_kernel.widths, -1)
        q, k = (part.unflatten(-1, (-1, config.key_dim)) for part in (q, k))
        v = v.unflatten(-1, (-1, config.head_dim))
        log_decay = -params["A_log"].exp() * F.softplus(dt + params["dt_bias"])
        operands = q, k, v, log_decay, beta.float().sigmoid()
        if state is not None and is_step(call):
            y = self.ops.delta_step(*(part.squeeze(1) for part in operands), state["scan"])
        else:
            y, final = self.ops.delta_scan(
                *operands,
                initial_state=state["scan"] if state else None,
                mask=call.mask,
                segment_ids=call.segment_ids,
                chunk_size=config.chunk_size,
            )
            if state is not None:
                state["scan"].copy_(final)
        y = self.ops.gated_rms_norm(
            *(y.reshape(z.shape), z, params["norm_scale"], config.norm_eps),
            group_size=config.head_dim,
            norm_before_gate=True,
        )
        return self.out_linear(y)
