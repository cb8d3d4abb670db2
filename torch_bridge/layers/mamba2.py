"""The Mamba2 mixer."""

import torch
from torch import Tensor

from jaxmodel.config import Mamba2Config
from torch_bridge.cache import State
from torch_bridge.layers.base import Aux, Hidden
from torch_bridge.layers.call import Call
from torch_bridge.layers.cut_norm import gated_rms_norm_over_ranks
from torch_bridge.layers.linear import Linear
from torch_bridge.layers.mixer import Mixer, is_step
from torch_bridge.layers.source import WeightSource
from torch_bridge.ops.elementwise import cast, multiply


class Mamba2(Mixer[Mamba2Config]):
    """The Mamba2 mixer (arXiv 2405.21060): (batch, seq, hidden) in and out.

    z, x, B, C and dt are projections of the input, and x, B and C pass through a causal conv and
    SiLU. Each head has a (head_dim, d_state) state S and a scalar `A = -exp(A_log)`:

        Δ = clamp(softplus(dt + dt_bias), *dt_limit)
        S = exp(Δ A) S + Δ x Bᵀ
        y = S C + D x

    The output is `out_proj(rms_norm(y * silu(z)))`, plus a SwiGLU MLP of the input if `d_ssm` is
    less than `d_inner`. With `norm_before_gate`, the gate follows the norm.
    """

    def __init__(self, source: WeightSource, config: Mamba2Config) -> None:
        scan_shape = (config.heads, config.head_dim, config.d_state)
        super().__init__(source, config, ["x_conv", "B_conv", "C_conv"], scan_shape)
        self.in_linear = Linear(self, "z_proj", "x_proj", "B_proj", "C_proj", "dt_proj")
        self.out_linear = Linear(self, "out_proj")
        self._widths = [config.d_ssm, sum(self.conv_kernel.widths), config.heads]
        if config.section_scales != (1, 1, 1, 1, 1):
            sections = zip(self.in_linear.widths, config.section_scales, strict=True)
            scales = torch.cat([torch.full((n,), x, dtype=torch.float32) for n, x in sections])
            self._section_scales = torch.nn.Buffer(scales.to(source.device), persistent=False)
        if config.d_mlp:
            self.mlp_up_linear = Linear(self, "mlp_gate", "mlp_up")
            self.mlp_down_linear = Linear(self, "mlp_down")

    def forward(self, x: Hidden, call: Call, state: State | None, aux: Aux) -> Hidden:
        config = self.config
        whole = self.in_linear(x)
        if config.section_scales != (1, 1, 1, 1, 1):
            whole = multiply(whole, self._section_scales, whole.dtype)
        z, xBC, dt = whole.split_with_sizes(self._widths, -1)
        y = self._gate(self._scan(self.convolve(xBC, call, state), dt, call, state), z)
        y = self.out_linear(y)
        if config.d_mlp:
            y = y + self.mlp_down_linear(self.ops.swiglu(*self.mlp_up_linear(x).chunk(2, -1)))
        return y

    def _gate(self, y: Tensor, z: Tensor) -> Tensor:
        config = self.config
        if not config.norm:
            return self.ops.swiglu(z, cast(y, z.dtype))
        args = y, z, self.params["norm_scale"].view(-1), config.norm_eps
        size, first = config.norm_group_size, config.norm_before_gate
        if config.d_ssm % size:  # A group has channels on other ranks.
            y = gated_rms_norm_over_ranks(
                self.ranks, *args, group_size=size, norm_before_gate=first
            )
            return cast(y, z.dtype)
        return self.ops.gated_rms_norm(*args, group_size=size, norm_before_gate=first)

    def _scan(self, xBC: Tensor, dt: Tensor, call: Call, state: State | None) -> Tensor:
        config, params = self.config, self.params
        single_step = state is not None and is_step(call)
        tokens = (call.batch,) if single_step else (call.batch, call.seq)
        x, B, C = xBC.split_with_sizes(self.conv_kernel.widths, -1)
        x, dt = x.view(*tokens, config.heads, -1), dt.view(*tokens, -1)
        B, C = B.view(*tokens, config.groups, -1), C.view(*tokens, config.groups, -1)
        operands = (x, dt, params["A_log"], B, C)
        options: dict = {
            "D": params["D"],
            "dt_bias": params["dt_bias"],
            "dt_limit": config.dt_limit,
        }
        if state is not None and single_step:
            y = self.ops.mamba2_step(*operands, state["scan"], dt_softplus=True, **options)
        else:
            y, final = self.ops.mamba2_scan(
                *operands,
                dt_softplus=True,
                initial_state=state["scan"] if state else None,
                mask=call.mask,
                segment_ids=call.segment_ids,
                chunk_size=config.chunk_size,
                **options,
            )
            if state is not None:
                state["scan"].copy_(final)
        return y.reshape(call.batch, call.seq, -1)
