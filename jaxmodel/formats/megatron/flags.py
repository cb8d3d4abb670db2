"""Parsing the flags of a launch script."""

import contextlib
import difflib
import fnmatch
import re
from collections.abc import Iterator, Sequence
from typing import Any

from jaxmodel.formats.megatron.flag_table import SECTIONS, Flag
from jaxmodel.formats.megatron.unsupported_flags import NO_EFFECT, REFUSED
from jaxmodel.support.errors import InputError, notice

FLAGS = {flag.key: flag for group in (*SECTIONS.values(), NO_EFFECT) for flag in group}
_BY_NAME = {flag.name: flag for flag in FLAGS.values()}
_NO_EFFECT_KEYS = {flag.key for flag in NO_EFFECT}
_UNKNOWN_SHOWN = 20
# Pasted from a document, an argument that begins with one of these would be parsed as a value.
_TYPOGRAPHIC = frozenset("\N{EN DASH}\N{EM DASH}\N{NO-BREAK SPACE}")


class Flags:
    """Parsed flags, as attributes such as `flags.hidden_size`, with upstream's defaults.

    Reads are remembered. A flag that was given and never read changed nothing, so
    `report_unused` needs no list of which flags apply to which model.
    """

    def __init__(self, argv: Sequence[str]) -> None:
        if isinstance(argv, str):
            raise InputError("give the flags as a list of words, such as shlex.split(text)")
        self._given = dict(_parse(argv))
        self._read: set[str] = set()

    def __getattr__(self, key: str) -> Any:
        if key not in FLAGS:
            raise AttributeError(key)
        self._read.add(key)
        return self._given.get(key, FLAGS[key].default if FLAGS[key].value_type else False)

    def given(self, *keys: str) -> list[str]:
        """The names of those of these flags that were on the command line."""
        return [FLAGS[key].name for key in keys if key in self._given]

    def needed(self, key: str, by: str) -> Any:
        """The value of a flag that `by` cannot do without."""
        value = getattr(self, key)
        if value is None:
            raise InputError(f"{by} needs {FLAGS[key].name}; add it")
        return value

    def without_effect(self, *keys: str) -> None:
        """Mark flags as unread again, because their values turn out to change nothing."""
        self._read -= set(keys)

    def report_unused(self) -> None:
        """Name, in one notice, every flag that was given and has changed nothing so far."""
        unused = [key for key in self._given if key in _NO_EFFECT_KEYS or key not in self._read]
        if unused:
            notice(f"these flags have no effect here: {' '.join(self.given(*unused))}")


def refusal(name: str) -> str | None:
    """Why a flag is refused, if it is."""
    return next((why for glob, why in REFUSED.items() if fnmatch.fnmatchcase(name, glob)), None)


@contextlib.contextmanager
def errors_as_flags(**flag_of_field: str) -> Iterator[None]:
    """Reword a config's errors so that they name flags in place of fields."""
    try:
        yield
    except InputError as error:
        field = rf"(?<![\w-])({'|'.join(flag_of_field)})(?= \(| must| needs)"
        raise InputError(re.sub(field, lambda m: flag_of_field[m[1]], str(error))) from None


def _parse(argv: Sequence[str]) -> Iterator[tuple[str, Any]]:
    groups: list[list[str]] = []
    for word in map(str, argv):
        if word[:1] in _TYPOGRAPHIC or word.endswith("\r"):
            raise InputError(
                f"{word!r} has a character that a document or an editor put in; "
                "write plain hyphens and spaces, and save the script with LF line ends"
            )
        if re.match(r"--(?![-MGE*|/]*$)", word):  # A layer pattern may begin with two MLPs.
            groups.append(word.split("=", 1))
        elif groups:
            groups[-1].append(word)
        else:
            raise InputError(f"{word!r} is not a flag; give only the flags, without the script")
    if unknown := list(dict.fromkeys(name for name, *_ in groups if name not in _BY_NAME)):
        raise InputError(_unknown_flags_message(unknown))
    for name, *values in groups:
        yield _BY_NAME[name].key, _value(_BY_NAME[name], values)


def _unknown_flags_message(names: list[str]) -> str:
    """One message for all refused and unknown flags, so that a script is fixed in one pass."""
    by_reason: dict[str | None, list[str]] = {}
    for name in names:
        by_reason.setdefault(refusal(name), []).append(name)
    unknown = by_reason.pop(None, [])
    parts = [
        f"{' '.join(group)} {'is' if len(group) == 1 else 'are'} refused: {reason}"
        for reason, group in by_reason.items()
    ]
    for name in unknown[:_UNKNOWN_SHOWN]:
        near = difflib.get_close_matches(name, _BY_NAME, n=1, cutoff=0.85)
        parts.append(f"unknown flag {name!r}" + (f" (did you mean {near[0]!r}?)" if near else ""))
    if unknown:
        parts.append("docs/megatron-flags.md lists the known ones")
    return "; ".join(parts)


def _value(flag: Flag, values: list[str]) -> Any:
    value_type = flag.value_type
    if value_type is None:
        if values:
            raise InputError(f"{flag.name} is a switch; remove the {values[0]!r} after it")
        return True
    if not values or (len(values) > 1 and not value_type.many):
        raise InputError(f"{flag.name} needs {value_type.wording}, and got {len(values)} words")
    if values[0] in flag.refused:
        raise InputError(
            f"{flag.name} {values[0]} is refused: it is {flag.refused[values[0]]}, "
            f"which is not supported; use {value_type.wording}"
        )
    parsed = []
    for word in values:
        try:
            parsed.append(value_type.read(word))
        except ValueError:
            raise InputError(f"{flag.name} needs {value_type.wording}, not {word!r}") from None
    return tuple(parsed) if value_type.many else parsed[0]
