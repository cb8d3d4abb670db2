"""Parsing and validating one line of a chat file."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxmodel.formats.chat.messages import ROLES, checked_message
from jaxmodel.formats.chat.template import Message, Variables
from jaxmodel.support.errors import InputError, notice


class Conversation(NamedTuple):
    """`loss_indices` are the indices of the messages that get loss."""

    messages: list[Message]
    variables: Variables
    loss_indices: list[int]


def _variables(record: Mapping[str, Any]) -> Variables:
    variables, tools = record.get("chat_template_kwargs") or {}, record.get("tools")
    if not isinstance(variables, dict):
        raise InputError('"chat_template_kwargs" must be an object')
    if isinstance(tools, str):  # Data sets store them as JSON text, since their schemas differ.
        with contextlib.suppress(ValueError, RecursionError):
            tools = json.loads(tools or "[]")
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise InputError('"tools" must be a list of objects, each the JSON schema of a tool')
    given = {key: value for key, value in variables.items() if value is not None}
    return given | {"tools": tools} if tools else given


def read_conversation(record: Mapping[str, Any]) -> Conversation:
    """The conversation in an object with "messages"."""
    if not isinstance(record["messages"], list):
        raise InputError('"messages" must be a list')
    messages = [checked_message(value, n) for n, value in enumerate(record["messages"], 1)]
    roles = list(dict.fromkeys(message["role"] for message in messages))
    if "assistant" not in roles:
        fix = "add an answer" if set(roles) <= set(ROLES) else f"rename the roles {roles!r:.80}"
        raise InputError(f'no message has the role "assistant", so nothing can be learnt; {fix}')
    loss_indices = []
    for index, message in enumerate(messages):
        is_assistant = message["role"] == "assistant"
        weight = message.pop("weight", is_assistant)
        if weight not in (0, 1):
            raise InputError(
                f'message {index + 1} has the "weight" {json.dumps(weight)[:40]}; '
                "write 1 to learn it, or 0 not to"
            )
        if message["role"] not in ROLES:
            notice(f"a chat has the unknown role {message['role']!r}; only 'assistant' is learnt")
        elif weight and not is_assistant:
            notice(f"a {message['role']!r} message has a weight, but only 'assistant' is learnt")
        if weight and is_assistant:
            loss_indices.append(index)
            if not any(message.get(key) for key in ("content", "tool_calls", "reasoning_content")):
                notice("a chat has an empty answer, which teaches silence; fill it in or remove it")
    return Conversation(messages, _variables(record), loss_indices)
