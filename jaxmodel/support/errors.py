"""The one error that bad input raises, and the one warning that notices use."""

import difflib
import importlib
import warnings
from collections.abc import Iterable
from types import ModuleType
from typing import Any


class InputError(ValueError):
    """Something the caller gave is wrong. The message is one line: the cause, then the fix."""


class Notice(UserWarning):
    """Input was accepted, but has no effect here or was adapted."""


def require(condition: object, message: str) -> None:
    """Raise `InputError(message)` unless the condition holds."""
    if not condition:
        raise InputError(message)


def require_type(value: object, kind: Any, wanted: str) -> None:
    if not isinstance(value, kind):
        raise InputError(f"{wanted}, not a value of type {type(value).__name__}")


def notice(message: str) -> None:
    """Tell the user something that must not pass silently. Commands print it as one line."""
    warnings.warn(message, Notice, stacklevel=3)


def suggestion(word: str, known: Iterable[str]) -> str:
    """The tail of a message about an unknown name: the nearest known one, or the list."""
    names = sorted(known)
    if near := difflib.get_close_matches(word, names, n=1):
        return f"did you mean {near[0]!r}?"
    return f"choose from {', '.join(names)}" if len(names) <= 32 else "check the spelling"


def missing_extra(module: str, extra: str, purpose: str) -> InputError:
    return InputError(
        f"{purpose} needs {module}, which comes with the '{extra}' extra: "
        f'run pip install ".[{extra}]" in the jaxmodel checkout'
    )


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or name the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing_extra(error.name or module, extra, purpose) from None
