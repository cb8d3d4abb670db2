"""From messages to a model's tokens."""

import datetime
import functools
import json
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tokenizers

from jaxmodel.formats.chat.escaping import ESCAPE_MARKER, Escaper, unescaping_tokenizer
from jaxmodel.formats.chat.forms import (
    EXAMPLE_QUESTION,
    EXAMPLE_TEXT,
    TOOL_CALL,
    MessageForms,
    MessageKind,
    text_of,
)
from jaxmodel.formats.chat.template import ChatTemplate, Message, Variables
from jaxmodel.formats.encoder import Encoder, encode_texts

_FORMS_CACHED = 64


class Prepared(NamedTuple):
    """A conversation that is ready for the template, and the forms that it was fitted with."""

    messages: list[Message]
    variables: Variables
    forms: MessageForms


class ChatFormat:
    """A tokenizer with its chat template.

    Control tokens are the special ones, and the other added tokens that the template writes. Inside
    a message they are text. An assistant's own messages keep its markup, such as `<think>`: all
    but the tokens that frame a turn.

    Attributes:
        stops: The id of each stop token, by its text. The one that ends a document comes first.
    """

    def __init__(self, encoder: Encoder, now: datetime.datetime | None = None) -> None:
        self._encoder = encoder
        self.template = ChatTemplate(encoder.assets, encoder.named, now)
        added = {i: token for i, token in encoder.added.items() if not token.content.isspace()}
        self.stops = {added[i].content: i for i in encoder.stop_ids if i in added}
        literals = self.template.literal_text()
        self._in_template = {token.content for token in added.values() if token.content in literals}
        special = {token.content for token in added.values() if token.special}
        longest_first = sorted(special, key=len, reverse=True)
        self._special = "|".join(map(re.escape, longest_first))
        self._control = special | self._in_template | set(self.stops)
        self._forms = functools.lru_cache(_FORMS_CACHED)(self._new_forms)

    def _new_forms(self, variables: str) -> MessageForms:
        return MessageForms(self.template, json.loads(variables))

    @functools.cached_property
    def _escape(self) -> Escaper:
        return Escaper(self._control)

    @functools.cached_property
    def _escape_answer(self) -> Escaper:
        """It escapes only the tokens that end a turn or begin one, and the named ones."""
        render_examples = self._forms("{}").render_examples
        talk = [EXAMPLE_QUESTION, MessageKind("assistant").example(), EXAMPLE_QUESTION]
        asked = render_examples(talk, prompt=False)
        prompt = render_examples(talk, prompt=True).partition(EXAMPLE_TEXT)[2]
        between = asked.partition(EXAMPLE_TEXT)[2]
        header = prompt.removeprefix(between)
        # A template may build a role's token from pieces, so that it is not among the written ones.
        roles = (
            [MessageKind("system").example(), EXAMPLE_QUESTION],
            [EXAMPLE_QUESTION, TOOL_CALL.example(), MessageKind("tool").example()],
        )
        framing = "".join([asked, prompt, *(render_examples(each, prompt=False) for each in roles)])
        unused = {t for t in self._control if t not in framing}
        markup = {
            t for t in self._in_template | unused if not (t in between or header.startswith(t))
        }
        return Escaper(self._control - (markup - {*self.stops, *self._encoder.named.values()}))

    def prepare(self, messages: Sequence[Message], variables: Variables) -> Prepared:
        """Fit checked messages to the template, and escape the control tokens in them."""
        forms = self._forms(json.dumps({**variables, "tools": bool(variables.get("tools"))}))
        fitted = [self._escaped(forms.fit(message)) for message in messages]
        return Prepared(fitted, self._escape(dict(variables)), forms)

    def _escaped(self, message: Message) -> Message:
        escape = self._escape_answer if message["role"] == "assistant" else self._escape
        escaped = escape(message)
        if isinstance(message.get("content"), list):
            whole = escape(text_of(message))
            if whole != text_of(escaped):  # A token runs from one part into the next.
                escaped["content"] = [{"type": "text", "text": whole}]
        return escaped

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The ids of what the template wrote for a prepared conversation."""
        is_escaped = any(ESCAPE_MARKER in text for text in texts)
        return encode_texts(self._unescaping if is_escaped else self._encoder.backend, texts)

    def plain_text(self, text: str) -> str:
        """What the template wrote for a prepared conversation, without its special tokens."""
        return re.sub(self._special, "", text).replace(ESCAPE_MARKER, "")

    @functools.cached_property
    def _unescaping(self) -> tokenizers.Tokenizer:
        return unescaping_tokenizer(self._encoder.backend, self._control)
