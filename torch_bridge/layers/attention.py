"""Causal grouped-query attention, with rotary embeddings and a cache written in place."""

import torch
from jaxtyping import Float
from torch import Tensor

from jaxmodel.config import AttentionConfig
from torch_bridge.cache import State
from torch_bridge.layers.call import Call
from torch_bridge.layers.dense import Aux, Branch, Hidden, Norm
from torch_bridge.layers.rotary import Heads, Rotary
from torch_bridge.layers.weights import Source, scaled


class Attention(Branch[AttentionConfig]):
    """See `AttentionConfig`."""

    def __init__(self, source: Source, config: AttentionConfig) -> None:
        super().__init__(source, config)
        self._qkv = self._linear(["q_proj", "k_proj", "v_proj"], self.hidden_size)
        self._out = self._linear(["out_proj"], config.heads * config.head_dim)
        self._norms = config.qk_norm and [
            Norm(self.ops, self._own, name, config.qk_norm) for name in ("q_norm", "k_norm")
        ]
        self._rotary = config.rope and Rotary(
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
        if self._rotary:
            qk = self._rotary(qk, call)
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
