"""From a request's body to the replies that it asks of the engine."""

import dataclasses
import secrets
from typing import Any, NamedTuple

import numpy as np

from jaxmodel.config import ModelConfig
from jaxmodel.config.sampling import Sampling
from jaxmodel.formats import generation
from jaxmodel.formats.chat.forms import text_of
from jaxmodel.formats.chat.messages import checked_message
from jaxmodel.formats.chat.template import template_sources
from jaxmodel.formats.replies import Reply, repeats
from jaxmodel.formats.tokenizer import Tokenizer
from jaxmodel.support.errors import InputError
from torch_bridge.server.bodies import Body, ChatBody, CompletionBody
from torch_bridge.server.errors import Refusal

_COMPLETION_TOKENS = 16  # OpenAI's default.
_MAX_LOGPROB_ENTRIES = 2**19  # In one answer. Each takes about 150 bytes while it is built.


class Wish(NamedTuple):
    """What makes one `Reply`, in a form that can be sent to the other ranks."""

    prompt: np.ndarray
    sampling: Sampling
    chat: bool
    repeat: int
    score_prompt: bool


@dataclasses.dataclass
class Order:
    """A checked request.

    Attributes:
        wishes: One for each choice: `n` for the first prompt, then `n` for the second.
        echoes: The text that each choice starts with, if the prompts are to be echoed.
    """

    wishes: list[Wish]
    n: int
    echoes: list[str] | None
    stream: bool
    stream_usage: bool

    @property
    def chat(self) -> bool:
        return self.wishes[0].chat


class Service:
    """The model as clients see it. It needs no weights, so it is made before they load.

    Args:
        places: The most choices that may run and wait at once.
    """

    def __init__(
        self,
        name: str,
        config: ModelConfig,
        tokenizer: Tokenizer,
        *,
        max_length: int,
        places: int,
    ) -> None:
        self.name, self.config, self.tokenizer = name, config, tokenizer
        self.max_length, self.places = max_length, places
        self._stop_tokens = [token for token in tokenizer.stop_ids if token < config.vocab_size]
        self.defaults = generation.served_sampling(tokenizer.assets)

    def reply(self, wish: Wish) -> Reply:
        return Reply(self.config, tokenizer=self.tokenizer.backend, **wish._asdict())

    def completion(self, data: bytes) -> Order:
        body = CompletionBody.parse(data)
        given = body.prompts()
        self._check(body, len(given))
        prompts = [self._tokens(prompt) for prompt in given]
        order = self._order(body, prompts, body.max_tokens, body.logprobs, echo=bool(body.echo))
        if body.echo:
            texts = [
                x if isinstance(x, str) else self.tokenizer.decode(x, special=True) for x in given
            ]
            order.echoes = [text for text in texts for _ in range(order.n)]
        return order

    def chat(self, data: bytes) -> Order:
        body = ChatBody.parse(data)
        self._check(body, 1)
        if body.top_logprobs and not body.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        wanted = {body.max_tokens, body.max_completion_tokens} - {None}
        if len(wanted) > 1:
            raise Refusal(400, "give max_completion_tokens or max_tokens, not both", "max_tokens")
        if len(body.messages) > self.max_length:
            raise self._too_long(f"there are {len(body.messages)} messages", "messages")
        try:
            template_sources(self.tokenizer.assets)
        except InputError:
            raise Refusal(400, "the model has no chat template; use /v1/completions") from None
        messages = body.conversation()
        try:
            # A template may drop parts of the assistant's turns, but it writes all others.
            others = (checked_message(x, n) for n, x in enumerate(messages, 1))
            texts = (text_of(x) for x in others if x["role"] != "assistant")
            self._refuse_far_too_long("\n".join(texts), "messages")
            prompt = np.array(self.tokenizer.encode_chat(messages), np.int32)
        except InputError as error:
            raise Refusal(400, str(error), "messages") from None
        logprobs = (body.top_logprobs or 0) if body.logprobs else None
        return self._order(body, [prompt], next(iter(wanted), None), logprobs, echo=False)

    def _tokens(self, prompt: str | list[int]) -> np.ndarray:
        if not isinstance(prompt, str):
            return np.array(prompt, np.int32)
        self._refuse_far_too_long(prompt, "prompt")
        return self.tokenizer.encode_arrays([prompt])[0]

    def _refuse_far_too_long(self, text: str, param: str) -> None:
        """Tokenizes ever longer starts of it, so that a refusal costs about what a prompt does."""
        limit = 2 * self.max_length + 64  # Well above it, since a cut changes the last tokens.
        size = 4 * limit
        while size < len(text):
            if len(self.tokenizer.encode_arrays([text[:size]])[0]) > limit:
                raise self._too_long(f"the prompt has over {limit} tokens", param)
            size *= 2

    def check_name(self, name: str) -> None:
        if name != self.name:
            message = f"there is no model {name[:200]!r}; this server has {self.name!r}"
            raise Refusal(404, message, "model", "model_not_found")

    def _check(self, body: Body, prompts: int) -> None:
        self.check_name(body.model or self.name)
        if (choices := prompts * (body.n or 1)) > self.places:
            raise Refusal(
                400,
                f"the request has {choices} choices, and the server's slots and queue hold "
                f"{self.places}; send fewer prompts, or lower n",
                "n" if prompts == 1 else "prompt",
            )

    def _order(
        self,
        body: Body,
        prompts: list[np.ndarray],
        max_tokens: int | None,
        logprobs: int | None,
        *,
        echo: bool,
    ) -> Order:
        chat, n = isinstance(body, ChatBody), body.n or 1
        try:
            sampling = self._sampling(body).replace(logprobs=logprobs)
        except InputError as error:
            raise Refusal(400, str(error), str(error).split()[0]) from None
        settings = [self._fitted(sampling, prompt, max_tokens, chat) for prompt in prompts]
        pairs = [pair for pair in zip(prompts, settings, strict=True) for _ in range(n)]
        wishes = [
            Wish(*pair, chat, repeat, echo and logprobs is not None)
            for pair, repeat in zip(pairs, repeats(prompt for prompt, _ in pairs), strict=True)
        ]
        if logprobs is not None:
            self._check_size(wishes, logprobs)
        usage = body.stream_options and body.stream_options.include_usage
        return Order(wishes, n, None, bool(body.stream), bool(usage))

    def _check_size(self, wishes: list[Wish], logprobs: int) -> None:
        tokens = sum(x.sampling.max_new_tokens + len(x.prompt) * x.score_prompt for x in wishes)
        if len(wishes) > 1 and (entries := tokens * (logprobs + 1)) > _MAX_LOGPROB_ENTRIES:
            raise Refusal(
                400,
                f"the choices could have {entries} log-probabilities, and the limit is "
                f"{_MAX_LOGPROB_ENTRIES}; ask for fewer, or send the choices in several requests",
                "logprobs",
            )

    def _sampling(self, body: Body) -> Sampling:
        given: dict[str, Any] = {
            "temperature": body.temperature,
            "top_k": body.top_k,
            "top_p": 1e-30 if body.top_p == 0 else body.top_p,  # OpenAI reads 0 as greedy.
            "repetition_penalty": body.repetition_penalty,
            "stop_strings": body.stop,
        }
        settings = self.defaults | {
            name: generation.checked_setting(name, x) for name, x in given.items() if x is not None
        }
        if not settings["temperature"]:
            settings |= {"top_k": None, "top_p": None}
        settings["seed"] = secrets.randbits(32) if body.seed is None else body.seed % 2**32
        return Sampling(**settings, stop_tokens=() if body.ignore_eos else tuple(self._stop_tokens))

    def _fitted(
        self, sampling: Sampling, prompt: np.ndarray, max_tokens: int | None, chat: bool
    ) -> Sampling:
        """The settings with this prompt's number of tokens. Only a default one is cut to fit."""
        param, room = "messages" if chat else "prompt", self.max_length - len(prompt)
        if max_tokens is None:
            usual = self._chat_tokens(len(prompt)) if chat else _COMPLETION_TOKENS
            max_tokens = max(min(self.defaults.get("max_new_tokens", usual), room), 1)
        if max_tokens > room:
            cause = f"the prompt has {len(prompt)} tokens, and {max_tokens} more are asked for"
            raise self._too_long(cause, param)
        sampling = sampling.replace(max_new_tokens=max_tokens)
        try:
            sampling.steps(self.config, prompt[None])
        except InputError as error:
            raise Refusal(400, str(error), param) from None
        return sampling

    def _chat_tokens(self, length: int) -> int:
        """All that fit. But the number chooses the rotary tables, where they depend on the length.

        So a chat stays within their original length, as long as an eighth of that is left.
        """
        scalings = self.config.length_scalings if self.config.rope_seq_len is None else ()
        ends = (x.original_length for x in scalings if 8 * length <= 7 * x.original_length)
        return min([self.max_length, *ends]) - length

    def _too_long(self, cause: str, param: str) -> Refusal:
        message = (
            f"the maximum context length is {self.max_length} tokens, but {cause}; "
            f"shorten the {param}, or lower max_tokens"
        )
        return Refusal(400, message, param, "context_length_exceeded")
