"""Causal attention: grouped or latent heads, rotary embeddings, and a cache written in place."""

import functools
from collections.abc import Callable

import torch
from jaxtyping import Bool
from torch import Tensor

from jaxmodel.config import AttentionConfig
from torch_bridge.cache import State
from torch_bridge.layers.base import Aux, Branch, Hidden, scaled
from torch_bridge.layers.call import Call
from torch_bridge.layers.keys import Block, keys_seen
from torch_bridge.layers.linear import Linear
from torch_bridge.layers.norm import Norm
from torch_bridge.layers.rotary import Heads, Rotary
from torch_bridge.layers.source import WeightSource


class Attention(Branch[AttentionConfig]):
    """`out_proj(softmax(scale * q kᵀ) v)` over a document's tokens so far, or the last `window`.

    (batch, seq, hidden) in and out. q is (batch, seq, heads, head_dim), and k and v have
    `kv_heads` heads, each shared by neighbouring query heads. After its projection, k is
    multiplied by `key_scale`; then q and k are normalised and rotated, if the config says so.
    With `gate`, the heads' output is multiplied by `sigmoid(gate_proj(x))`.
    """

    def __init__(self, source: WeightSource, config: AttentionConfig) -> None:
        super().__init__(source, config)
        self._add_projections()
        self.out_linear = Linear(self, "out_proj")
        if config.gate:
            self.gate_linear = Linear(self, "gate_proj")
        self._rotary = config.rope and Rotary(
            self.ops, config.rope, config.head_dim, source.config.rope_seq_len, source.device
        )

    def _add_projections(self) -> None:
        self.qkv_linear, norm = Linear(self, "q_proj", "k_proj", "v_proj"), self.config.qk_norm
        self._norms = norm and [Norm(self, name, norm) for name in ("q_norm", "k_norm")]

    def _stored_shapes(self) -> dict[str, tuple[int, int]]:
        """What the cache holds of each token."""
        return dict.fromkeys(("keys", "values"), (self.config.kv_heads, self.config.head_dim))

    def empty_state(self, batch_size: int, max_length: int) -> State:
        # The spare slot takes the padding of a row that is full.
        rows = batch_size, self.config.cached_tokens(max_length) + 1
        zeros = functools.partial(self.params["k_proj"].new_zeros, dtype=self.dtype)
        return {name: zeros(rows + shape) for name, shape in self._stored_shapes().items()}

    def reset_rows(self, state: State, rows: Bool[Tensor, " batch"]) -> None:
        """The call's masks already hide the keys of earlier documents."""

    def forward(self, x: Hidden, call: Call, state: State | None, aux: Aux) -> Hidden:
        y = self._heads(x, call, state).flatten(2)
        return self.out_linear(y * self.gate_linear(x).sigmoid() if self.config.gate else y)

    def _heads(self, x: Hidden, call: Call, state: State | None) -> Heads:
        config = self.config
        sizes = [config.heads, config.kv_heads]
        heads = self.qkv_linear(x).view(call.batch, call.seq, -1, config.head_dim)
        qk, v = heads.split_with_sizes([sum(sizes), config.kv_heads], 2)
        if self._norms or config.key_scale != 1:
            q, k = qk.split_with_sizes(sizes, 2)
            k = scaled(k, config.key_scale)
            qk = torch.cat([self._norms[0](q), self._norms[1](k)] if self._norms else [q, k], 2)
        q, k = self._rotated(qk, call).split_with_sizes(sizes, 2)
        seen, blocks = self._keys_seen({"keys": k, "values": v}, state, call)
        return self._attend(q, seen["keys"], seen["values"], blocks)

    def _keys_seen(self, new: State, state: State | None, call: Call) -> tuple[State, list[Block]]:
        return keys_seen(new, state, call, self.config.window, self.ops)

    def _rotated(self, x: Heads, call: Call) -> Heads:
        return self._rotary(x, call) if self._rotary else x

    def _attend(self, q: Heads, k: Heads, v: Heads, blocks: list[Block]) -> Heads:
        attend: Callable = functools.partial(self.ops.attention, scale=self.config.score_scale)
        if len(blocks) == 1 and blocks[0].keys.start is None:
            return attend(q, k, v, length=blocks[0].length, visible=blocks[0].visible)
        parts = [
            attend(q[:, queries], k[:, keys], v[:, keys], length=length, visible=visible)
            for queries, keys, length, visible in blocks
        ]
        return torch.cat(parts, 1)
