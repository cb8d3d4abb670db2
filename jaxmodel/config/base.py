"""What every config shares: checked fields, and conversion to and from plain data."""

import dataclasses
import functools
import math
import numbers
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, Union

from jaxmodel.config.fields import AUTO, LARGEST, Effect, OneOf, Rewrite
from jaxmodel.support.errors import InputError, require, suggestion


class Field(NamedTuple):
    """What a field's annotation declares."""

    type: Any
    effect: Effect = Effect.FUNCTION
    rewrite: Rewrite | None = None


@typing.dataclass_transform(frozen_default=True, kw_only_default=True)
class Config:
    """Base of the configs: each subclass is a frozen, hashable, keyword-only dataclass.

    Fields are checked against their annotations when a config is made. A nested config may be
    given as a dict, and a tuple as a list. Where a field takes one of several configs, the
    dict names it under "kind".
    """

    kind: ClassVar[str] = ""
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)

    def __post_init__(self) -> None:
        for name, field in fields_of(type(self)).items():
            object.__setattr__(self, name, _checked(getattr(self, name), field.type, name))
        self._validate()

    def _validate(self) -> None:
        """Check the rules that span several fields."""

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, checked again."""
        return dataclasses.replace(self, **changes)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Build from parsed JSON or TOML. An unknown or missing key is an error."""
        known = fields_of(cls)
        values = {k: v for k, v in data.items() if not (k == "kind" and v == cls.kind)}
        for key in values:
            require(key in known, f"unknown key {key!r}; {suggestion(str(key), known)}")
        for field in dataclasses.fields(cls):
            needed = field.default is dataclasses.MISSING
            require(not needed or field.name in values, f"the key {field.name!r} is missing")
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        """Plain data that `from_dict` reads back, and that strict JSON can hold."""
        tag = {"kind": self.kind} if self.kind else {}
        return tag | {name: plain(getattr(self, name)) for name in fields_of(type(self))}

    def function_fields(self) -> dict[str, Any]:
        """The fields that change the function.

        A subclass that can spell one function in several ways returns one spelling for them all.
        """
        fields = fields_of(type(self)).items()
        return {name: getattr(self, name) for name, f in fields if f.effect is Effect.FUNCTION}


def _read_fields(cls: Any) -> dict[str, Field]:
    hints = typing.get_type_hints(cls, include_extras=True)
    return {field.name: _declared(hints[field.name]) for field in dataclasses.fields(cls)}


fields_of: Callable[[type], dict[str, Field]] = functools.cache(_read_fields)
"""The fields of a config class, by name."""


def _declared(hint: Any) -> Field:
    if typing.get_origin(hint) is not Annotated:
        return Field(hint)
    bare, *marks = typing.get_args(hint)
    field = Field(bare)
    for mark in marks:
        if isinstance(mark, Effect):
            field = field._replace(effect=mark)
        elif isinstance(mark, Rewrite):
            field = field._replace(rewrite=mark)
        else:
            field = field._replace(type=Annotated[bare, mark])
    return field


def plain(value: object) -> Any:
    """A field's value as JSON holds it."""
    if isinstance(value, Config):
        return value.to_dict()
    if isinstance(value, tuple):
        return [plain(item) for item in value]
    return "inf" if value == math.inf else value


def _is_config(hint: object) -> bool:
    return isinstance(hint, type) and issubclass(hint, Config)


def _checked(value: Any, hint: Any, name: str) -> Any:
    """The value in the form that `hint` asks for, or an error that names the field."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated and isinstance(args[1], OneOf):
        return _checked_kind(value, args[1].kinds, name)
    if origin is Annotated:
        allowed = args[1]
        if allowed.auto and value is None:
            return AUTO
        number = _checked(value, args[0], name)
        if not (allowed.low <= number <= allowed.high or (allowed.auto and number == AUTO)):
            raise InputError(f"{name} must be {allowed.wording}, not {value!r}")
        return number
    if origin is Literal:
        if value not in args:
            raise InputError(f"{name} cannot be {value!r}; {suggestion(str(value), args)}")
        return value
    if origin in (Union, types.UnionType):
        return _checked_union(value, args, name)
    if origin is tuple:
        if not isinstance(value, list | tuple):
            raise InputError(f"{name} must be a list, not {value!r}")
        hints = args[:1] * len(value) if args[-1] is Ellipsis else args
        require(len(hints) == len(value), f"{name} needs {len(hints)} values, not {len(value)}")
        return tuple(_checked(item, hints[i], f"{name}[{i}]") for i, item in enumerate(value))
    if _is_config(hint) and isinstance(value, Mapping):
        try:
            return hint.from_dict(value)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
    return _checked_scalar(value, hint, name)


def _checked_union(value: Any, options: tuple[Any, ...], name: str) -> Any:
    if isinstance(value, bool) and bool in options:
        return value
    # TOML has no null, so `false` switches an optional part off.
    if (value is None or value is False) and types.NoneType in options:
        return None
    options = tuple(option for option in options if option not in (bool, types.NoneType))
    if len(options) == 1:
        return _checked(value, options[0], name)
    return _checked_kind(value, {option.kind: option for option in options}, name)


def _checked_kind(value: Any, kinds: Mapping[str, type], name: str) -> Any:
    kind = value.get("kind") if isinstance(value, Mapping) else getattr(value, "kind", None)
    if not isinstance(kind, str) or kind not in kinds:
        raise InputError(f"{name} needs a known 'kind', not {kind!r}; {suggestion('', kinds)}")
    return _checked(value, kinds[kind], name)


def _checked_scalar(value: Any, hint: Any, name: str) -> Any:
    if hint in (int, float):
        if value in ("inf", "Infinity") and hint is float:
            return math.inf
        if isinstance(value, numbers.Real) and not isinstance(value, bool):
            huge = isinstance(value, int) and abs(value) > LARGEST
            if not huge and (hint is float or float(value).is_integer()):
                return int(typing.cast(int, value)) if hint is int else float(value)
    elif isinstance(value, hint):
        return value
    wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
    other = f"a table of settings, or a {hint.__name__}"
    raise InputError(f"{name} must be {wanted.get(hint, other)}, not {value!r}")
