"""Modules whose parameters are declared by weight specs, and the joining of such parameters."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from jaxmodel.config.specs import Specs, WeightSpec
from jaxmodel.support.errors import InputError
from torch_bridge.layers.quantization import scales_name, scales_spec
from torch_bridge.layers.source import WeightSource
from torch_bridge.ops import int8, pages
from torch_bridge.ops.families.int8 import to_int8_layout
from torch_bridge.ops.matmul import to_fastest_layout


class WeightedModule(nn.Module):
    """Has a parameter for each weight spec, under the spec's name. They start without gradients.

    Attributes:
        params: Those parameters by name, without the parameters of submodules.
            A weight in int8 has a second one, under its `scales_name`.
        specs: Their specs, with this rank's sizes.
        shard: This rank's part of their axes.
        ops: The model's operators.
        dtype: The type that the model computes in.
        deferred: The type of each matrix that is yet to be copied from where it was stored.
        joined: Every `JoinedWeights` made of its parameters.
    """

    def __init__(self, source: WeightSource, specs: Specs) -> None:
        super().__init__()
        self.ops, self.dtype = source.ops, source.dtype
        self.ranks, self.shard = source.ranks, source.shard
        specs = {name: self.shard.local_spec(spec) for name, spec in specs.items()}
        self.specs = specs | {
            scales_name(name): scales_spec(spec)
            for name, spec in specs.items()
            if source.quantizes(spec)
        }
        self.joined: list[JoinedWeights] = []
        self.deferred = {
            k: source.dtype_of(spec) for k, spec in specs.items() if source.defers(spec)
        }
        self.params = {
            key: nn.Parameter(tensor, requires_grad=False)
            for name, spec in specs.items()
            for key, tensor in source.read(name, spec).items()
        }
        for name, parameter in self.params.items():
            self.register_parameter(name, parameter)

    def copy_deferred(self) -> None:
        """Copy the matrices that no `Linear` has taken."""
        for name in list(self.deferred):
            JoinedWeights(self, [name])

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if self.params.get(name, param) is not param:
            raise InputError(f"{name} cannot be replaced; copy the new values into it")
        super().register_parameter(name, param)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad and not all(map(torch.is_floating_point, self.parameters())):
            raise InputError("int8 weights have no gradients; load without quantize")
        return super().requires_grad_(requires_grad)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name, own in self.params.items():
            given = state_dict.get(prefix + name, own)
            if given.dtype != own.dtype and not (
                given.is_floating_point() and own.is_floating_point()
            ):
                raise InputError(
                    f"{prefix}{name} is {own.dtype}, not {given.dtype}; take the state from a "
                    "model with the same quantize and the same kind of device"
                )
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for parameter in self.params.values():
            if fn(parameter.new_empty(0)).dtype != parameter.dtype:
                raise InputError(
                    "casting would round the decays and routers, which stay float32; "
                    "pass dtype= to load instead"
                )
        super()._apply(fn, recurse)
        for name, parameter in self.params.items():
            # Between some devices PyTorch makes new parameters, and we hold on to the old ones.
            if (moved := self._parameters[name]) is not parameter:
                torch.utils.swap_tensors(parameter, moved)
                self._parameters[name] = parameter
        for joined in self.joined:  # Moving gave each parameter memory of its own.
            joined.join()
        return self


class JoinedWeights:
    """Parameters concatenated along their outputs into one tensor, of which each is a view.

    One matmul then serves q, k and v, while each keeps its name, shape and gradient, and nothing
    is stored twice. Calling it gives that tensor: (inputs, outputs) for matrices, (taps, outputs)
    for convs and (outputs,) for vectors, after the axis of experts if they have one. An embedding
    gives its transpose. A matrix in int8 has the layout of `to_int8_layout`.

    Attributes:
        widths: How many outputs each parameter has.
    """

    def __init__(self, owner: WeightedModule, names: Sequence[str]) -> None:
        specs = [owner.specs[name] for name in names]
        self._parts = [owner.params[name] for name in names]
        traits = {(spec.role, spec.fan_in, spec.top_k, spec.float32) for spec in specs}
        if len(traits) > 1 or len(set(map(torch.is_floating_point, self._parts))) > 1:
            raise ValueError(f"{names} differ in role, inputs or type, so they cannot be joined")
        self._shape = _flat_shape(specs[0], self._parts[0])
        self._role = specs[0].role
        self.widths = [part.shape[-1] for part in self._flat_parts()]
        self.join(*{owner.deferred.pop(name) for name in names if name in owner.deferred})
        owner.joined.append(self)

    def join(self, dtype: torch.dtype | None = None) -> None:
        """Make the parameters views of one tensor: with `dtype`, a new one of that type."""
        # A copy that was made in inference mode has parameters that take no other kind of data.
        with torch.inference_mode(self._parts[0].is_inference()), torch.no_grad():
            whole = self._concatenated().detach() if dtype is None else self._copied(dtype)
            if not whole.is_floating_point():
                whole = to_int8_layout(whole)
            elif self._role == "matrix":
                whole = to_fastest_layout(whole)
            views = int8.unpadded(whole).split(self.widths, -1)
            for part, view in zip(self._parts, views, strict=True):
                part.data = view.T if self._role == "embedding" else view.view(part.shape)
        self._whole = whole
        self._addresses = list(map(Tensor.data_ptr, self._parts))

    def __call__(self) -> Tensor:
        if torch.is_grad_enabled() and any(part.requires_grad for part in self._parts):
            return self._concatenated()
        if self._addresses != list(map(Tensor.data_ptr, self._parts)):
            self.join()  # `weight.data = ...` gave a part memory of its own.
        return self._whole

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_whole"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.join()  # Copying gave each parameter memory of its own.

    def _flat_parts(self) -> list[Tensor]:
        if self._role == "embedding":
            return [part.T for part in self._parts]
        return [part.reshape(self._shape) for part in self._parts]

    def _concatenated(self) -> Tensor:
        parts = self._flat_parts()
        if len(parts) == 1:
            return parts[0]
        if self._role == "matrix":  # Column-major parts then stay so.
            return torch.cat([part.mT for part in parts], -2).mT
        return torch.cat(parts, -1)

    def _copied(self, dtype: torch.dtype) -> Tensor:
        parts = self._flat_parts()
        *each, inputs, _ = parts[0].shape
        whole = pages.empty((*each, sum(self.widths), inputs), dtype).mT
        for columns, part in zip(whole.split(self.widths, -1), parts, strict=True):
            columns.copy_(part)
        return whole


def _flat_shape(spec: WeightSpec, weight: Tensor) -> tuple[int, ...]:
    experts = [len(weight)] if spec.per_expert else []
    inputs = [spec.fan_in] if spec.inputs else []
    return (*experts, *inputs, -1)


def joined_biases(owner: WeightedModule, names: Sequence[str]) -> JoinedWeights | None:
    """The biases of these weights, or None if they have none."""
    biases = [f"{name}_bias" for name in names]
    found = [bias for bias in biases if bias in owner.specs]
    if found and found != biases:
        raise ValueError(f"only some of {names} have a bias, so they cannot be joined")
    return JoinedWeights(owner, biases) if found else None
