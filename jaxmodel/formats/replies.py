"""A prompt's continuation while it is generated. Both frameworks' decoding loops fill these in.

So what ends a reply, and which random numbers it gets, depend on neither the framework nor the
other rows of a batch.
"""

import collections
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import tokenizers
from jaxtyping import Bool, Float32, Int, Int32

from jaxmodel.config import ModelConfig
from jaxmodel.config.sampling import Sampling, not_finite
from jaxmodel.formats.detokenizing import TextStream

NOT_FINITE = -1
"""Stands for the token where the logits are infinite or NaN."""

Records = Int32[np.ndarray, "rows fields"]
"""What a device reports of each row's pick, in one array so that one copy fetches it.

A row is the token and, if asked for, its log-probability and then the ids and the log-probabilities
of the likeliest tokens. A log-probability is the bits of a float32.
"""

Finish = Literal["stop", "length", "cancelled", "error"]


class Logprobs(NamedTuple):
    """A token's log-probability, and the likeliest tokens in its place with theirs, best first.

    They are the model's own: no penalty, temperature or filter has been applied.
    """

    logprob: float
    top: dict[int, float]

    @classmethod
    def of(cls, record: Int32[np.ndarray, " fields"], count: int) -> "Logprobs":
        values, given = record.view(np.float32), len(record) // 2 - 1
        ids, top = record[2:][: min(count, given)].tolist(), values[2 + given :].tolist()
        return cls(float(values[1]), dict(zip(ids, top, strict=False)))


class Reply:
    """One prompt, and what has been generated for it so far. Its lists only grow.

    Args:
        prompt: Checked by `Sampling.steps`.
        tokenizer: Needed for `text` and for stop strings.
        chat: The text is a message of its own, and does not continue the prompt's.
        repeat: Tells apart the random numbers of replies with the same prompt and seed.
        score_prompt: Fill in `prompt_logprobs`.

    Attributes:
        tokens: The new tokens. They include a stop token, and those that spell a stop string.
        pieces: The text that each token released.
        offsets: Where each token's own text starts, in characters.
        logprobs: One for each token, if `sampling.logprobs` asks for them.
        prompt_logprobs: One for each token of the prompt but the first.
        finish: None while it runs, and then "stop", "length", "cancelled" or "error".
        error: What went wrong, if `finish` is "error".
        reused: How many of the prompt's tokens a kept state stood in for.
        final_length: The prompt's length with all the tokens that it may get alone.
        steps: The most tokens that it gets.
    """

    def __init__(
        self,
        config: ModelConfig,
        prompt: Int[np.ndarray, " seq"],
        sampling: Sampling,
        *,
        tokenizer: tokenizers.Tokenizer | None = None,
        chat: bool = False,
        repeat: int = 0,
        score_prompt: bool = False,
    ) -> None:
        self.prompt, self.sampling = np.ascontiguousarray(prompt, np.int32), sampling
        self.score_prompt = score_prompt
        self.final_length = sampling.final_length(config, len(prompt))
        self.steps = self.final_length - len(prompt)
        self.tokens: list[int] = []
        self.pieces: list[str] = []
        self.offsets: list[int] = []
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs: list[Logprobs] = []
        self.finish: Finish | None = None
        self.error: Exception | None = None
        self.reused = 0
        self._seed = [sampling.seed, zlib.crc32(self.prompt.data), repeat]
        self._text = tokenizer and TextStream(
            tokenizer, () if chat else prompt, sampling.stop_strings
        )

    @property
    def text(self) -> str:
        """The text so far, without special tokens and without the stop string."""
        return "".join(self.pieces)

    def draws(self, count: int) -> Float32[np.ndarray, " count"]:
        """A uniform number in [0, 1) for each of the next tokens."""
        bits = np.random.PCG64(self._seed).advance(len(self.tokens)).random_raw(count)
        return (bits >> 40).astype(np.float32) / 2**24

    def add(self, record: Int32[np.ndarray, " fields"], dtype: str) -> None:
        """Take a row of `Records`, unless it is finished. `dtype` is the model's, for errors."""
        if self.finish or not self.steps:
            self.finish = self.finish or "length"
            return
        token, sampling = int(record[0]), self.sampling
        if token == NOT_FINITE:
            return self.fail(not_finite(dtype))
        self.tokens.append(token)
        if sampling.logprobs is not None:
            self.logprobs.append(Logprobs.of(record, sampling.logprobs))
        stopped, is_last = token in sampling.stop_tokens, len(self.tokens) == self.steps
        if text := self._text:
            self.offsets.append(text.length)
            piece = "" if stopped else text.add(token)
            self.pieces.append(piece + text.flush() if stopped or is_last else piece)
            stopped |= text.stopped
        if stopped or is_last:  # Last, so that another thread that sees it finds all else there.
            self.finish = "stop" if stopped else "length"

    def fail(self, error: Exception) -> None:
        self.error, self.finish = error, "error"


Decode = Callable[[Sequence[Reply]], Iterator[Sequence[Reply]]]
"""A decoding loop. After each piece of work it yields the replies that have advanced."""


def repeats(prompts: Iterable[np.ndarray]) -> Iterator[int]:
    """For each prompt, how many equal ones came before it."""
    counts: collections.Counter[bytes] = collections.Counter()
    for prompt in prompts:
        key = prompt.tobytes()
        yield counts[key]
        counts[key] += 1


def seen_tokens(replies: Sequence[Reply], vocab: int) -> Bool[np.ndarray, "rows vocab"]:
    """The tokens that each reply's repetition penalty applies to."""
    seen = np.zeros((len(replies), vocab), bool)
    for row, reply in zip(seen, replies, strict=True):
        if reply.sampling.repetition_penalty != 1:
            row[reply.prompt] = row[reply.tokens] = True
    return seen


def continue_batch(
    config: ModelConfig,
    tokens: Int[np.ndarray, "batch seq"],
    mask: Bool[np.ndarray, "batch seq"] | None,
    sampling: Sampling,
    decode: Decode,
    on_token: Callable[[np.ndarray], None] | None,
) -> Int32[np.ndarray, "batch new"]:
    """The new tokens of a model's `generate`. A row that has stopped repeats its last."""
    steps = sampling.steps(config, tokens, mask)
    if not steps:
        return np.zeros((len(tokens), 0), np.int32)
    prompts = list(tokens) if mask is None else [x[m] for x, m in zip(tokens, mask, strict=True)]
    replies = [
        Reply(config, prompt, sampling, repeat=repeat)
        for prompt, repeat in zip(prompts, repeats(prompts), strict=True)
    ]
    for reply in replies:
        reply.steps = steps
    shown = 0
    for advanced in decode(replies):
        for reply in advanced:
            if reply.error:
                raise reply.error
        if on_token and advanced and all(x.finish or len(x.tokens) > shown for x in replies):
            on_token(np.array([x.tokens[min(shown, len(x.tokens) - 1)] for x in replies]))
            shown += 1
    new = np.empty((len(replies), max(len(reply.tokens) for reply in replies)), np.int32)
    for row, reply in zip(new, replies, strict=True):
        row[:], row[: len(reply.tokens)] = reply.tokens[-1], reply.tokens
    return new
