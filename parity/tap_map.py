"""From a caller's map of tap names and patterns to one submodule for each tap point."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, TypeAlias

from jaxmodel.config import ModelConfig
from jaxmodel.support.errors import InputError, suggestion
from parity.taps import comparable_names, unknown_tap

if TYPE_CHECKING:
    from torch import nn


@dataclasses.dataclass(frozen=True)
class Submodule:
    """Where a tap point is in a module of your own, if a name alone does not say it.

    Attributes:
        name: As in `named_modules()`, or a pattern with `*`. "" is the module itself.
        input: Take what the submodule is given, in place of what it returns.
        item: An index or key in a result that has several parts; with `input`, an argument's
            position or keyword. By default it is the first tensor of a fitting shape.
        call: Which of its calls in one forward pass, from 0.
    """

    name: str
    _: dataclasses.KW_ONLY
    input: bool = False
    item: int | str | None = None
    call: int | None = None


TapMap: TypeAlias = "Mapping[str, str | Submodule | nn.Module]"


def resolve(
    taps: TapMap, config: ModelConfig, modules: Mapping[str, object], start: str | None
) -> dict[str, Submodule]:
    """Each tap point's place, in the order of the taps. A name overrides a pattern."""
    if not isinstance(taps, Mapping) or not all(isinstance(key, str) for key in taps):
        raise InputError("taps must map tap names to submodules, as {'layers.0': 'blocks.0'} does")
    ours, found = comparable_names(config, start), {}
    for key in sorted(taps, key=lambda key: "*" not in key):
        place = _place(key, taps[key], modules)
        names, paths = _matching(key, ours), _matching(place.name, modules)
        if not names:
            raise unknown_tap(key, config, start)
        if not paths:
            known = _starred(modules) if "*" in place.name else modules
            raise InputError(
                f"taps[{key!r}]: the module has no submodule {place.name!r}; "
                + suggestion(place.name, filter(None, known))
            )
        for name, path in _pairs(key, place.name, names, paths):
            found[name] = dataclasses.replace(place, name=path)
    return {name: found[name] for name in ours if name in found}


def _place(key: str, value: object, modules: Mapping[str, object]) -> Submodule:
    if isinstance(value, str):
        return Submodule(value)
    if isinstance(value, Submodule):
        if not isinstance(value.name, str):
            raise InputError(f"taps[{key!r}]: give Submodule a name, as in named_modules()")
        if value.call is not None and not (isinstance(value.call, int) and value.call >= 0):
            raise InputError(f"taps[{key!r}]: call= is a whole number from 0, not {value.call!r}")
        if not value.name and (value.input or value.call is not None):
            raise InputError(f"taps[{key!r}]: input= and call= need the name of a submodule")
        return value
    for name, module in modules.items():
        if module is value:
            return Submodule(name)
    raise InputError(
        f"taps[{key!r}] must be a submodule of the module, its name or a parity.Submodule, "
        f"not this {type(value).__name__}"
    )


def _starred(names: Iterable[str]) -> set[str]:
    return {re.sub(r"\b\d+\b", "*", name) for name in names}


def _matching(pattern: str, names: Iterable[str]) -> list[str]:
    """The names that fit, where `*` is one part of a name."""
    expression = re.compile("[^.]+".join(map(re.escape, pattern.split("*"))))
    return [name for name in names if expression.fullmatch(name)]


def _numbers(name: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", name)))


def _pairs(key: str, pattern: str, names: list[str], paths: list[str]) -> Iterable[tuple[str, str]]:
    paths = sorted(paths, key=_numbers)
    if "*" not in pattern:  # One submodule that several layers share.
        paths *= len(names)
    if len(names) == len(paths):
        return zip(names, paths, strict=True)
    by_number = {_numbers(path): path for path in paths}
    if len(names) < len(paths) == len(by_number) and "*" in key:
        if all(_numbers(name) in by_number for name in names):
            return [(name, by_number[_numbers(name)]) for name in names]
    elif key == "layers.*" and len(names) % len(paths) == 0:  # A block holds several of our layers.
        step = len(names) // len(paths)
        return zip(names[step - 1 :: step], paths, strict=True)
    raise InputError(
        f"taps[{key!r}] names {len(names)} tap points, and {pattern!r} {len(paths)} submodules; "
        "name them one by one"
    )
