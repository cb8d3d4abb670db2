"""The PyTorch bridge as the candidate."""

from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from jaxmodel.config.weights import weight_specs
from parity.sketches import GRADIENT_WIDTH, sketch
from parity.taps import Trace, joined, pieces, residual_before
from torch_bridge.model import Model
from torch_bridge.switches import KERNELS


def to_trace(taps: Mapping[str, Tensor]) -> Trace:
    """Copies on the host, in float32. Counts, which have no token axis, are left out."""
    arrays = {name: tap.detach().cpu() for name, tap in taps.items() if tap.ndim}
    return {
        k: np.array((x.float() if x.is_floating_point() else x).numpy()) for k, x in arrays.items()
    }


class Bridge:
    """A `Candidate` that also has gradients."""

    name = "torch_bridge"

    def __init__(self, twin: Model) -> None:
        self._twin = twin

    def describe(self) -> str:
        twin = self._twin
        fused = dict.fromkeys(path.operator for path in twin.ops.paths() if path.fused)
        return (
            f"torch_bridge with PyTorch {torch.__version__} on {twin.device}, "
            f"{str(twin.dtype).removeprefix('torch.')}, "
            + (f"fused {', '.join(fused)}" if fused else "plain operators")
        )

    @torch.no_grad()
    def run(
        self, tokens: np.ndarray, *, inputs: Trace | None = None, cached: bool = False
    ) -> Trace:
        if inputs is not None:
            return self._alone(tokens, inputs, cached)
        cache = self._twin.init_cache(*tokens.shape) if cached else None
        traces = []
        for piece in pieces(tokens.shape[1], cached=cached):
            out = self._twin(tokens[:, piece], cache=cache, taps=True)
            traces.append(to_trace(out.aux | {"logits": out.logits}))
        return joined(traces)

    def _alone(self, tokens: np.ndarray, inputs: Trace, cached: bool) -> Trace:
        twin = self._twin
        trace: Trace = {}
        for index, layer in enumerate(twin._layers):
            x, name = inputs[residual_before(index)], f"layers.{index}"
            cache = layer.init_cache(*tokens.shape) if cached else None
            traces = []
            for piece in pieces(tokens.shape[1], cached=cached):
                hidden, cache, aux = layer.run(torch.tensor(x[:, piece]), cache=cache, taps=True)
                traces.append(to_trace({f"{name}.{k}": v for k, v in aux.items()} | {name: hidden}))
            trace |= joined(traces)

        def given(name: str) -> Tensor:
            return torch.tensor(inputs[name]).to(twin.device, twin.dtype)

        last = residual_before(len(twin.layers))
        ends = {"logits": twin.project(given("final_norm" if twin._final_norm else last))}
        if twin._final_norm:
            ends["final_norm"] = twin._final_norm(given(last))
        return trace | to_trace(ends)

    @torch.enable_grad()
    def gradients(self, tokens: np.ndarray) -> dict[str, np.ndarray]:
        """Sketches of the next-token loss's gradients. The model is left as it was."""
        twin, specs = self._twin, weight_specs(self._twin.config)
        weights = {name: w for name, w in twin.weights().items() if specs[name].trainable}
        frozen, plain = [w for w in weights.values() if not w.requires_grad], twin.ops.plain
        try:
            twin.ops.plain = frozenset(KERNELS)
            for weight in frozen:
                weight.requires_grad_(True)
            logits = twin(tokens).logits[:, :-1]
            targets = torch.tensor(tokens[:, 1:]).to(logits.device, torch.long)
            loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
            gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
        finally:
            twin.ops.plain = plain
            for weight in frozen:
                weight.requires_grad_(False)
        return {
            name: sketch(gradient.float().cpu().numpy(), GRADIENT_WIDTH)
            for name, gradient in zip(weights, gradients, strict=True)
        }
