"""Continuous batching: replies join and leave a pool of cache slots between decode steps."""

import collections
import functools
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from jaxmodel.config import ModelConfig
from jaxmodel.config.sampling import Sampling
from jaxmodel.formats.generation import checked_setting
from jaxmodel.formats.replies import Reply
from jaxmodel.formats.stored import Assets
from jaxmodel.formats.tokenizer import Tokenizer
from jaxmodel.support.errors import InputError, require
from torch_bridge import prefill
from torch_bridge.graphs import SUPPORT
from torch_bridge.sampling import Sampler
from torch_bridge.slots import Slots
from torch_bridge.step import Decoder, Step
from torch_bridge.switches import SERVING_CHUNK, SLOTS, count, slot_length
from torch_bridge.tensors import to_array, to_tensor


class LanguageModel(Protocol):
    """What an engine uses of a `Model`."""

    config: ModelConfig
    assets: Assets

    def _decoder(self) -> Decoder: ...


class Engine:
    """Generates many replies at once, each with its own settings, and each as it would alone.

    Call `step` while `busy`, from one thread. Over several ranks, all make the same calls.

    Args:
        slots: How many replies run at once. The rest wait, and start in the order that they came.
        max_length: The most tokens of a prompt and its reply together: 4096 by default, or the
            model's limit if that is less.
        prefill_chunk: Between two decode steps, at most this many tokens of short prompts are
            read, and this many of one long prompt.
        graph: On an NPU or a GPU, replay decode steps as graphs.
        offline: Nobody waits for single tokens or sends a next turn. So all prompts that have a
            slot are read before the next decode step, and no state is kept.
    """

    def __init__(
        self,
        model: LanguageModel,
        *,
        slots: int = SLOTS,
        max_length: int | None = None,
        prefill_chunk: int = SERVING_CHUNK,
        graph: bool = True,
        offline: bool = False,
    ) -> None:
        self.max_length = slot_length(model.config, max_length)
        slots, prefill_chunk = count("slots", slots), count("prefill_chunk", prefill_chunk)
        self._model = decoder = model._decoder()
        self._assets, self._chunk, self._offline = model.assets, prefill_chunk, offline
        # By the device alone, so that ranks agree on the shapes even if one cannot capture.
        self._few_shapes = graph and decoder.device.type in SUPPORT
        with torch.inference_mode():
            self._slots = Slots(decoder, slots, self.max_length)
            self._sampler = sampler = Sampler(
                slots,
                model.config.vocab_size,
                decoder.device,
                decoder.ranks,
                replayed=self._few_shapes,
            )
        self._step = Step(
            decoder, self._slots.cache, sampler.tokens, then=sampler.pick, graph=graph
        )
        self._queue: collections.deque[Reply] = collections.deque()
        self._suspects: set[Reply] = set()  # Their shared call failed, so each is read alone.
        self._has_read = False

    @property
    def running(self) -> int:
        """How many slots are in use."""
        return len(self._slots.running) + (self._slots.long is not None)

    @property
    def waiting(self) -> int:
        """How many replies have not started."""
        return len(self._queue)

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    def submit(self, prompt: str | Sequence[int] | np.ndarray | Tensor, /, **options: Any) -> Reply:
        """Queue a text or its tokens, and return the reply that steps will fill in.

        The options are `max_new_tokens`, `temperature`, `top_k`, `top_p`, `repetition_penalty`,
        `seed` and `stop_tokens` as in `Model.generate`, and these:

        Args:
            stop_strings: The text ends before the first of these.
            logprobs: Report log-probabilities, with those of this many likeliest tokens.
            score_prompt: Report them for the prompt too.
        """
        require("prefill_chunk" not in options, "give prefill_chunk to the Engine")
        score_prompt, config = options.pop("score_prompt", False), self._model.config
        sampling = Sampling(**{name: checked_setting(name, x) for name, x in options.items()})
        has_text = isinstance(prompt, str) or sampling.stop_strings
        tokenizer = self._tokenizer if has_text or self._assets.get("tokenizer.json") else None
        ids = self._tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        tokens = to_array(to_tensor(ids))
        require(tokens.ndim == 1, f"a prompt is one row of tokens, not of the shape {tokens.shape}")
        sampling.steps(config, tokens[None])
        backend = tokenizer.backend if tokenizer else None
        reply = Reply(config, tokens, sampling, tokenizer=backend, score_prompt=score_prompt)
        self.add(reply)
        return reply

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._assets)

    def add(self, reply: Reply) -> None:
        """Queue a reply whose prompt is checked."""
        if len(reply.prompt) + reply.steps > self.max_length:
            raise InputError(
                f"a prompt of {len(reply.prompt)} tokens and {reply.steps} new ones do not fit in "
                f"{self.max_length}; ask for fewer, or give the Engine a larger max_length"
            )
        self._queue.append(reply)

    @torch.inference_mode()
    def cancel(self, reply: Reply) -> None:
        """End a reply, and free its slot at once. A finished one stays as it is."""
        if reply.finish:
            return
        slots = self._slots
        if reply is slots.long:
            slots.start_long()
        elif reply not in slots.running:
            require(reply in self._queue, "the reply belongs to another engine")
            self._queue.remove(reply)
            self._suspects.discard(reply)
        reply.finish = "cancelled"
        self._remove_finished()

    @torch.inference_mode()
    def step(self) -> list[Reply]:
        """Read some prompts, or decode one token for all that run. The two take turns.

        Returns the replies that got a token or finished. An error that concerns one of them, such
        as logits that are not finite, ends only that one, and is its `error`.
        """
        slots = self._slots
        can_read = slots.long or (self._queue and self.running < slots.count)
        is_turn = self._offline or not self._has_read or not slots.running
        self._has_read = bool(can_read and is_turn)
        advanced = self._read() if self._has_read else self._decode()
        self._remove_finished()
        return advanced

    def _decode(self) -> list[Reply]:
        slots, replies = self._slots, list(self._slots.running)
        if not (rows := len(replies)):
            return []
        if self._few_shapes:  # 1, 2, 3, 4, 6, 8, 12, 16 and so on.
            unit = 1 << max(rows.bit_length() - 2, 0)
            rows = min(-(-rows // unit) * unit, slots.count - (slots.long is not None))
        slots.make_spare(rows)
        self._sampler.prepare(replies)
        self._add_tokens(replies, self._step(rows, self._sampler.needs))
        return replies

    def _add_tokens(self, replies: Sequence[Reply], records: Tensor) -> None:
        dtype = self._model.dtype_name
        for reply, record in zip(replies, records.cpu().numpy(), strict=False):
            try:
                reply.add(record, dtype)
            except Exception as error:  # A tokenizer can fail in any way.
                reply.fail(error)

    def _read(self) -> list[Reply]:
        slots, first = self._slots, len(self._slots.running)
        short = self._admit()
        lengths = [len(reply.prompt) - reply.reused for reply in short]
        again: list[Reply] = []
        for group in prefill.groups(lengths, self._chunk, self._model.device):
            replies = short[group.start : group.stop]
            if not self._read_together(first + group.start, replies):
                again += replies
        if long := slots.long:
            self._read_together(slots.count - 1, [long])
            if long.tokens or long.finish:
                slots.start_long()
        for reply in reversed(again):
            slots.remove(slots.running.index(reply), keep=False)
            reply.reused, reply.prompt_logprobs = 0, []
            self._queue.appendleft(reply)
            self._suspects.add(reply)
        return slots.running[first:]

    def _admit(self) -> list[Reply]:
        """Give slots to the first in the queue, and return those with short prompts.

        A long prompt that waits for the one before it is passed, but its slot is held for it.
        """
        slots, budget, short, passed = self._slots, self._chunk, [], list[Reply]()
        while self._queue and self.running + len(passed) < slots.count:
            reply = self._queue[0]
            length = len(reply.prompt) - slots.reusable(reply)
            if length <= self._chunk and reply not in self._suspects:
                if (budget := budget - length) < 0:
                    break
                slots.add(reply)
                short.append(reply)
            elif slots.long:
                passed.append(reply)
            else:
                slots.add(reply, long=True)
                self._suspects.discard(reply)
            self._queue.popleft()
        self._queue.extendleft(reversed(passed))
        return short

    def _read_together(self, start: int, replies: list[Reply]) -> bool:
        """One call, and a first token if it ends the prompts. False if it failed for several."""
        try:
            hidden = prefill.read(self._model, self._slots, start, replies, self._chunk)
            if self._slots.cache.host_length[start] == len(replies[0].prompt):
                self._sampler.prepare(replies)
                self._add_tokens(replies, self._sampler.pick(self._model.project(hidden)))
        except Exception as error:  # Such as no memory for this prompt's activations.
            if self._model.ranks.count > 1:
                raise  # The other ranks are waiting in a collective.
            if len(replies) > 1:
                return False
            replies[0].fail(error)
        return True

    def _remove_finished(self) -> None:
        running = self._slots.running
        for slot in reversed(range(len(running))):
            if running[slot].finish:
                self._slots.remove(slot, keep=not (self._offline or running[slot].error))
