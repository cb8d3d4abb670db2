"""A conversation as samples: token ids, and which of them the model must generate.

Each assistant turn is trained on in the context that it would have during generation. Turns share a
sample for as long as that context begins with the text of the sample so far.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxmodel.data.chat.conversations import Conversation
from jaxmodel.data.chat.turns import Turn, Turns
from jaxmodel.formats.chat.format import ChatFormat
from jaxmodel.formats.chat.template import Message
from jaxmodel.support.errors import InputError

_MIN_GUESSED_TURNS = 4


class Sample(NamedTuple):
    """`loss_mask` is 1 at each of `ids` that gets loss."""

    ids: np.ndarray
    loss_mask: np.ndarray


class _Step(NamedTuple):
    """A turn. If it `continues`, its context is only what follows the turn before it."""

    turn: Turn
    continues: bool


def _step(before: Turn, turn: Turn) -> _Step:
    if turn.context.startswith(text := before.text):
        return _Step(turn._replace(context=turn.context[len(text) :]), continues=True)
    return _Step(turn, continues=False)


class _IncrementalTurns:
    """The turns of the messages at `indices`, without rendering the whole history for each.

    A turn is guessed from an excerpt: the conversation's opening, and the messages since the turn
    before. A range of guesses is accepted only if it adds up to the full rendering of its last
    turn, and is bisected otherwise. So a template that keeps earlier turns takes linear time.
    """

    def __init__(self, turns: Turns, messages: Sequence[Message], indices: Sequence[int]) -> None:
        self._turns, self._messages, self._indices = turns, messages, indices
        roles = [message["role"] for message in messages]
        self._opening = messages[: roles.index("user") + 1] if "user" in roles else []
        self._guess = functools.cache(self._from_excerpt)

    def __iter__(self) -> Iterator[_Step]:
        first, last = self._exact(0), len(self._indices) - 1
        yield _Step(first, continues=False)
        if last:
            yield from self._between(0, first, last, self._exact(last))

    def _exact(self, number: int) -> Turn:
        index = self._indices[number]
        try:
            return self._turns.last(self._messages[: index + 1])
        except InputError as error:
            if index < len(self._opening):
                fix = 'it precedes the first question, so remove it or give it the "weight" 0'
                raise InputError(f"message {index + 1}: {error}; {fix}") from None
            raise InputError(f"message {index + 1}: {error}") from None

    def _from_excerpt(self, number: int) -> _Step | None:
        recent = self._messages[self._indices[number - 1] : self._indices[number] + 1]
        try:
            before = self._turns.last([*self._opening, recent[0]])
            step = _step(before, self._turns.last([*self._opening, *recent]))
        except InputError:
            return None  # The template may need more of the conversation.
        return step if step.continues else None

    def _between(self, low: int, first: Turn, high: int, last: Turn) -> Iterator[_Step]:
        """The steps after turn `low`, through turn `high`."""
        if high == low + 1:
            yield _step(first, last)
            return
        # Ranges at most double in length, so guesses are checked throughout the conversation.
        if _MIN_GUESSED_TURNS <= high - low <= low + 1 and last.context.startswith(first.text):
            steps = list(filter(None, map(self._guess, range(low + 1, high + 1))))
            text = first.text + "".join(step.turn.text for step in steps)
            if len(steps) == high - low and text == last.text and steps[-1].turn[1:] == last[1:]:
                yield from steps
                return
        middle = (low + high) // 2
        turn = self._exact(middle)
        yield from self._between(low, first, middle, turn)
        yield from self._between(middle, turn, high, last)


def _strip_prefix(prefix: np.ndarray, ids: np.ndarray) -> np.ndarray | None:
    """The rest of `ids`, if they begin with `prefix`."""
    return ids[len(prefix) :] if np.array_equal(ids[: len(prefix)], prefix) else None


def _encode_continuation(chat: ChatFormat, text: str) -> np.ndarray:
    """Text that follows a token, so without the space that some tokenizers put first."""
    for lead in "0\n":
        if (ids := _strip_prefix(*chat.encode([lead, lead + text]))) is not None:
            return ids
    return chat.encode([text])[0]


def _sample(pieces: Sequence[np.ndarray]) -> Sample:
    """`pieces` alternate between a context and its answer."""
    loss_mask = np.arange(len(pieces)) % 2
    return Sample(np.concatenate(pieces), loss_mask.repeat(list(map(len, pieces))).astype(np.uint8))


def _encode_turn(chat: ChatFormat, turn: Turn, last_stop: str) -> list[np.ndarray]:
    """The ids of a context and of its answer. As in generation, no token spans the two."""
    # No token spans a stop token either, so encoding can start at the previous one.
    prompt, stop_id = last_stop + turn.context, chat.stops[turn.stop]
    context, whole = chat.encode([prompt, last_stop + turn.text])
    answer = _strip_prefix(context, whole)
    if answer is None or answer[-1:].tolist() != [stop_id]:
        answer = np.append(_encode_continuation(chat, turn.answer), stop_id)
    return [context[1:] if last_stop else context, answer]


def _steps(chat: ChatFormat, conversation: Conversation) -> Iterator[_Step]:
    if conversation.loss_indices:
        prepared = chat.prepare(conversation.messages, conversation.variables)
        turns = Turns(chat, prepared)
        yield from _IncrementalTurns(turns, prepared.messages, conversation.loss_indices)


def answer_texts(chat: ChatFormat, conversation: Conversation) -> Iterator[str]:
    """The text that gets loss in each turn, without special tokens."""
    return (chat.plain_text(turn.answer) for turn, _ in _steps(chat, conversation))


def chat_samples(chat: ChatFormat, conversation: Conversation) -> Iterator[Sample]:
    """One sample, or several where the template rewrites earlier turns."""
    pieces: list[np.ndarray] = []
    last_stop = ""
    for turn, continues in _steps(chat, conversation):
        if pieces and not continues:
            yield _sample(pieces)
            pieces, last_stop = [], ""
        pieces += _encode_turn(chat, turn, last_stop)
        last_stop = turn.stop
    if pieces:
        yield _sample(pieces)
