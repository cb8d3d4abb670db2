"""One tap point in someone else's module: the hook that reads it, and puts JAX's value there."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jaxmodel.support.errors import InputError
from parity.sides.pytorch import parts, to_host, with_part
from parity.tap_map import Submodule
from parity.views import View, best_reading, views


class Probe:
    """Serves one forward pass.

    Args:
        want: JAX's value, which tells apart the readings that a shape allows.
        scale: A constant factor of ours that the module may apply after this place.
        turn: Which call of the submodule counts, and how many there must be (None for any number).
        replace: Hand JAX's value on, so that the next tap point has only its own error.
    """

    def __init__(
        self,
        name: str,
        place: Submodule,
        want: np.ndarray,
        real: np.ndarray,
        *,
        scale: float = 1,
        turn: tuple[int, int | None] = (0, 1),
        replace: bool = False,
    ) -> None:
        self._name, self._place, self._want, self._real = name, place, want, real
        self._integers = want.dtype.kind in "iu"
        self._scale, self._turn, self._replace = scale, turn, replace and not self._integers
        self._calls, self._value = 0, np.empty(0)
        self._pieces: list[np.ndarray] = []
        self._seen: list[tuple[int, ...]] = []
        self.scaled = False

    def attach(self, module: nn.Module) -> None:
        if self._place.input:
            module.register_forward_pre_hook(self._on_input, with_kwargs=True, prepend=True)
        else:
            module.register_forward_hook(self._on_output, with_kwargs=True)

    def _on_input(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        """The input is replaced in place, since the caller may also hold it as the residual."""
        names = list(inspect.signature(module.forward).parameters)
        given = kwargs | dict(zip(names, args, strict=False))
        found = parts([given.get(name) for name in names]) | parts(args) | given
        if replacement := self.read(found):
            found[replacement[0]].copy_(replacement[1])

    def _on_output(self, _: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> Any:
        if not (replacement := self.read(output)):
            return output
        key, values = replacement
        if any(parts(output)[key] is given for given in (*args, *kwargs.values())):
            parts(output)[key].copy_(values)  # It works in place, and its result may go unused.
            return output
        return with_part(output, key, values)

    def read(self, result: Any) -> tuple[Any, Tensor] | None:
        """Take the tap point from one call. Returns the part to replace, if any, and with what."""
        self._calls += 1
        call, calls = self._turn
        tensors = self._tensors(result)
        self._seen = [tuple(tensor.shape) for tensor in tensors.values()] or self._seen
        for key, tensor in tensors.items():
            if readings := list(self._views(tuple(tensor.shape))):
                if self._calls - 1 != call:
                    return None
                array = to_host(tensor)
                view = self._keep([(array, view) for view in readings])
                if not self._replace:
                    return None
                values = torch.from_numpy(view.written(array, self._want, self._real))
                return key, torch.empty_like(tensor).copy_(values)
        if tensors and calls == 1:
            self._pieces.append(to_host(next(iter(tensors.values()))))
        return None

    def _tensors(self, result: Any) -> dict[Any, Tensor]:
        found, item = parts(result), self._place.item
        aliases = dict(zip(getattr(result, "_fields", ()), found, strict=False))
        if item is None and self._name == "logits" and "logits" in found | aliases:
            item = "logits"
        if item is not None:
            aliases = dict(enumerate(found)) | dict(enumerate(found, -len(found))) | aliases
            key = item if item in found else aliases.get(item, item)
            if key not in found:
                raise InputError(
                    f"taps[{self._name!r}]: {self._where} has no item {item!r}; "
                    f"choose from {', '.join(map(repr, found))}"
                )
            found = {key: found[key]}
        tensors = {key: x for key, x in found.items() if isinstance(x, Tensor)}
        return {key: x for key, x in tensors.items() if x.is_floating_point() != self._integers}

    def _views(self, shape: tuple[int, ...]) -> Iterator[View]:
        for view in views(shape, self._want.shape[-1], self._real, inner=bool(self._place.name)):
            yield from (view._replace(scale=scale) for scale in dict.fromkeys((1, self._scale)))

    def _keep(self, readings: list[tuple[np.ndarray, View]]) -> View:
        array, view = best_reading(readings, self._want, self._real)
        self._value, self.scaled = view.read(array), view.scale != 1
        return view

    @property
    def seen(self) -> str:
        """The shapes that it was offered."""
        return ", ".join(map(str, self._seen))

    @property
    def _where(self) -> str:
        owner = repr(self._place.name) if self._place.name else "the module"
        return f"the {'input' if self._place.input else 'result'} of {owner}"

    def value(self) -> np.ndarray | None:
        """The tap point as (batch, seq, width), or None if the submodule did not run."""
        call, calls = self._turn
        if self._pieces and not self._value.size:  # A loop over rows, chunks or tokens.
            wholes = []
            for join in (np.concatenate, np.stack):
                for axis in (0, 1):
                    with contextlib.suppress(ValueError):
                        wholes.append(join(self._pieces, axis))
            if readings := [(x, view) for x in wholes for view in self._views(x.shape)]:
                self._keep(readings)
                return self._value
        if self._calls <= call:
            return None
        if not self._value.size:
            kind = "integers" if self._integers else "floats"
            raise InputError(
                f"taps[{self._name!r}] needs {kind} of the shape {self._want.shape}, and "
                f"{self._where} has {self.seen or 'none'}; name another"
            )
        if calls is not None and self._calls > calls:
            raise InputError(
                f"taps[{self._name!r}]: {self._place.name!r} runs {self._calls} times in one pass; "
                f"choose one with parity.Submodule({self._place.name!r}, call=0)"
            )
        return self._value
