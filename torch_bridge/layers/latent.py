"""Multi-latent attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from jaxmodel.config import AttentionConfig
from torch_bridge.cache import State
from torch_bridge.layers.attention import Attention
from torch_bridge.layers.base import Hidden, scaled
from torch_bridge.layers.call import Call
from torch_bridge.layers.keys import Block
from torch_bridge.layers.linear import Linear
from torch_bridge.layers.norm import Norm
from torch_bridge.layers.rotary import Heads
from torch_bridge.layers.source import WeightSource


def build_attention(source: WeightSource, config: AttentionConfig) -> Attention:
    return (LatentAttention if config.latent else Attention)(source, config)


class LatentAttention(Attention):
    """Attention whose keys and values come from one latent, `c = norm(kv_down(x))`.

    A key is `k_proj(c)` and then the rotated `k_rope(x)`, which all heads share, and a value is
    `v_proj(c)`. The cache holds only `c` and those shared channels. The queries are
    `q_proj(norm(q_down(x)))` or `q_proj(x)`, and their last `rope_dim` channels rotate.
    """

    def _add_projections(self) -> None:
        assert self.config.latent
        latent = self._latent = self.config.latent
        latents = ["kv", "q"] if latent.q_rank else ["kv"]
        self.down_linear = Linear(self, "k_rope", *(f"{name}_down" for name in latents))
        self.q_linear, self.kv_linear = Linear(self, "q_proj"), Linear(self, "k_proj", "v_proj")
        self._latent_norms = latent.norm and [Norm(self, f"{n}_norm", latent.norm) for n in latents]

    def _stored_shapes(self) -> dict[str, tuple[int, int]]:
        return {"latents": (1, self._latent.kv_rank + self._latent.rope_dim)}

    def _heads(self, x: Hidden, call: Call, state: State | None) -> Heads:
        config, latent = self.config, self._latent
        shared, *latents = self.down_linear(x).split_with_sizes(self.down_linear.widths, -1)
        if self._latent_norms:
            latents = [norm(y) for norm, y in zip(self._latent_norms, latents, strict=True)]
        q = self.q_linear(scaled(latents[1], latent.q_scale) if latent.q_rank else x)
        q, q_shared = q.unflatten(-1, (config.heads, -1)).tensor_split([-latent.rope_dim], -1)
        rotated = self._rotated(torch.cat([shared.unsqueeze(2), q_shared], 2), call)
        kept = torch.cat([scaled(latents[0], latent.kv_scale).unsqueeze(2), rotated[:, :, :1]], -1)
        seen, blocks = self._keys_seen({"latents": kept}, state, call)
        kept = seen["latents"]
        if state and config.absorbs(call.seq):
            # The queries take in the keys' matrix, and all heads attend to the latents themselves.
            q = torch.einsum("bshd,rhd->bshr", q, self.params["k_proj"])
            mean = self._attend_to_latents(torch.cat([q, rotated[:, :, 1:]], -1), kept, blocks)
            return torch.einsum("bshr,rhd->bshd", mean, self.params["v_proj"])
        k, v = self._keys_and_values(kept[:, : blocks[-1].keys.stop or blocks[-1].length, 0])
        # The fused kernels, PyTorch's among them, want one width, so zeros fill the narrower.
        width = max(config.head_dim, config.value_dim)
        parts = torch.cat([q, rotated[:, :, 1:]], -1), k, v
        q, k, v = (y if y.shape[-1] == width else F.pad(y, (0, width - y.shape[-1])) for y in parts)
        return self._attend(q, k, v, blocks)[..., : config.value_dim]

    def _attend_to_latents(self, q: Heads, kept: Heads, blocks: list[Block]) -> Heads:
        rank, (_, keys, length, visible) = self._latent.kv_rank, blocks[0]
        if q.shape[1] > 1:
            return self._attend(q, kept, kept, blocks)[..., :rank]
        return self.ops.latent_attention(
            q,
            kept[:, keys],
            rank=rank,
            scale=self.config.score_scale,
            length=length,
            visible=visible,
        )

    def _keys_and_values(self, kept: Tensor) -> tuple[Heads, Heads]:
        c, shared = kept.tensor_split([self._latent.kv_rank], -1)
        parts = self.kv_linear(c).split_with_sizes(self.kv_linear.widths, -1)
        k, v = (y.unflatten(-1, (self.config.heads, -1)) for y in parts)
        return torch.cat([k, shared.unsqueeze(2).expand(-1, -1, k.shape[2], -1)], -1), v
