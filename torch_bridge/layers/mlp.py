"""The dense MLP. Experts use its projections and its activation too."""

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from jaxmodel.config import MLPConfig
from jaxmodel.config.branches.mlp import Activation
from torch_bridge.cache import State
from torch_bridge.layers.base import Aux, Branch, Hidden, scaled
from torch_bridge.layers.call import Call
from torch_bridge.layers.linear import Linear
from torch_bridge.layers.source import WeightSource
from torch_bridge.ops import Operators


class MLP(Branch[MLPConfig]):
    """`down(act(gate_scale * gate(x)) * up(x))` if gated, else `down(act(up(x)))`.

    (batch, seq, hidden) in and out, and (batch, seq, width) between the projections.
    """

    def __init__(self, source: WeightSource, config: MLPConfig) -> None:
        super().__init__(source, config)
        self.up_linear, self.down_linear = mlp_linears(self, config)

    def forward(self, x: Hidden, call: Call, state: State | None, aux: Aux) -> Hidden:
        return self.down_linear(activate(self.ops, self.config, self.up_linear(x)))


def mlp_linears(
    owner: Branch, config: MLPConfig, prefix: str = "", *, reduce: bool = True
) -> tuple[Linear, Linear]:
    """The up projection, joined with the gate's if there is one, and the down projection."""
    names = [prefix + name for name in (("gate", "up") if config.gated else ("up",))]
    return Linear(owner, *names), Linear(owner, f"{prefix}down", reduce=reduce)


def activate(ops: Operators, config: MLPConfig, projected: Tensor) -> Float[Tensor, "... width"]:
    """From the up projection's output to the down projection's input."""
    if not config.gated:
        return _activation(ops, config.activation, projected)
    gate, up = projected.chunk(2, -1)
    gate = scaled(gate, config.gate_scale)
    if config.activation == "silu":
        return ops.swiglu(gate, up)
    return _activation(ops, config.activation, gate) * up


def _activation(ops: Operators, name: Activation, x: Tensor) -> Tensor:
    match name:
        case "silu":
            return F.silu(x)
        case "relu":
            return F.relu(x)
        case "relu2":
            return F.relu(x).square()
        case "gelu" | "gelu_tanh":
            return ops.gelu(x, tanh=name == "gelu_tanh")
