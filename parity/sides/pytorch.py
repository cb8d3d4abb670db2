"""What the PyTorch sides share: moving taps, noise that imitates rounding, and leaving no trace."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from parity.taps import Trace


def to_host(tap: Tensor) -> np.ndarray:
    """A copy on the host, in float32 unless it holds integers."""
    x = tap.detach().cpu()
    return np.array((x.float() if x.is_floating_point() else x).numpy())


def to_trace(taps: Mapping[str, Tensor]) -> Trace:
    return {name: to_host(tap) for name, tap in taps.items()}


def parts(value: Any) -> dict[Any, Any]:
    """What a result holds, by index or key. A bare tensor has the key None."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {None: value}


def with_part(value: Any, key: Any, part: Tensor) -> Any:
    """A result of the same type, with one of its `parts` replaced."""
    if key is None:
        return part
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)((parts(value) | {key: part}).values())
    if isinstance(value, Mapping | list):
        changed: Any = copy.copy(value)
        changed[key] = part
        return changed
    return dataclasses.replace(value, **{key: part})


@contextlib.contextmanager
def with_noise(branches: Iterable[nn.Module], size: float, seed: int) -> Iterator[None]:
    """Multiply each element that enters or leaves a branch by 1 + N(0, size²)."""
    generator = torch.Generator().manual_seed(seed)

    def noisy(value: Any) -> Any:
        """With noise on its hidden states: the part of that name, or else the first of floats."""
        found = parts(value)
        for key in ["hidden_states"] if "hidden_states" in found else found:
            if isinstance(x := found[key], Tensor) and x.is_floating_point():
                factors = 1 + size * torch.randn(x.shape, generator=generator)
                return with_part(value, key, (x.float() * factors.to(x.device)).to(x.dtype))
        return value

    def before(_: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        return (noisy(args), kwargs) if args else (args, noisy(kwargs))

    def after(_: nn.Module, args: tuple, y: Any) -> Any:
        return noisy(y)

    with contextlib.ExitStack() as hooks:
        for branch in branches:
            hooks.enter_context(branch.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(branch.register_forward_hook(after, prepend=True))
        yield


def _contents(container: dict | list) -> list:
    """A list's items, or a dict's keys and values in turn."""
    if isinstance(container, dict):
        return [part for item in container.items() for part in item]
    return list(container)


@contextlib.contextmanager
def borrowed(module: nn.Module) -> Iterator[None]:
    """Run a module in evaluation mode, then put back its attributes, hooks and buffers.

    The mode is set without `eval()`, which some modules override to merge adapters. Random
    numbers are the same in every run, so that a stray dropout cannot pass for rounding.
    """
    modules = list(module.modules())
    held = [value for one in modules for value in (vars(one), *vars(one).values())]
    containers = [(value, _contents(value)) for value in held if isinstance(value, dict | list)]
    # A cache is often a plain attribute, and not a buffer.
    tensors = [*module.buffers(), *(value for value in held if isinstance(value, Tensor))]
    buffers = [
        (x, x.detach().clone()) for x in tensors if x.layout == torch.strided and not x.is_meta
    ]
    modes = [one.training for one in modules]  # A scripted module keeps its own outside `vars`.
    device = device_of(module)
    devices = [] if device.type == "cpu" else [device]
    try:
        for one in modules:
            one.training = False
        with torch.no_grad(), torch.random.fork_rng(devices, device_type=device.type):
            yield
    finally:
        for one, mode in zip(modules, modes, strict=True):
            one.training = mode
        for container, contents in containers:
            if [*map(id, _contents(container))] != [*map(id, contents)]:
                container.clear()
                if isinstance(container, dict):
                    container.update(zip(contents[::2], contents[1::2], strict=True))
                else:
                    container.extend(contents)
        with torch.inference_mode():
            for buffer, values in buffers:
                if not torch.equal(buffer, values):
                    buffer.copy_(values)


def device_of(module: nn.Module) -> torch.device:
    return next((x.device for x in (*module.parameters(), *module.buffers())), torch.device("cpu"))


def dtypes_of(module: nn.Module) -> set[str]:
    floats = (weight for weight in module.parameters() if weight.is_floating_point())
    return {str(weight.dtype).removeprefix("torch.") for weight in floats}
