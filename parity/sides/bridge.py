"""The PyTorch bridge as the candidate."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from jaxmodel.config.weights import weight_specs
from parity.report import Weight
from parity.sides.noise import disturbed
from parity.sketches import GRADIENT_WIDTH, sketch
from parity.taps import Trace, joined, pieces, residual_before, tapped
from torch_bridge.layers.dense import Branch
from torch_bridge.model import Model
from torch_bridge.switches import KERNELS


def to_trace(taps: Mapping[str, Tensor]) -> Trace:
    """Copies on the host, in float32."""
    arrays = {name: tap.detach().cpu() for name, tap in taps.items()}
    return {
        k: np.array((x.float() if x.is_floating_point() else x).numpy()) for k, x in arrays.items()
    }


@contextlib.contextmanager
def _wrapped(owner: object, method: str, wrapper: Callable) -> Iterator[None]:
    """Calls of one object's method go to `wrapper`, with the method as the first argument."""
    before = {method: vars(owner)[method]} if method in vars(owner) else {}
    vars(owner)[method] = functools.partial(wrapper, getattr(owner, method))
    try:
        yield
    finally:
        del vars(owner)[method]
        vars(owner).update(before)


class Bridge:
    """A `Candidate`. Every run goes through the model's own call, with its hooks and overrides."""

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

    def disturbed(self, size: float, seed: int) -> contextlib.AbstractContextManager[None]:
        return disturbed([m for m in self._twin.modules() if isinstance(m, Branch)], size, seed)

    def decodes_like_a_full_pass(self, length: int) -> bool:
        return True

    def unloaded_weights(self) -> list[Weight]:
        return []

    def notes(self, length: int, *, cache_fails: bool) -> list[str]:
        return []

    @torch.no_grad()
    def run(
        self, tokens: np.ndarray, *, inputs: Trace | None = None, cached: bool = False
    ) -> Trace:
        twin = self._twin
        cache = twin.init_cache(*tokens.shape) if cached else None
        traces = []
        for piece in pieces(tokens.shape[1], cached=cached):
            with self._given(inputs, piece) if inputs else contextlib.nullcontext():
                taps = tapped(twin, twin.forward, tokens[:, piece], cache)[0]
            traces.append(to_trace(taps))
        return joined(traces)

    @contextlib.contextmanager
    def _given(self, inputs: Trace, piece: slice) -> Iterator[None]:
        """Inside the model's own call, give each layer, the final norm and the head its input."""
        twin = self._twin

        def given(name: str, like: Tensor) -> Tensor:
            return torch.tensor(inputs[name][:, piece]).to(like.device, like.dtype)

        def as_sum(name: str, residual: Tensor, update: Tensor | None) -> tuple[Tensor, Any]:
            """The input as a residual and an update, so that a fused add and norm is judged too."""
            whole = given(name, residual)
            if update is None:
                return whole, None
            half = (whole / 2).to(update.dtype)
            return whole - half, half

        def advance(name: str, own: Callable, residual: Tensor, update: Any, *rest: Any) -> Any:
            return own(*as_sum(name, residual, update), *rest)

        def final_norm(own: Callable, update: Tensor, residual: Tensor) -> Any:
            return own(*reversed(as_sum(last, residual, update)))

        def project(own: Callable, hidden: Tensor) -> Tensor:
            return own(given("final_norm" if twin._final_norm else last, hidden))

        last = residual_before(len(twin._layers))
        with contextlib.ExitStack() as stack:
            for index, layer in enumerate(twin._layers):
                wrapper = functools.partial(advance, residual_before(index))
                stack.enter_context(_wrapped(layer, "advance", wrapper))
            if twin._final_norm:
                stack.enter_context(_wrapped(twin._final_norm, "after_adding", final_norm))
            stack.enter_context(_wrapped(twin, "project", project))
            yield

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
