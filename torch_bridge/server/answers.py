"""Replies in OpenAI's formats, whole or as the chunks of a stream."""

import codecs
import functools
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tokenizers

from jaxmodel.formats.detokenizing import token_bytes
from jaxmodel.formats.replies import Logprobs, Reply
from torch_bridge.server.orders import Order

Json = dict[str, Any]
Spell = Callable[[int], bytes]

_LEAST_LOGPROB = -9999.0  # JSON has no infinity.


def speller(tokenizer: tokenizers.Tokenizer) -> Spell:
    """Each token's bytes, worked out once."""
    return functools.cache(functools.partial(token_bytes, tokenizer))


class Answer:
    """One request's response. Its replies may grow in another thread meanwhile."""

    def __init__(self, order: Order, replies: Sequence[Reply], model: str, spell: Spell) -> None:
        self._order, self._replies, self._spell = order, replies, spell
        self._head = {
            "id": f"{'chatcmpl' if order.chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        if order.chat:
            self._head["object"] = "chat.completion.chunk" if order.stream else "chat.completion"
        self._sent = dict.fromkeys(range(len(replies)), 0)  # Tokens, of each unfinished choice.

    @property
    def is_sent(self) -> bool:
        return not self._sent

    def whole(self) -> Json:
        return self._head | {"choices": list(self._news()), "usage": self._usage()}

    def chunks(self) -> list[Json]:
        """What has come since the last call and, after the last of that, the usage if asked for."""
        head = self._head | ({"usage": None} if self._order.stream_usage else {})
        chunks = [head | {"choices": [choice]} for choice in self._news()]
        if self.is_sent and self._order.stream_usage:
            chunks.append(head | {"choices": [], "usage": self._usage()})
        return chunks

    def _news(self) -> Iterator[Json]:
        for index, start in list(self._sent.items()):
            reply = self._replies[index]
            finish, stop = reply.finish, len(reply.pieces)  # In this order, or the last is missed.
            if finish in ("stop", "length"):
                del self._sent[index]
            elif not finish and stop > start:
                self._sent[index] = stop
            else:
                continue
            fields = self._message if self._order.chat else self._text
            yield {"index": index, **fields(index, range(start, stop)), "finish_reason": finish}

    def _message(self, index: int, new: range) -> Json:
        reply, logprobs = self._replies[index], None
        message = {} if new.start else {"role": "assistant"}
        message["content"] = "".join(reply.pieces[new.start : new.stop])
        if reply.sampling.logprobs is not None:
            shown = (i for i in new if reply.tokens[i] not in reply.sampling.stop_tokens)
            logprobs = {"content": [self._entry(reply.tokens[i], reply.logprobs[i]) for i in shown]}
        return {"delta" if self._order.stream else "message": message, "logprobs": logprobs}

    def _entry(self, token: int, logprobs: Logprobs) -> Json:
        def entry(token: int, logprob: float) -> Json:
            fields = {"token": self._name(token), "logprob": max(logprob, _LEAST_LOGPROB)}
            return fields | {"bytes": list(self._spell(token))}

        top = [entry(*pair) for pair in logprobs.top.items()]
        return entry(token, logprobs.logprob) | {"top_logprobs": top}

    def _text(self, index: int, new: range) -> Json:
        reply, echoes, part = self._replies[index], self._order.echoes, slice(new.start, new.stop)
        echo = echoes[index] if echoes else ""
        text = ("" if new.start else echo) + "".join(reply.pieces[part])
        if reply.sampling.logprobs is None:
            return {"text": text, "logprobs": None}
        tokens, scores = reply.tokens[part], list[Logprobs | None](reply.logprobs[part])
        offsets = [len(echo) + offset for offset in reply.offsets[part]]
        if echoes and not new.start:
            prompt = reply.prompt.tolist()
            tokens, scores = prompt + tokens, [None, *reply.prompt_logprobs, *scores]
            offsets = [*self._offsets(prompt, echo), *offsets]
        logprobs = {
            "tokens": [self._name(token) for token in tokens],
            "token_logprobs": [x and max(x.logprob, _LEAST_LOGPROB) for x in scores],
            "top_logprobs": [x and self._top(t, x) for t, x in zip(tokens, scores, strict=True)],
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}

    def _top(self, token: int, logprobs: Logprobs) -> dict[str, float]:
        """The likeliest tokens and the chosen one. Of two with one name, the likelier stands."""
        top: dict[str, float] = {}
        for other, logprob in [*logprobs.top.items(), (token, logprobs.logprob)]:
            top.setdefault(self._name(other), max(logprob, _LEAST_LOGPROB))
        return top

    def _name(self, token: int) -> str:
        try:
            return self._spell(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._spell(token))

    def _offsets(self, tokens: Sequence[int], text: str) -> Iterator[int]:
        """Where each token starts. What the tokenizer added, such as a BOS, takes no room."""
        decoder, at = codecs.getincrementaldecoder("utf-8")("replace"), 0
        for token in tokens:
            yield at
            piece = decoder.decode(self._spell(token))
            forms = (piece, piece.removeprefix(" "))
            at += next((len(form) for form in forms if text.startswith(form, at)), 0)

    def _usage(self) -> Json:
        firsts = self._replies[:: self._order.n]
        prompt = sum(len(reply.prompt) for reply in firsts)
        completion = sum(len(reply.tokens) for reply in self._replies)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(reply.reused for reply in firsts)},
        }
