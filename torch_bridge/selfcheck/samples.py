"""Inputs for each operator at the sizes of a small real model, for `torch-bridge selfcheck`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from torch_bridge.ops import experts
from torch_bridge.ops.table import operator_names

_WIDTH, _HEADS, _KV_HEADS, _HEAD_WIDTH, _EXPERTS = 256, 6, 2, 64, 8


class Sample(NamedTuple):
    """One call, on the CPU. `args` are those of the operator's plain version."""

    operator: str
    label: str
    args: tuple[Any, ...]
    options: dict[str, Any] | None = None


class _Noise:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self.generator = dtype, torch.Generator().manual_seed(0)

    def float32(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator)

    def __call__(self, *shape: int, std: float = 1.0) -> Tensor:
        return (std * self.float32(*shape)).to(self.dtype)


def samples(dtype: torch.dtype) -> list[Sample]:
    """The same calls every time, with activations of this type. Every operator must have one."""
    families = (_elementwise, _attention, _experts, _mixers)
    found = [sample for family in families for sample in family(_Noise(dtype))]
    if missing := sorted(operator_names() - {sample.operator for sample in found}):
        raise NotImplementedError(f"add a sample of {', '.join(missing)} to {__name__}")
    # Routing is float32 in every model.
    return [one for one in found if dtype == torch.float32 or one.operator != "gating"]


def _elementwise(noise: _Noise) -> Iterator[Sample]:
    x, other, scale = noise(2, 77, _WIDTH), noise(2, 77, _WIDTH), noise(_WIDTH)
    yield Sample("rms_norm", "rows", (x, scale, 1e-5))
    yield Sample("rms_norm", "groups, large epsilon", (noise(2, 77, 4, 96), noise(96), 0.5))
    yield Sample("add_rms_norm", "rows", (x, other, scale, 0.5))
    yield Sample("layer_norm", "rows", (x, scale, noise(_WIDTH), 1e-5))
    heads = noise(2, 77, _HEADS, _HEAD_WIDTH)
    for label, rows, width, interleaved in (
        ("halves", 1, _HEAD_WIDTH, False),
        ("positions for each row", 2, _HEAD_WIDTH, False),
        ("interleaved, part of a head", 1, _HEAD_WIDTH // 2, True),
    ):
        angles = 3 * noise.float32(rows, 77, width // 2)
        yield Sample("rotary", label, (heads[..., :width], angles.cos(), angles.sin(), interleaved))
    yield Sample("gated_rms_norm", "groups", (x, other, scale, 1e-5), {"group_size": 64})
    yield Sample("swiglu", "rows", (x, other))
    # The two forms differ by under 5e-4, which only shows beside small outputs.
    negative = -noise(2, 77, _WIDTH, std=2).abs()
    for label, tanh in (("exact", False), ("tanh", True)):
        yield Sample("gelu", label, (x, tanh))
        yield Sample("gelu", f"{label}, below zero", (negative, tanh))


def _attention(noise: _Noise) -> Iterator[Sample]:
    # Kernels work in blocks of up to 512 keys, so the masks hide keys on both sides of that.
    slots, length = 768, 701
    k, v = (noise(2, slots, _KV_HEADS, _HEAD_WIDTH) for _ in range(2))
    slot = torch.arange(length)
    mask = torch.stack([slot >= 530, (slot < 40) | (slot >= 600)])
    documents = torch.stack([slot // 250, slot // 640])
    for operator, queries, label, visible in (
        ("prefill_attention", length, "causal", None),
        ("prefill_attention", 90, "causal after a cache", None),
        ("prefill_attention", length, "padding", visible_keys(length, mask)),
        ("prefill_attention", 90, "documents after a cache", visible_keys(90, None, documents)),
        ("decode_attention", 1, "causal", None),
        ("decode_attention", 1, "padding", visible_keys(1, mask)),
        ("decode_attention", 1, "documents", visible_keys(1, None, documents)),
    ):
        q = noise(2, queries, _HEADS, _HEAD_WIDTH)
        yield Sample(operator, f"{label}, {length} keys", (q, k, v, 0.25, length, visible))


def visible_keys(
    queries: int,
    mask: Bool[Tensor, "batch keys"] | None = None,
    segment_ids: Int[Tensor, "batch keys"] | None = None,
) -> Bool[Tensor, "batch queries keys"] | None:
    """True where a query sees a key, or None if causality alone decides.

    The queries are the last of the keys. A padded query sees itself, since a row that sees
    nothing gives NaN on some devices and costs accuracy on an NPU.
    """
    given = mask if mask is not None else segment_ids
    if given is None:
        return None
    slots = torch.arange(given.shape[1])
    distance = slots[-queries:, None] - slots
    visible = distance >= 0
    if mask is not None:
        visible = visible & mask[:, None, :]
    if segment_ids is not None:
        visible = visible & (segment_ids[:, -queries:, None] == segment_ids[:, None, :])
    return visible | (distance == 0)


def _experts(noise: _Noise) -> Iterator[Sample]:
    weights = noise(_EXPERTS, _WIDTH, 192, std=_WIDTH**-0.5)
    for label, tokens, k in (("1100 tokens, top 2", 1100, 2), ("1 token, top 1", 1, 1)):
        logits = noise.float32(tokens, _EXPERTS)
        logits[:, 3] -= 20  # This expert gets no rows.
        gates, chosen = experts.gating(logits, k)
        x = noise(tokens, _WIDTH)
        rows, row_indices = experts.permute(x, chosen)
        yield Sample("gating", label, (logits, k))
        yield Sample("count_rows", label, (chosen, _EXPERTS))
        yield Sample("permute", label, (x, chosen))
        yield Sample("unpermute", label, (noise(*rows.shape), row_indices, gates))
        yield Sample("grouped_matmul", label, (rows, weights, experts.count_rows(chosen, _EXPERTS)))


def _mixers(noise: _Noise) -> Iterator[Sample]:
    length, size = 300, 16
    slot = torch.arange(length)
    lengths = torch.tensor([[length], [230]])
    documents = {"segment_ids": slot.minimum(lengths - 1) // 130}
    layout = documents | {"mask": slot < lengths}
    label = "padding and documents"
    conv = (noise(2, length, _WIDTH), noise(4, _WIDTH), noise(_WIDTH))
    yield Sample("causal_conv", label, conv, documents | {"lengths": lengths[:, 0]})
    for name, channels, rates, groups in (
        ("mamba2", (_HEADS, 32), (_HEADS,), (2,)),
        ("mamba1", (96,), (96, size), ()),
    ):
        x, dt = noise(2, length, *channels), noise(2, length, channels[0], std=0.1).abs()
        A, state = -noise.float32(*rates).exp(), noise.float32(2, *channels, size)
        B, C = (noise(2, length, *groups, size) for _ in range(2))
        yield Sample(f"{name}_scan", label, (x, dt, A, B, C), layout | {"initial_state": state})
        yield Sample(f"{name}_step", "1 token", (x[:, 0], dt[:, 0], A, B[:, 0], C[:, 0], state))
    keys, values = (2, length, 2, size), (2, length, _HEADS, 32)
    decay, beta = -noise.float32(*values[:3]).abs() / 8, noise.float32(*values[:3]).sigmoid()
    rule = noise(*keys), noise(*keys) + 1, noise(*values), decay, beta
    state = noise.float32(2, _HEADS, size, 32)
    yield Sample("delta_scan", label, rule, layout | {"initial_state": state})
    yield Sample("delta_step", "1 token", (*(part[:, 0] for part in rule), state))
