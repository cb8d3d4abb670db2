"""Causal grouped-query attention, with rotary embeddings and a cache written in place."""

from collections.abc import Callable
from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor, nn

from jaxmodel.config import AttentionConfig, RopeConfig
from torch_bridge.cache import State
from torch_bridge.layers.call import Call
from torch_bridge.layers.dense import Aux, Branch, Hidden, Norm
from torch_bridge.layers.weights import Source, scaled
from torch_bridge.ops import Operators

Heads = Float[Tensor, "batch seq heads width"]


class Rotary(nn.Module):
    """One rotary config's frequencies. Layers with equal ones share a call's cos and sin."""

    frequencies: Tensor

    def __init__(
        self, ops: Operators, config: RopeConfig, head_dim: int, seq_len: int, device: torch.device
    ) -> None:
        super().__init__()
        frequencies, self._magnitude = config.table(head_dim, seq_len)
        self._ops, self._interleaved, self._key = ops, config.interleaved, frequencies.tobytes()
        self.register_buffer("frequencies", torch.tensor(frequencies).to(device), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow a move, but no cast: a 16-bit frequency is radians off at position 4096."""
        self.frequencies = self.frequencies.to(fn(self.frequencies).device)
        return self

    def forward(self, x: Heads, call: Call) -> Heads:
        if self._key not in call.shared:
            angles = call.positions.unsqueeze(-1).float() * self.frequencies
            call.shared[self._key] = angles.cos(), angles.sin()
        cos, sin = call.shared[self._key]
        return self._ops.rotary(
            x, cos, sin, interleaved=self._interleaved, magnitude=self._magnitude
        )


class Attention(Branch[AttentionConfig]):
    """See `AttentionConfig`."""

    def __init__(self, source: Source, config: AttentionConfig) -> None:
        super().__init__(source, config)
        self._qkv = self._linear(["q_proj", "k_proj", "v_proj"], self.hidden_size)
        self._out = self._linear(["out_proj"], config.heads * config.head_dim)
        self._norms = config.qk_norm and [
            Norm(self.ops, self._own, name, config.qk_norm) for name in ("q_norm", "k_norm")
        ]
        self.rotary = config.rope and Rotary(
            self.ops, config.rope, config.head_dim, source.config.rope_seq_len, source.device
        )

    def empty_state(self, batch_size: int, max_length: int) -> State:
        # The spare slot takes the padding of a row that is full.
        shape = (batch_size, max_length + 1, self.config.kv_heads, self.config.head_dim)
        return {name: self._own["k_proj"].new_zeros(shape) for name in ("keys", "values")}

    def forward(self, x: Hidden, call: Call, state: State | None, aux: Aux) -> Hidden:
        config = self.config
        sizes = [config.heads, config.kv_heads]
        heads = self._qkv(x).view(call.batch, call.seq, -1, config.head_dim)
        qk, v = heads.split_with_sizes([sum(sizes), config.kv_heads], 2)
        if self._norms or config.key_scale != 1:
            q, k = qk.split_with_sizes(sizes, 2)
            k = scaled(k, config.key_scale)
            qk = torch.cat([self._norms[0](q), self._norms[1](k)] if self._norms else [q, k], 2)
        if config.rope:
            assert self.rotary
            qk = self.rotary(qk, call)
        q, k = qk.split_with_sizes(sizes, 2)
        if state is not None:
            k, v = _append(state["keys"], k, call), _append(state["values"], v, call)
        # Without a cache, padding comes after the real tokens, where causality hides it.
        y = self.ops.attention(
            q, k, v, scale=config.score_scale, length=call.extent, visible=call.visible
        )
        return self._out(y.flatten(2))


def _append(cache: Float[Tensor, "batch slots heads width"], new: Heads, call: Call) -> Tensor:
    if call.offset is not None:
        cache.narrow(1, call.offset, call.seq).copy_(new)
        return cache
    return cache.scatter_(1, call.slots[..., None, None].expand(new.shape), new)
