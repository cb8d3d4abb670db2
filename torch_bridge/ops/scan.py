"""The scans of Mamba2 and Mamba-1 and their single steps.

Steps, decays and states are float32 whatever the type of the input.
"""

import itertools
import math

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Float32, Int
from torch import Tensor

from torch_bridge.ops.elementwise import cast, constant, multiply, tracks_gradients

_NO_LIMIT = (0.0, math.inf)
# A decay of e^-50 is lost in float32 beside any other term. Below it lie subnormal products and
# the slow path of exp, which cost a CPU several times as much.
LEAST_EXPONENT = -50.0
# The default chunk size, and the approximate limit on the elements of one temporary.
_CPU_SIZES, _ACCELERATOR_SIZES = (64, 2**19), (128, 2**24)


def mamba2_scan(
    x: Float[Tensor, "batch seq heads width"],
    dt: Float[Tensor, "batch seq heads"],
    A_log: Float[Tensor, " heads"],
    B: Float[Tensor, "batch seq groups state"],
    C: Float[Tensor, "batch seq groups state"],
    *,
    D: Float[Tensor, "heads *width"] | None = None,
    dt_bias: Float[Tensor, " heads"] | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = _NO_LIMIT,
    initial_state: Float[Tensor, "batch heads width state"] | None = None,
    mask: Bool[Tensor, "batch seq"] | None = None,
    segment_ids: Int[Tensor, "batch seq"] | None = None,
    chunk_size: int | None = None,
) -> tuple[Float[Tensor, "batch seq heads width"], Float32[Tensor, "batch heads width state"]]:
    """`S = exp(dt A) S + dt x Bᵀ` and `y = S C + D x`, as chunked matmuls.

    Args:
        A_log: `A = -exp(A_log)`.
        initial_state: Feeds the first document of each row.
        mask: True on real tokens. Padding may lie anywhere, and leaves the state as it is.
        segment_ids: They never decrease along a row. Padding has the id of the real token
            before it or, at the start of a row, of the first one.
    """
    batch, length, heads, width = x.shape
    step = _step_size(dt, dt_bias, dt_softplus, dt_limit, mask)
    state = initial_state
    if state is None:
        state = step.new_zeros(batch, heads, width, B.shape[3])
    # A CPU wants its temporaries to stay in its cache, and an accelerator wants few launches.
    chunk, budget = _CPU_SIZES if x.is_cpu else _ACCELERATOR_SIZES
    chunk = chunk_size or chunk
    at_once = max(budget // (batch * heads * max(chunk, width) * max(chunk, B.shape[3])), 1)
    A, D, outputs = -A_log.exp(), _per_head(D), []
    for span in chunk_spans(length, chunk, at_once):
        ids = span_ids(segment_ids, span)
        operands = (part[:, span] for part in (x, step, B, C))
        y, state = _scan_chunks(*operands, A=A, state=state.float(), ids=ids, chunk=chunk)
        y = y.unflatten(0, (batch, -1))
        outputs.append(_skip_and_gate(y, x[:, span].view(y.shape), D).flatten(1, 2))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1), state


def chunk_spans(length: int, chunk: int, at_once: int) -> list[slice]:
    """Slices of at most `at_once` whole chunks each, and then the partial chunk, if any."""
    edges = sorted({*range(0, length, chunk * at_once), length - length % chunk, length})
    return [slice(*pair) for pair in itertools.pairwise(edges)]


def span_ids(
    segment_ids: Int[Tensor, "batch seq"] | None, span: slice
) -> Int[Tensor, "batch 1+span"] | None:
    """The ids of a span, after that of the token before it. A row's first token repeats its own."""
    if segment_ids is None:
        return None
    before = max(span.start - 1, 0)
    return torch.cat([segment_ids[:, before : before + 1], segment_ids[:, span]], 1)


def _scan_chunks(
    x: Float[Tensor, "batch seq heads width"],
    step: Float32[Tensor, "batch seq heads"],
    B: Float[Tensor, "batch seq groups state"],
    C: Float[Tensor, "batch seq groups state"],
    *,
    A: Float[Tensor, " heads"],
    state: Float32[Tensor, "batch heads width state"],
    ids: Int[Tensor, "batch 1+seq"] | None,
    chunk: int,
) -> tuple[
    Float32[Tensor, "batch*chunks chunk heads width"], Float32[Tensor, "batch heads width state"]
]:
    """Scan several chunks of one length at once. `ids` start with the previous token's id.

    Inside, the leading axes are (batch * chunks, groups, heads of a group).
    """
    shape, chunk, by_group = x.shape, min(chunk, x.shape[1]), (B.shape[2], -1)
    x, step, B, C = (part.reshape(-1, chunk, *part.shape[2:]) for part in (x, step, B, C))
    B, C = B.float().transpose(1, 2), C.float().transpose(1, 2)
    x = (x.float() if x.is_cpu else x).unflatten(2, by_group).transpose(1, 2)  # Token, then head.
    step = step.transpose(1, 2).contiguous().unflatten(1, by_group)
    total = (step * A.view(*by_group, 1)).cumsum(-1)
    decay_from_start, decay_to_end = (
        exponent.clamp(min=LEAST_EXPONENT).exp_() for exponent in (total, total[..., -1:] - total)
    )
    scores = (C @ B.mT).tril_().unsqueeze(2)
    if ids is not None:
        chunk_ids = ids[:, 1:].reshape(-1, 1, 1, chunk)
        scores = scores * (chunk_ids.unsqueeze(-1) == chunk_ids.unsqueeze(-2))
        decay_from_start = decay_from_start * (chunk_ids == ids[:, :-1:chunk].reshape(-1, 1, 1, 1))
        decay_to_end = decay_to_end * (chunk_ids == chunk_ids[..., -1:])
    # A product is laid out like its first factor, so neither of these matmuls copies an operand.
    y = _decayed(scores, total) @ (step.unsqueeze(-1) * x.transpose(2, 3))
    added = (x * (step * decay_to_end).mT.unsqueeze(-1)).flatten(3).mT @ B
    start_states = []
    for new, chunk_decay in zip(
        added.view(shape[0], -1, *state.shape[1:]).unbind(1),
        decay_from_start[..., -1].reshape(shape[0], -1, shape[2], 1, 1).unbind(1),
        strict=True,
    ):
        start_states.append(state)
        state = torch.addcmul(new, state, chunk_decay)
    from_state = (C @ torch.stack(start_states, 1).view(added.shape).mT).view(x.shape)
    y.addcmul_(from_state.transpose(2, 3), decay_from_start.unsqueeze(-1))
    return y.flatten(1, 2).transpose(1, 2), state


def _decayed(
    scores: Float32[Tensor, "*batch chunk chunk"], total: Float32[Tensor, "*batch chunk"]
) -> Float32[Tensor, "*batch chunk chunk"]:
    """Lower-triangular scores, each times the decay between its two tokens.

    Above the diagonal the exponent is positive, and `exp` would overflow.
    """
    exponents = total.unsqueeze(-1) - total.unsqueeze(-2)
    if total.is_cpu:
        return exponents.clamp_(LEAST_EXPONENT, 0).exp_() * scores
    # `elu` is `exp - 1` below zero and finite above, which saves a pass over the largest tensor.
    return torch.addcmul(scores, scores, F.elu(exponents, inplace=True))


def mamba2_step(
    x: Float[Tensor, "batch heads width"],
    dt: Float[Tensor, "batch heads"],
    A_log: Float[Tensor, " heads"],
    B: Float[Tensor, "batch groups state"],
    C: Float[Tensor, "batch groups state"],
    state: Float[Tensor, "batch heads width state"],
    *,
    D: Float[Tensor, "heads *width"] | None = None,
    dt_bias: Float[Tensor, " heads"] | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = _NO_LIMIT,
) -> Float[Tensor, "batch heads width"]:
    """`mamba2_scan` for one token. It updates `state`, which is float32, in place."""
    batch, groups, size = B.shape
    step = _step_size(dt, dt_bias, dt_softplus, dt_limit).unsqueeze(-1)
    state.mul_(_decay(step, A_log.unsqueeze(-1)).unsqueeze(-1))
    by_group = state.view(batch, groups, -1, size)
    by_group.addcmul_((x * step).reshape(batch, groups, -1, 1), B.unsqueeze(2))
    y = (cast(C, torch.float32).unsqueeze(2) @ by_group.mT).view(x.shape)
    return _skip_and_gate(y, x, _per_head(D))


def mamba1_scan(
    x: Float[Tensor, "batch seq channels"],
    dt: Float[Tensor, "batch seq channels"],
    A_log: Float[Tensor, "channels state"],
    B: Float[Tensor, "batch seq state"],
    C: Float[Tensor, "batch seq state"],
    *,
    D: Float[Tensor, " channels"] | None = None,
    z: Float[Tensor, "batch seq channels"] | None = None,
    dt_bias: Float[Tensor, " channels"] | None = None,
    dt_softplus: bool = False,
    initial_state: Float[Tensor, "batch channels state"] | None = None,
    mask: Bool[Tensor, "batch seq"] | None = None,
    segment_ids: Int[Tensor, "batch seq"] | None = None,
    chunk_size: int | None = None,
) -> tuple[Float[Tensor, "batch seq channels"], Float32[Tensor, "batch channels state"]]:
    """`mamba2_scan` with a decay for each entry of the state, and `y` gated by `silu(z)`.

    That leaves no matmul form, so each token costs one multiply-add, and all else is computed a
    chunk at a time.
    """
    step = _step_size(dt, dt_bias, dt_softplus, None, mask)
    state = step.new_zeros(len(x), *A_log.shape) if initial_state is None else initial_state.float()
    state, rates = state.mT, -A_log.T.contiguous().exp()  # The long axis goes last, to vectorise.
    chunk = chunk_size or (16 if x.device.type == "cpu" else 128)
    continues = None
    if segment_ids is not None:
        continues = segment_ids == torch.cat([segment_ids[:, :1], segment_ids[:, :-1]], 1)
    inputs, B, C = x * step, B.float(), C.float()
    outputs = []
    for start in range(0, x.shape[1], chunk):
        span = slice(start, start + chunk)
        decays = (step[:, span, None] * rates).exp_()
        if continues is not None:
            decays = decays * continues[:, span, None, None]
        added = inputs[:, span, None] * B[:, span, :, None]
        states = _each_state(state, decays, added)
        outputs.append((C[:, span, None] @ states).squeeze(2))
        state = states[:, -1]
    return _skip_and_gate(torch.cat(outputs, 1), x, D, z), state.mT


def _each_state(state: Tensor, decays: Tensor, added: Tensor) -> Tensor:
    """`state = decay * state + new` along axis 1. Without gradients, it overwrites `added`."""
    pairs = zip(decays.unbind(1), added.unbind(1), strict=True)
    if tracks_gradients(state, decays, added):
        return torch.stack([state := torch.addcmul(new, decay, state) for decay, new in pairs], 1)
    for decay, new in pairs:
        state = new.addcmul_(decay, state)
    return added


def mamba1_step(
    x: Float[Tensor, "batch channels"],
    dt: Float[Tensor, "batch channels"],
    A_log: Float[Tensor, "channels state"],
    B: Float[Tensor, "batch state"],
    C: Float[Tensor, "batch state"],
    state: Float[Tensor, "batch channels state"],
    *,
    D: Float[Tensor, " channels"] | None = None,
    z: Float[Tensor, "batch channels"] | None = None,
    dt_bias: Float[Tensor, " channels"] | None = None,
    dt_softplus: bool = False,
) -> Float[Tensor, "batch channels"]:
    """`mamba1_scan` for one token. It updates `state`, which is float32, in place."""
    step = _step_size(dt, dt_bias, dt_softplus, None)
    state.mul_(_decay(step.unsqueeze(-1), A_log)).addcmul_((x * step).unsqueeze(-1), B.unsqueeze(1))
    return _skip_and_gate((cast(C, torch.float32).unsqueeze(1) @ state.mT).squeeze(1), x, D, z)


def _decay(step: Tensor, A_log: Tensor) -> Tensor:
    return torch.addcmul(constant(0.0, step.device), step, A_log.exp(), value=-1).exp_()


def _step_size(
    dt: Tensor,
    bias: Tensor | None,
    softplus: bool,
    limit: tuple[float, float] | None,
    mask: Tensor | None = None,
) -> Tensor:
    step = cast(dt, torch.float32) if bias is None else dt + cast(bias, torch.float32)
    if softplus:
        step = F.softplus(step)
    if limit is not None and not (softplus and limit == _NO_LIMIT):
        step = step.clamp(*limit)
    return step if mask is None else step * mask.unsqueeze(-1)


def _per_head(D: Tensor | None) -> Tensor | None:
    return None if D is None else D.reshape(D.shape[0], -1)


def _skip_and_gate(y: Tensor, x: Tensor, D: Tensor | None, z: Tensor | None = None) -> Tensor:
    """`(y + D x) * silu(z)`, in the type of `x`. It overwrites `y`."""
    if D is not None:
        y = y.addcmul_(x, D)
    if z is not None:
        return multiply(y, F.silu(cast(z, torch.float32)), x.dtype)
    return y.to(x.dtype, memory_format=torch.contiguous_format)
