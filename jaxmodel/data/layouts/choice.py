"""Which layout a record has: the one that the user names, or the one that its columns show."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxmodel.data.chat.conversations import Conversation
from jaxmodel.data.layouts.chats import Record
from jaxmodel.data.layouts.table import (
    ALPACA,
    COMPLETION,
    LAYOUT_COLUMNS,
    LAYOUTS,
    MESSAGES,
    PREFERENCE_COLUMNS,
    TEXT,
    Layout,
)
from jaxmodel.support.errors import InputError, notice, suggestion

_SHOWN_COLUMNS = 12
_QUESTIONS = ("prompt", "conversations", "instruction", "question", "query", "problem", "input")
_ANSWERS = ("completion", "output", "response", "answer", "solution", "target")
_TEXTS = ("content", "body", "document", "article", "sentence", "code")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
# Beside a chat, these would change what it means. Its other columns only describe it.
_TELLING = ("system", "system_prompt", "functions", "kto_tag", *PREFERENCE_COLUMNS, *_MEDIA)
_ROW_NUMBER = re.compile(r"|id|idx|index|Unnamed: \d+|__index_level_\d+__")


class Choice(NamedTuple):
    """A layout, and for each of its columns that is read, the name that the file gives it."""

    layout: Layout
    names: Mapping[str, str]

    def read(self, record: Record) -> str | Conversation | None:
        for column in self.layout.required:
            name = self.names[column]
            if record.get(name) is None and (self.layout is not TEXT or name not in record):
                raise InputError(
                    f'has no "{name}", only {_listed(filled_columns(record))}; name its columns'
                )
        return self.layout.read({column: record.get(name) for column, name in self.names.items()})

    @property
    def flag(self) -> str:
        return _flag(self.names)


def filled_columns(record: Record) -> tuple[str, ...]:
    return tuple(name for name, value in record.items() if value is not None)


def named_layout(words: Sequence[str]) -> Choice:
    """The layout of `--columns`, whose words are like `prompt=question`, or just `prompt`."""
    names: dict[str, str] = {}
    for word in words:
        column, has_name, name = word.partition("=")
        if column not in LAYOUT_COLUMNS:
            raise InputError(
                f"--columns takes words like prompt=question, and {column!r} is no layout's "
                f"column; {suggestion(column, LAYOUT_COLUMNS)}"
            )
        if column in names:
            raise InputError(f"--columns names {column!r} twice; keep one")
        names[column] = name if has_name else column
    for layout in LAYOUTS:
        if set(layout.required) <= names.keys() <= set(layout.columns):
            return Choice(layout, names)
    known = "; ".join(" and ".join(layout.required) for layout in LAYOUTS)
    raise InputError(f"--columns {' '.join(words)} is not one layout; give one of: {known}")


def detect_layout(record: Record, source: object) -> Choice:
    """The layout that the record's columns show. `source` names its file in notices."""
    filled = filled_columns(record)
    found = _matches(filled)
    if found and found[0].layout is MESSAGES:
        _tell_unread(source, found[0], [name for name in filled if name in _TELLING])
        return found[0]
    if found and found[0].layout is TEXT:
        for other in found[1:]:
            notice(
                f'{source} has the columns {_listed(filled)}, and only "text" is read, as plain '
                f"text; to read it as {other.layout.name} chats, pass {other.flag}"
            )
        return found[0]
    _refuse_preferences(record, filled)
    if len(found) > 1:
        raise InputError(
            f"its columns {_listed(filled)} fit {' and '.join(c.layout.name for c in found)}; "
            f"choose with {' or '.join(choice.flag for choice in found)}"
        )
    if found:
        _tell_unread(source, found[0], [n for n in filled if not _ROW_NUMBER.fullmatch(n)])
        return found[0]
    if "text" in record and LAYOUT_COLUMNS.isdisjoint(filled):
        return Choice(TEXT, {"text": "text"})
    raise InputError(
        f"has neither a text nor a chat in its columns {_listed(filled)}; {_fix(record, filled)}"
    )


def _matches(filled: Sequence[str]) -> list[Choice]:
    names = {name: name for name in filled}
    if "conversation" in names:
        names.setdefault("conversations", "conversation")
    return [
        Choice(layout, {column: names[column] for column in layout.columns if column in names})
        for layout in LAYOUTS
        if names.keys() >= set(layout.required)
    ]


def _tell_unread(source: object, choice: Choice, names: Sequence[str]) -> None:
    if unread := [name for name in names if name not in choice.names.values()]:
        notice(f"{source} is read as {choice.layout.name}, without its columns {_listed(unread)}")


def _refuse_preferences(record: Record, filled: Sequence[str]) -> None:
    cause = f"its columns {_listed(filled)} hold preferences, which cannot be trained on"
    if {"prompt", "completion", "label"} <= set(filled):
        raise InputError(f"{cause}; keep the rows with a good label, and drop that column")
    if not set(PREFERENCE_COLUMNS) <= set(filled):
        return
    chosen, question = record["chosen"], _first(_QUESTIONS, filled)
    is_whole_chat = isinstance(chosen, list) and any(
        isinstance(message, dict) and message.get("role") == "user" for message in chosen
    )
    if question and not is_whole_chat:
        names = _pair(question, "chosen", filled)
    else:
        names = {"text" if isinstance(chosen, str) else "messages": "chosen"}
    raise InputError(f"{cause}; to learn the chosen answers, pass {_flag(names)}")


def _fix(record: Record, filled: Sequence[str]) -> str:
    for choice in _matches(list(record)):
        empty = _first(choice.layout.required, [name for name in record if name not in filled])
        return f'"{empty}" is null, so fill it in or remove the record'
    if {"role", "content"} <= set(filled) or {"from", "value"} <= set(filled):
        return 'that is one message, so write a chat as {"messages": [...]}'
    if lists := [name for name in filled if _holds_records(record[name])]:
        return f"if the records are in {lists[0]!r}, save that list alone as the file"
    question, answer = _first(_QUESTIONS, filled), _first(_ANSWERS, filled)
    if question and answer:
        words = _flag(_pair(question, answer, filled))
    elif text := _first(_TEXTS, filled):
        words = _flag({"text": text})
    else:
        words = "--columns text=NAME, messages=NAME, or prompt=NAME completion=NAME"
    return f"rename them, or say what they hold, as in {words}"


def _holds_records(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and not {"role", "from"} & first.keys()


def _pair(question: str, answer: str, filled: Sequence[str]) -> dict[str, str]:
    """The names for a question and its answer, with the other columns that belong to them."""
    context = _first(("input", "context"), [name for name in filled if name != question])
    layout = ALPACA if context or "history" in filled else COMPLETION
    names = dict(zip(layout.required, (question, answer), strict=True))
    if context:
        names["input"] = context
    if "system_prompt" in filled:
        names["system"] = "system_prompt"
    return names | {name: name for name in layout.optional if name in filled and name != question}


def _first(wanted: Sequence[str], filled: Sequence[str]) -> str | None:
    """The first of the wanted columns, as the file spells it."""
    return next((name for word in wanted for name in filled if name.lower() == word), None)


def _flag(names: Mapping[str, str]) -> str:
    words = (column if column == name else f"{column}={name}" for column, name in names.items())
    return f"--columns {' '.join(words)}"


def _listed(names: Sequence[str]) -> str:
    shown = [name[:40] for name in names[:_SHOWN_COLUMNS]]
    return f"{shown}{' and more' * (len(names) > _SHOWN_COLUMNS)}"
