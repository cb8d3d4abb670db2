"""The published layouts of chats, each rewritten as OpenAI's messages."""

import json
import math
from collections.abc import Mapping
from typing import Any

from jaxmodel.data.chat.conversations import Conversation, read_conversation
from jaxmodel.support.errors import InputError

Record = Mapping[str, Any]

_SPEAKERS = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "function_call"),
    **dict.fromkeys(("observation", "tool", "function_response", "tool_response"), "tool"),
}


def from_messages(record: Record) -> Conversation:
    return _conversation(_turns(record, "messages"), record)


def from_sharegpt(record: Record) -> Conversation | None:
    """None if nobody answers, as in some conversations of the scraped sets."""
    messages = _turns(record, "conversations")
    if all(isinstance(m, dict) and m.get("role") in ("system", "user") for m in messages):
        return None
    return _conversation(messages, record)


def from_alpaca(record: Record) -> Conversation:
    history = _parsed(record.get("history") or [])
    if not isinstance(history, list) or not all(
        isinstance(pair, list) and len(pair) == 2 for pair in history
    ):
        raise InputError('"history" must be a list of [question, answer] pairs')
    question = "\n".join(filter(None, [text_in(record, "instruction"), text_in(record, "input")]))
    messages = [
        {"role": role, "content": content}
        for pair in [*history, (question, text_in(record, "output"))]
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
    return _conversation(messages, record)


def from_completion(record: Record) -> Conversation:
    """Only the completion gets loss, also where the prompt holds earlier answers."""

    def side(column: str, role: str) -> list[Any]:
        if isinstance(record[column], dict):
            return _turns({column: [record[column]]}, column)
        if isinstance(record[column], list):
            return _turns(record, column)
        return [{"role": role, "content": text_in(record, column)}]

    prompt = [m | {"weight": 0} if isinstance(m, dict) else m for m in side("prompt", "user")]
    completion = side("completion", "assistant")
    if not any(isinstance(m, dict) and m.get("role") == "assistant" for m in completion):
        raise InputError('"completion" has no message with the role "assistant"; add the answer')
    return _conversation(prompt + completion, record)


def text_in(record: Record, column: str) -> str:
    """The column's text, which is empty if the record lacks it."""
    value = record.get(column)
    if isinstance(value, float) and math.isnan(value):  # An empty cell, after pandas.
        return ""
    if not isinstance(value, str | None):
        raise InputError(f'"{column}" must be a string, not {json.dumps(value)[:40]}; quote it')
    return value or ""


def _parsed(value: Any) -> Any:
    """Tables keep values of varying shape as JSON text. Any other text is left as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _turns(record: Record, column: str) -> list[Any]:
    """A list of messages, each with a "role" or with ShareGPT's "from"."""
    turns = _parsed(record[column])
    if not isinstance(turns, list):
        raise InputError(f'"{column}" must be a list of messages, or such a list as JSON text')
    messages: list[Any] = []
    for number, turn in enumerate(map(_parsed, turns), 1):
        if isinstance(turn, dict) and any(turn.get(key) is False for key in ("loss", "train")):
            turn = turn | {"weight": 0}
        if not isinstance(turn, dict) or turn.get("role") or "from" not in turn:
            messages.append(turn)
            continue
        message = _from_speaker(turn, number)
        before = messages[-1] if messages and isinstance(messages[-1], dict) else {}
        if _is_call_only(message) and _can_take_calls(before, message):
            calls = [*(before.get("tool_calls") or []), *message["tool_calls"]]
            messages[-1] = before | {"tool_calls": calls}
        else:
            messages.append(message)
    return messages


def _is_call_only(message: Record) -> bool:
    return "content" not in message and "tool_calls" in message


def _can_take_calls(before: Record, calls: Record) -> bool:
    """ShareGPT writes an answer's text and each of its calls as turns of their own."""
    return (
        before.get("role") == "assistant"
        and before.get("weight", 1) == calls.get("weight", 1)
        and isinstance(before.get("tool_calls", []), list)
    )


def _from_speaker(turn: Record, number: int) -> dict[str, Any]:
    role = _SPEAKERS.get(str(turn["from"]).strip().lower())
    if role is None:
        raise InputError(
            f'message {number} is "from" {turn["from"]!r:.40}; '
            "write system, human, gpt, function_call or observation"
        )
    if turn.get("value") is None and not turn.get("tool_calls"):
        raise InputError(f'message {number} needs a "value" beside its "from"')
    message = {k: v for k, v in turn.items() if k not in ("from", "value") and v is not None}
    if role != "function_call":
        return message | {"role": role, "content": turn.get("value")}
    calls = _parsed(turn.get("value"))
    if not isinstance(calls, dict | list):
        raise InputError(
            f'message {number} is a function_call, so its "value" must be JSON '
            'with a "name" and "arguments"'
        )
    calls = [calls] if isinstance(calls, dict) else calls
    return message | {"role": "assistant", "tool_calls": calls}


def _conversation(messages: list[Any], record: Record) -> Conversation:
    if system := text_in(record, "system"):
        first = messages[0] if messages and isinstance(messages[0], dict) else {}
        if first.get("role") != "system":
            messages = [{"role": "system", "content": system}, *messages]
        elif first.get("content") != system:
            raise InputError('"system" and the first message are two system prompts; remove one')
    tools = _parsed(record.get("tools") or None)
    if isinstance(tools, list):
        tools = list(map(_parsed, tools))
        if "messages" not in record:  # Those go to the template as they are, as in transformers.
            tools = list(map(_as_function, tools))
    variables = _parsed(record.get("chat_template_kwargs"))
    return read_conversation(
        {"messages": messages, "tools": tools, "chat_template_kwargs": variables}
    )


def _as_function(tool: Any) -> Any:
    is_bare = isinstance(tool, dict) and "name" in tool and "type" not in tool
    return {"type": "function", "function": tool} if is_bare else tool
