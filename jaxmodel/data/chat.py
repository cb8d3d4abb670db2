"""Conversations: which tokens the assistant wrote."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxmodel.errors import InputError
from jaxmodel.formats.tokenizer import Tokenizer


def _agreement(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of the common prefix."""
    length = min(len(one), len(other))
    if one[:length] == other[:length]:
        return length
    return next(at for at in range(length) if one[at] != other[at])


def _answer_span(
    tokenizer: Tokenizer, messages: list[dict[str, Any]], turn: int, text: str
) -> tuple[int, int]:
    """The characters of `text` that the model would generate in one turn, its end mark included."""
    prompt = tokenizer.render_chat(messages[:turn], generation_prompt=True)
    answered = tokenizer.render_chat(messages[: turn + 1], generation_prompt=False)
    start = _agreement(prompt, text)
    if text.startswith(answered):
        return start, len(answered)
    # Some templates write the last turn differently from earlier ones: find the turn by its words.
    content = messages[turn]["content"].strip()
    found = text.find(content, start)
    if found < 0:
        raise InputError(
            f"the chat template rewrites message {turn + 1} once others follow it; "
            "end the conversation there, or write the message as the template keeps it"
        )
    end = found + len(content)
    return start, end + _agreement(answered.rpartition(content or "\n")[2], text[end:])


def encode_chat(
    tokenizer: Tokenizer, messages: list[dict[str, Any]]
) -> tuple[np.ndarray, np.ndarray]:
    """A conversation's token ids, and 1 for each that belongs to an assistant's turn."""
    text = tokenizer.render_chat(messages, generation_prompt=False)
    ids = tokenizer.encode(text, special=False)

    def tokens_before(character: int) -> int:
        return _agreement(tokenizer.encode(text[:character], special=False), ids)

    answers = np.zeros(len(ids), np.uint8)
    for turn, message in enumerate(messages):
        if message["role"] == "assistant":
            start, end = _answer_span(tokenizer, messages, turn, text)
            answers[tokens_before(start) : tokens_before(end)] = 1
    return np.array(ids, np.int32), answers
