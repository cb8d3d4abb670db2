"""The PyTorch bridge as the candidate."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from jaxmodel.config.weights import weight_specs
from parity.candidate import Candidate, Quantized
from parity.inputs import float_weights
from parity.layouts import PLAIN, Layout
from parity.sides.pytorch import to_trace, with_noise
from parity.sketches import GRADIENT_WIDTH, sketch
from parity.taps import (
    Trace,
    call_slices,
    call_with_taps,
    concatenate_traces,
    empty_caches,
    residual_before,
    takes,
)
from torch_bridge.layers.base import Branch
from torch_bridge.layers.quantization import takes_int8
from torch_bridge.model import Model
from torch_bridge.switches import KERNELS


@contextlib.contextmanager
def _wrapping(owner: object, method: str, wrapper: Callable) -> Iterator[None]:
    """Calls of one object's method go to `wrapper`, with the method as the first argument."""
    before = {method: vars(owner)[method]} if method in vars(owner) else {}
    vars(owner)[method] = functools.partial(wrapper, getattr(owner, method))
    try:
        yield
    finally:
        del vars(owner)[method]
        vars(owner).update(before)


class Bridge(Candidate):
    """Every run goes through the model's own call, with its hooks and overrides."""

    name = "torch_bridge"

    def __init__(self, model: Model, *, live: bool = True) -> None:
        self._model, self._live = model, live

    def describe(self) -> str:
        model = self._model
        fused = dict.fromkeys(path.operator for path in model.ops.paths() if path.fused)
        return (
            f"torch_bridge with PyTorch {torch.__version__} on {model.device}, "
            f"{str(model.dtype).removeprefix('torch.')}, "
            + (f"{model.quantize} weights, " if model.quantize else "")
            + (f"fused {', '.join(fused)}" if fused else "plain operators")
        )

    def with_noise(self, size: float, seed: int) -> contextlib.AbstractContextManager[None]:
        return with_noise([m for m in self._model.modules() if isinstance(m, Branch)], size, seed)

    def decodes_like_a_full_pass(self, length: int) -> bool:
        return True

    def in_int8(self) -> Quantized | None:
        if not self._model.quantize:
            return None
        specs = weight_specs(self._model.config)
        names = frozenset(name for name, spec in specs.items() if takes_int8(spec))
        return Quantized(float_weights(self._model), names, has_original=not self._live)

    def refusal(self, layout: Layout, shape: tuple[int, ...]) -> str | None:
        if takes(self._model.forward, layout.arguments()):
            return None
        return f"{type(self._model).__name__}.forward takes no {' and '.join(layout.arguments())}"

    @torch.no_grad()
    def run(
        self,
        tokens: np.ndarray,
        *,
        layout: Layout = PLAIN,
        inputs: Trace | None = None,
        cached: bool = False,
    ) -> Trace:
        model = self._model
        caches = empty_caches(model, tokens, cached=cached)
        traces = []
        for span in call_slices(tokens.shape[1], cached=cached):
            real, given = layout.real(tokens.shape)[:, span], layout.arguments(span)
            with self._replacing_inputs(inputs, span, real) if inputs else contextlib.nullcontext():
                taps = call_with_taps(model, model.forward, tokens[:, span], caches, **given)[0]
            traces.append(to_trace(taps))
        return concatenate_traces(traces)

    @contextlib.contextmanager
    def _replacing_inputs(self, inputs: Trace, span: slice, real: np.ndarray) -> Iterator[None]:
        """Inside the model's own call, give each layer, the final norm and the head its input."""
        model = self._model

        in_front = np.sort(real, axis=1)[:, ::-1]  # Where the layers have the real tokens.

        def recorded(name: str, own: Tensor, places: np.ndarray = in_front) -> Tensor:
            """Padding keeps the model's own values."""
            values = np.zeros_like(inputs[name][:, span])
            values[places] = inputs[name][:, span][real]
            chosen = torch.tensor(places[..., None].copy()).to(own.device)
            return torch.where(chosen, torch.tensor(values).to(own.device, own.dtype), own)

        def as_sum(name: str, residual: Tensor, update: Tensor | None) -> tuple[Tensor, Any]:
            """The input as a residual and an update, so that a fused add and norm is judged too."""
            whole = recorded(name, residual)
            if update is None:
                return whole, None
            half = (whole / 2).to(update.dtype)
            return whole - half, half

        def run_branches(
            name: str, method: Callable, residual: Tensor, update: Any, *rest: Any
        ) -> Any:
            return method(*as_sum(name, residual, update), *rest)

        def final_norm(last: str, method: Callable, update: Tensor, residual: Tensor) -> Any:
            return method(*reversed(as_sum(last, residual, update)))

        def project(method: Callable, hidden: Tensor) -> Tensor:
            last = "final_norm" if model.final_norm else residual_before(len(model.layers))
            return method(recorded(last, hidden, real))

        blocks: dict[str, Any] = {f"mtp.{index}.": block for index, block in enumerate(model.mtp)}
        with contextlib.ExitStack() as stack:
            for prefix, part in ({"": model} | blocks).items():
                names = [prefix + residual_before(i) for i in range(len(part.layers) + 1)]
                if not inputs.keys() >= set(names):
                    continue
                for name, layer in zip(names, part.layers, strict=False):
                    wrapper = functools.partial(run_branches, name)
                    stack.enter_context(_wrapping(layer, "run_branches", wrapper))
                if part.final_norm:
                    wrapper = functools.partial(final_norm, names[-1])
                    stack.enter_context(_wrapping(part.final_norm, "add_and_normalize", wrapper))
            stack.enter_context(_wrapping(model, "project", project))
            yield

    @torch.enable_grad()
    def gradients(self, tokens: np.ndarray) -> dict[str, np.ndarray]:
        """Sketches of the next-token loss's gradients. The model is left as it was."""
        model, specs = self._model, weight_specs(self._model.config)
        if model.quantize:
            return {}
        weights = {name: w for name, w in model.weights().items() if specs[name].trainable}
        frozen, plain = [w for w in weights.values() if not w.requires_grad], model.ops.plain
        try:
            model.ops.plain = frozenset(KERNELS)
            for weight in frozen:
                weight.requires_grad_(True)
            logits = model(tokens).logits[:, :-1]
            targets = torch.tensor(tokens[:, 1:]).to(logits.device, torch.long)
            loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
            gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
        finally:
            model.ops.plain = plain
            for weight in frozen:
                weight.requires_grad_(False)
        return {
            name: sketch(gradient.float().cpu().numpy(), GRADIENT_WIDTH)
            for name, gradient in zip(weights, gradients, strict=True)
        }
