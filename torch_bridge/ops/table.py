"""The operators that a model calls."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from torch_bridge.ops import conv, delta, elementwise, experts, scan
from torch_bridge.ops.paths import Dispatcher
from torch_bridge.switches import KERNELS


class Operators(Dispatcher):
    """One model's operators. `Operators(plain="rotary")` keeps one off the fused path."""

    # These have no fused form.
    layer_norm = staticmethod(elementwise.layer_norm)
    count_rows = staticmethod(experts.count_rows)
    causal_conv = staticmethod(conv.causal_conv)
    mamba2_scan = staticmethod(scan.mamba2_scan)
    mamba2_step = staticmethod(scan.mamba2_step)
    mamba1_scan = staticmethod(scan.mamba1_scan)
    mamba1_step = staticmethod(scan.mamba1_step)
    delta_scan = staticmethod(delta.delta_scan)
    delta_step = staticmethod(delta.delta_step)

    def rms_norm(
        self, x: Float[Tensor, "*batch width"], scale: Float[Tensor, " width"], eps: float
    ) -> Float[Tensor, "*batch width"]:
        """RMSNorm over the last axis. For a zero-centred norm, pass `1 + scale`."""
        return self._run("rms_norm", x, scale, eps)

    def add_rms_norm(
        self,
        x: Float[Tensor, "*batch width"],
        residual: Float[Tensor, "*batch width"],
        scale: Float[Tensor, " width"],
        eps: float,
    ) -> tuple[Float[Tensor, "*batch width"], Float[Tensor, "*batch width"]]:
        """The RMSNorm of `residual + x`, in the type of `x`, and that sum."""
        return self._run("add_rms_norm", x, residual, scale, eps)

    def gated_rms_norm(
        self,
        x: Float[Tensor, "*batch width"],
        gate: Float[Tensor, "*batch width"] | None,
        scale: Float[Tensor, " width"],
        eps: float,
        *,
        group_size: int | None = None,
        norm_before_gate: bool = False,
    ) -> Float[Tensor, "*batch width"]:
        """Mamba2's norm: an RMSNorm of each `group_size` channels, gated by `silu(gate)`."""
        y = x.float()
        if gate is not None and not norm_before_gate:
            y = F.silu(gate.float()).mul_(y)
        if group_size in (None, x.shape[-1]):
            y = self.rms_norm(y, scale, eps)
        else:
            # Given a scale for each group, the fused kernel would take one mean over them all.
            groups = y.unflatten(-1, (-1, group_size))
            y = self.rms_norm(groups, y.new_ones(groups.shape[-1]), eps).flatten(-2) * scale
        if gate is not None and norm_before_gate:
            y = y * F.silu(gate.float())
        return elementwise.cast(y, x.dtype)

    def rotary(
        self,
        x: Float[Tensor, "batch seq heads width"],
        cos: Float[Tensor, "#batch seq pairs"],
        sin: Float[Tensor, "#batch seq pairs"],
        *,
        interleaved: bool = False,
        magnitude: float | Float[Tensor, "#batch #seq 1 1"] = 1.0,
    ) -> Float[Tensor, "batch seq heads width"]:
        """Rotate the first `2 * pairs` channels of each head, and multiply them by `magnitude`.

        The tables must be true cosines and sines: the fused kernel needs them within [-1, 1].
        """
        width = 2 * cos.shape[-1]
        whole = width == x.shape[-1]
        rotated = self._run("rotary", x if whole else x[..., :width], cos, sin, interleaved)
        if isinstance(magnitude, Tensor) or magnitude != 1:
            rotated = (rotated * magnitude).to(x.dtype)
        return rotated if whole else torch.cat([rotated, x[..., width:]], -1)

    def swiglu(
        self, gate: Float[Tensor, "*batch width"], up: Float[Tensor, "*batch width"]
    ) -> Float[Tensor, "*batch width"]:
        """`silu(gate) * up`."""
        return self._run("swiglu", gate, up)

    def gelu(self, x: Float[Tensor, "*shape"], *, tanh: bool = False) -> Float[Tensor, "*shape"]:
        """The exact GELU, or its tanh approximation."""
        return self._run("gelu", x, tanh)

    def attention(
        self,
        q: Float[Tensor, "batch queries heads width"],
        k: Float[Tensor, "batch slots kv_heads width"],
        v: Float[Tensor, "batch slots kv_heads width"],
        *,
        scale: float,
        length: int | None = None,
        visible: Bool[Tensor, "batch queries length"] | None = None,
    ) -> Float[Tensor, "batch queries heads width"]:
        """Causal grouped-query attention, for prefill and for decoding.

        Args:
            k: With `v`, the whole preallocated cache, not a slice of it.
            length: How many slots are filled; all by default. The queries are the last of them.
            visible: True where a query sees a key. None means plainly causal.
        """
        length = k.shape[1] if length is None else length
        name = "decode_attention" if q.shape[1] == 1 else "prefill_attention"
        return self._run(name, q, k, v, scale, length, visible)

    def gating(
        self, logits: Float[Tensor, "tokens experts"], k: int
    ) -> tuple[Float[Tensor, "tokens k"], Int[Tensor, "tokens k"]]:
        """The k largest values of a float32 softmax over all experts, and those experts.

        Dividing the values by their sum gives the softmax over the chosen experts alone.
        """
        return self._run("gating", logits.float(), k)

    def permute(
        self, x: Float[Tensor, "tokens width"], chosen: Int[Tensor, "tokens k"]
    ) -> tuple[Float[Tensor, "tokens*k width"], Int[Tensor, " tokens*k"]]:
        """A row for each choice, sorted by expert, and the indices that `unpermute` needs.

        Choice j of token t is row `row_indices[t * k + j]`. Within an expert, any order may occur.
        """
        return self._run("permute", x, chosen)

    def unpermute(
        self,
        rows: Float[Tensor, "tokens*k width"],
        row_indices: Int[Tensor, " tokens*k"],
        gates: Float[Tensor, "tokens k"],
    ) -> Float[Tensor, "tokens width"]:
        """Each token's rows, weighted by its gates and summed."""
        return self._run("unpermute", rows, row_indices, gates)

    def grouped_matmul(
        self,
        x: Float[Tensor, "rows inputs"],
        weights: Float[Tensor, "experts inputs outputs"],
        counts: Int[Tensor, " experts"],
    ) -> Float[Tensor, "rows outputs"]:
        """Each expert's rows times its matrix. `counts` must sum to the number of rows."""
        return self._run("grouped_matmul", x, weights, counts)


def operator_names() -> set[str]:
    """Every operator, fusable or not. `attention` counts as its prefill and decoding forms."""
    methods = {name for name in vars(Operators) if not name.startswith("_")}
    return methods - {"attention"} | set(KERNELS)
