"""The Mamba-1 mixer."""

from torch import Tensor

from jaxmodel.config import Mamba1Config
from torch_bridge.cache import State
from torch_bridge.layers.base import Aux, Hidden
from torch_bridge.layers.call import Call
from torch_bridge.layers.linear import Linear
from torch_bridge.layers.mixer import Mixer, is_step
from torch_bridge.layers.source import WeightSource


class Mamba1(Mixer[Mamba1Config]):
    """The Mamba-1 mixer (arXiv 2312.00752): (batch, seq, hidden) in and out.

    x and z are projections of the input, and x passes through a causal conv and SiLU. B, C and a
    low-rank dt are projections of that x. The state S and `A = -exp(A_log)` are both
    (d_inner, d_state):

        Δ = softplus(dt_proj(dt) + dt_bias)
        S = exp(Δ A) * S + (Δ x) Bᵀ
        y = S C + D x

    The output is `out_proj(y * silu(z))`.
    """

    def __init__(self, source: WeightSource, config: Mamba1Config) -> None:
        super().__init__(source, config, ["x_conv"], (config.d_inner, config.d_state))
        self.in_linear = Linear(self, "x_proj", "z_proj")
        self.dt_B_C_linear = Linear(self, "dt_down", "B_proj", "C_proj")
        self.dt_linear = Linear(self, "dt_proj")
        self.out_linear = Linear(self, "out_proj")

    def _norm_scale(self, name: str, x: Tensor) -> Tensor:
        if self.config.inner_norm_scales:
            return self.params[f"{name}_norm_scale"]
        return x.new_ones(x.shape[-1])

    def forward(self, x: Hidden, call: Call, state: State | None, aux: Aux) -> Hidden:
        params, eps = self.params, self.config.inner_norm_eps
        x, z = self.in_linear(x).chunk(2, -1)
        x = self.convolve(x, call, state, x.dtype)
        dt, B, C = self.dt_B_C_linear(x).split_with_sizes(self.dt_B_C_linear.widths, -1)
        if eps:
            dt, B, C = (
                self.ops.rms_norm(part, self._norm_scale(name, part), eps)
                for name, part in (("dt", dt), ("B", B), ("C", C))
            )
        dt, A_log = self.dt_linear(dt), params["A_log"]
        options: dict = {"D": params["D"], "dt_bias": params["dt_bias"], "dt_softplus": True}
        if state is not None and is_step(call):
            x, z, dt, B, C = (part.squeeze(1) for part in (x, z, dt, B, C))
            y = self.ops.mamba1_step(x, dt, A_log, B, C, state["scan"], z=z, **options)
            return self.out_linear(y.unsqueeze(1))
        y, final = self.ops.mamba1_scan(
            *(x, dt, A_log, B, C),
            z=z,
            initial_state=state["scan"] if state else None,
            mask=call.mask,
            segment_ids=call.segment_ids,
            chunk_size=self.config.chunk_size,
            **options,
        )
        if state is not None:
            state["scan"].copy_(final)
        return self.out_linear(y)
