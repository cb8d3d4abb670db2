"""A Mamba2 model ported to PyTorch by hand, with a mistake that parity traces to its layer.

Only the middle layer has two groups, so only there does the mistake change anything.
"""

import numpy as np
import torch
import torch.nn.functional as F
from flax import nnx
from torch import Tensor, nn

import jaxmodel
import parity
from jaxmodel.config import Mamba2Config

MIXERS = [Mamba2Config(head_dim=8, d_state=6, groups=groups) for groups in (1, 2, 1)]
CONFIG = jaxmodel.ModelConfig(
    layers=[{"branches": [mixer]} for mixer in MIXERS],
    hidden_size=16,
    vocab_size=50,
    init={"std": 0.3},
)
TAPS = {"embedding": "embed", "layers.*.mamba2": "blocks.*.mixer", "layers.*": "blocks.*"}


def weights_under(weights: dict[str, Tensor], prefix: str) -> nn.ParameterDict:
    return nn.ParameterDict({k.removeprefix(prefix): w for k, w in weights.items() if prefix in k})


def rms_norm(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5)


class Mamba2(nn.Module):
    def __init__(self, weights: nn.ParameterDict, mended: bool) -> None:
        super().__init__()
        self.w, self.mended = weights, mended

    def project_and_convolve(self, u: Tensor, name: str, positions: Tensor) -> Tensor:
        x, y = torch.tensordot(u, self.w[f"{name}_proj"], 1), self.w[f"{name}_conv_bias"]
        for back, weight in enumerate(self.w[f"{name}_conv"].flip(0)):
            y = y + weight * x.roll(back, 1) * (positions >= back)[..., None, None]
        return F.silu(y)

    def forward(self, u: Tensor, positions: Tensor) -> Tensor:
        w = self.w
        x, B, C = (self.project_and_convolve(u, name, positions) for name in "xBC")
        dt = F.softplus(u @ w["dt_proj"] + w["dt_bias"])
        decay = torch.exp(-w["A_log"].exp() * dt) * (positions > 0)[..., None]
        heads, groups = x.shape[2], B.shape[2]
        if self.mended:
            group = torch.arange(heads) // (heads // groups)
        else:  # The mistake: neighbouring heads share a group, and do not take turns.
            group = torch.arange(heads) % groups

        state, ys = torch.zeros(()), []
        for t in range(x.shape[1]):
            update = torch.einsum("bh,bhp,bhn->bhpn", dt[:, t], x[:, t], B[:, t, group])
            state = decay[:, t, :, None, None] * state + update
            ys.append(torch.einsum("bhpn,bhn->bhp", state, C[:, t, group]))
        y = (torch.stack(ys, 1) + w["D"][:, None] * x) * F.silu(torch.tensordot(u, w["z_proj"], 1))
        y = rms_norm(y.reshape(*u.shape[:2], groups, -1)).view_as(y) * w["norm_scale"]
        return torch.tensordot(y, w["out_proj"], 2)


class Block(nn.Module):
    def __init__(self, weights: dict[str, Tensor], name: str, mended: bool) -> None:
        super().__init__()
        self.scale = nn.Parameter(weights[f"{name}.norm_scale"])
        self.mixer = Mamba2(weights_under(weights, f"{name}.mamba2."), mended)

    def forward(self, h: Tensor, positions: Tensor) -> Tensor:
        return h + self.mixer(rms_norm(h) * self.scale, positions)


class Port(nn.Module):
    def __init__(self, weights: dict[str, Tensor], mended: bool) -> None:
        super().__init__()
        self.embed = nn.Embedding.from_pretrained(weights["embedding"])
        self.blocks = nn.ModuleList(Block(weights, f"layers.{i}", mended) for i in range(3))
        self.head = nn.Parameter(weights["head"] * weights["final_norm_scale"])

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """`positions` is 0 on padding and on the first token of each document."""
        h = self.embed(tokens)
        for block in self.blocks:
            h = block(h, positions)
        return rms_norm(h) @ self.head.T


def call(
    port: Port, tokens: Tensor, mask: Tensor, segment_ids: Tensor, positions: Tensor
) -> Tensor:
    """Naming `mask` and `segment_ids` asks parity for padding and packed documents."""
    return port(tokens, positions)


def main(*, mended: bool) -> parity.Report:
    model = jaxmodel.Model(CONFIG, rngs=nnx.Rngs(0))
    weights = {name: torch.tensor(np.asarray(w)) for name, w in model.weights().items()}
    return parity.compare(model, Port(weights, mended), taps=TAPS, call=call)


if __name__ == "__main__":
    print(main(mended=False))
    print("\nOnce mended:", main(mended=True).verdict)
