"""An operator with a plain path and a fused one."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from torch_bridge.switches import KERNELS, TRITON_PREFIX


@dataclasses.dataclass(eq=False)
class Operator:
    """Two paths that take the same arguments and give the same results.

    As an attribute of a `Dispatcher`, it is a method that takes those arguments.

    Attributes:
        name: Its key in `switches.KERNELS`.
        limits: Takes the version of torch_npu or Triton, and the arguments. It returns the limit
            that they break, or None.
        writes: The positions of the arguments that both paths update in place.
        unproven: The fused path is taken only where it has proved right, and faster.
        canonical: Takes a result and the arguments, and returns what both paths must agree on.
            It is for kernels that may order a result as they like, or leave part of it unwritten.
    """

    name: str
    plain: Callable[..., Any]
    fused: Callable[..., Any]
    limits: Callable[..., str | None]
    _: dataclasses.KW_ONLY
    writes: tuple[int, ...] = ()
    unproven: bool = False
    canonical: Callable[..., Any] | None = None

    @functools.cached_property
    def in_triton(self) -> bool:
        return KERNELS[self.name].startswith(TRITON_PREFIX)

    def __get__(self, dispatcher: Any, owner: Any = None) -> Callable[..., Any]:
        return functools.partial((dispatcher or owner)._run, self)

    def with_own_state(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The arguments, with copies of those that a call would overwrite."""
        return tuple(arg.clone() if at in self.writes else arg for at, arg in enumerate(args))

    def outcome(self, path: Callable[..., Any], /, *args: Any, **options: Any) -> list[Tensor]:
        """All that one path gives and writes. The arguments stay as they are."""
        args = self.with_own_state(args)
        result = path(*args, **options)
        if self.canonical:
            result = self.canonical(result, *args, **options)
        parts = tree_leaves([result, *(args[at] for at in self.writes)])
        return [part for part in parts if part is not None]
