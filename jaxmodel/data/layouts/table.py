"""The layouts and their columns."""

from collections.abc import Callable
from typing import NamedTuple

from jaxmodel.data.chat.conversations import Conversation
from jaxmodel.data.layouts import chats
from jaxmodel.data.layouts.chats import Record


class Layout(NamedTuple):
    """A record has this layout if it has a value in each of the `required` columns.

    `read` gives None for a record that has nothing to learn from.
    """

    name: str
    required: tuple[str, ...]
    optional: tuple[str, ...]
    read: Callable[[Record], str | Conversation | None]

    @property
    def columns(self) -> tuple[str, ...]:
        return self.required + self.optional


def _text(record: Record) -> str | None:
    return None if record["text"] is None else chats.text_in(record, "text")


_EXTRAS = ("system", "tools", "chat_template_kwargs")

MESSAGES = Layout("messages", ("messages",), _EXTRAS, chats.from_messages)
TEXT = Layout("plain text", ("text",), (), _text)
SHAREGPT = Layout("ShareGPT", ("conversations",), _EXTRAS, chats.from_sharegpt)
ALPACA = Layout(
    "Alpaca", ("instruction", "output"), ("input", "history", *_EXTRAS), chats.from_alpaca
)
COMPLETION = Layout("prompt/completion", ("prompt", "completion"), _EXTRAS, chats.from_completion)
LAYOUTS = (MESSAGES, TEXT, SHAREGPT, ALPACA, COMPLETION)

LAYOUT_COLUMNS = frozenset(column for layout in LAYOUTS for column in layout.columns)

PREFERENCE_COLUMNS = ("chosen", "rejected")

KNOWN_COLUMNS = LAYOUT_COLUMNS | {"conversation", *PREFERENCE_COLUMNS}
"""Those whose values may be needed, unless the user names others."""
