"""The gated delta rule and its single step. Decays and states are float32 for any input."""

import torch
from jaxtyping import Bool, Float, Float32, Int
from torch import Tensor

from torch_bridge.ops.elementwise import cast, constant, multiply, tracks_gradients
from torch_bridge.ops.scan import LEAST_EXPONENT, chunk_spans, span_ids

_CHUNK, _NORM_EPS = 64, 1e-6
_CPU_BUDGET, _ACCELERATOR_BUDGET = 2**19, 2**24  # About the elements of one temporary.

State = Float32[Tensor, "batch heads key_dim width"]


def delta_scan(
    q: Float[Tensor, "batch seq key_heads key_dim"],
    k: Float[Tensor, "batch seq key_heads key_dim"],
    v: Float[Tensor, "batch seq heads width"],
    log_decay: Float32[Tensor, "batch seq heads"],
    beta: Float32[Tensor, "batch seq heads"],
    *,
    initial_state: State | None = None,
    mask: Bool[Tensor, "batch seq"] | None = None,
    segment_ids: Int[Tensor, "batch seq"] | None = None,
    chunk_size: int | None = None,
) -> tuple[Float[Tensor, "batch seq heads width"], State]:
    """`delta_step` for each token, as chunked matmuls. The options are those of `mamba2_scan`."""
    batch, length, heads, width = v.shape
    (log_decay, beta), chunk = rates(log_decay, beta, mask), chunk_size or _CHUNK
    state = (
        beta.new_zeros(batch, heads, k.shape[3], width) if initial_state is None else initial_state
    )
    budget = _CPU_BUDGET if v.is_cpu else _ACCELERATOR_BUDGET
    at_once = max(budget // (batch * heads * chunk * max(chunk, width, k.shape[3])), 1)
    outputs = []
    for span in chunk_spans(length, chunk, at_once):
        ids = span_ids(segment_ids, span)
        operands = (part[:, span] for part in (q, k, v, log_decay, beta))
        y, state = _scan_chunks(*operands, state=state.float(), ids=ids, chunk=chunk)
        outputs.append(cast(y, v.dtype))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1), state


def rates(log_decay: Tensor, beta: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """With a floor on the decay, and with padding that neither decays nor writes."""
    log_decay = log_decay.clamp(min=LEAST_EXPONENT)
    if mask is None:
        return log_decay, beta
    return log_decay * mask.unsqueeze(-1), beta * mask.unsqueeze(-1)


def _scan_chunks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    *,
    state: State,
    ids: Int[Tensor, "batch 1+seq"] | None,
    chunk: int,
) -> tuple[Float32[Tensor, "batch seq heads width"], State]:
    """Several chunks of one length. Inside, the leading axes are (batch, chunks, heads)."""
    chunk, (q, k) = min(chunk, v.shape[1]), _for_each_head(q, k, v.shape[2])
    q, k, v, total, beta = (
        part.float().unflatten(1, (-1, chunk)).transpose(2, 3).contiguous()
        for part in (q, k, v, log_decay, beta)
    )
    total, beta = total.cumsum(-1).unsqueeze(-1), beta.unsqueeze(-1)
    # Above the diagonal the exponent is positive and would overflow, so it is clamped first.
    pairs = (total - total.mT).clamp(LEAST_EXPONENT, 0).exp().tril()
    from_start = total.clamp(min=LEAST_EXPONENT).exp()
    if ids is not None:
        own = ids[:, 1:].reshape(len(ids), -1, 1, chunk, 1)
        pairs = pairs * (own == own.mT)
        from_start = from_start * (own == ids[:, :-1:chunk].reshape(len(ids), -1, 1, 1, 1))
    inverse = _unit_lower_inverse(beta * (k @ k.mT) * pairs) * beta.mT
    # A token writes `added - erased @ state`, with the state from before its chunk.
    added, erased = inverse @ v, inverse @ (k * from_start)
    reads, writers = (q @ k.mT) * pairs, (k * pairs[..., -1, :, None]).mT
    parts, outputs = (added, erased, q * from_start, reads, writers, from_start[..., -1:, :]), []
    for add, erase, query, read, writer, decay in zip(*(x.unbind(1) for x in parts), strict=True):
        writes = add - erase @ state
        outputs.append((query @ state + read @ writes).transpose(1, 2))
        state = torch.addcmul(writer @ writes, state, decay)
    return torch.cat(outputs, 1), state


def _unit_lower_inverse(lower: Float32[Tensor, "*batch size size"]) -> Tensor:
    """`(I + lower)⁻¹` from what lies below the diagonal, doubling the inverted blocks each turn.

    A triangular solve would leave an NPU's matrix unit idle, and a product of powers of `lower`
    loses every digit on nearly equal keys.
    """
    index = torch.arange(lower.shape[-1], device=lower.device, dtype=torch.int32)
    inverse = (index[:, None] == index).float()
    for level in range((len(index) - 1).bit_length()):
        block = index // 2**level
        corners = lower * ((block[:, None] == block + 1) & (block % 2 == 0))
        inverse = inverse - (inverse @ corners @ inverse if level else corners)
    return inverse


def delta_step(
    q: Float[Tensor, "batch key_heads key_dim"],
    k: Float[Tensor, "batch key_heads key_dim"],
    v: Float[Tensor, "batch heads width"],
    log_decay: Float32[Tensor, "batch heads"],
    beta: Float32[Tensor, "batch heads"],
    state: State,
) -> Float[Tensor, "batch heads width"]:
    """`S = exp(log_decay) S`, then `S += beta k (v - Sᵀ k)ᵀ` and `y = Sᵀ q / sqrt(key_dim)`.

    q and k are first given unit length. It updates `state` in place.
    """
    q, k = (part.unsqueeze(-2) for part in _for_each_head(q, k, v.shape[1]))
    state.mul_(log_decay.exp()[..., None, None])
    read = k @ (state.clone() if tracks_gradients(k, state) else state)  # Its gradient needs it.
    state.addcmul_(k.mT, beta[..., None, None] * (v.unsqueeze(-2) - read))
    return cast((q @ state).squeeze(-2), v.dtype)


def unit_length(x: Tensor, dtype: torch.dtype) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    factor = torch.addcmul(constant(_NORM_EPS, x.device), length, length).rsqrt_()
    return multiply(x, factor, dtype)


def _for_each_head(q: Tensor, k: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """The normalised float32 queries and keys, one for each value head."""
    both = unit_length(torch.stack([q, k]), torch.float32)
    copies = both.unsqueeze(-2).expand(*both.shape[:-1], heads // k.shape[-2], -1)
    q, k = copies.flatten(-3, -2)
    return q * k.shape[-1] ** -0.5, k
