"""The options of `generate`, and the checks on its prompt, which both frameworks share."""

import math
from typing import Annotated

import numpy as np
from jaxtyping import Bool, Int

from jaxmodel.config.base import Config
from jaxmodel.config.fields import Count, Length, NonNegative, Range
from jaxmodel.config.model import ModelConfig
from jaxmodel.support.errors import InputError, notice, require

Share = Annotated[float, Range(math.ulp(0), 1, "above 0 and at most 1")]
Penalty = Annotated[float, Range(1e-6, 1e6, "from 1e-6 to 1e6")]
Seed = Annotated[int, Range(0, 2**32 - 1, "from 0 to 4294967295")]
Steps = Annotated[int, Range(0, 2**31 - 1, "from 0 to 2147483647")]

MAX_BATCH_TOKENS = 2**20
"""A command runs fewer prompts at once if their number times the longest would pass this."""

MAX_LOGPROBS = 20
TopCount = Annotated[int, Range(0, MAX_LOGPROBS, f"from 0 to {MAX_LOGPROBS}")]


class Sampling(Config):
    """How to continue a prompt. The penalty applies first, then temperature, `top_k` and `top_p`.

    Attributes:
        temperature: 0 takes the likeliest token.
        top_k: Draw among this many likeliest tokens. Both filters keep ties with their last.
        top_p: Draw among the fewest likeliest tokens whose probabilities reach this sum.
        repetition_penalty: For each token that a row already holds, a positive logit is divided
            by this and a negative one multiplied (arXiv 1909.05858).
        stop_tokens: A row that produces one of these ids is finished.
        stop_strings: So is a row whose new text contains one of these.
        logprobs: Report each token's log-probability, and those of this many likeliest tokens.
        prefill_chunk: The prompt is read this many tokens at a time, which bounds memory.
    """

    max_new_tokens: Steps = 32
    temperature: NonNegative = 0.0
    top_k: Length | None = None
    top_p: Share | None = None
    repetition_penalty: Penalty = 1.0
    seed: Seed = 0
    stop_tokens: tuple[Count, ...] = ()
    stop_strings: tuple[str, ...] = ()
    logprobs: TopCount | None = None
    prefill_chunk: Length = 512

    def _validate(self) -> None:
        require(all(self.stop_strings), "a stop string is empty; give at least one character")

    @property
    def float32_temperature(self) -> float:
        """The temperature within what float32 can divide by, which changes no draw."""
        return min(max(self.temperature, 1e-30), 1e30)

    def steps(
        self,
        config: ModelConfig,
        tokens: Int[np.ndarray, "batch seq"],
        mask: Bool[np.ndarray, "batch seq"] | None = None,
    ) -> int:
        """Check a batch of prompts, and return how many tokens may follow it in this model."""
        longest = _check_prompts(config, tokens, mask)
        for token in self.stop_tokens:
            require(
                token < config.vocab_size,
                f"the stop token {token} is outside the vocabulary of {config.vocab_size}",
            )
        if not self.temperature and (self.top_k or self.top_p):
            notice("top_k and top_p have no effect at temperature 0; set a temperature")
        limit = config.max_length
        if limit is None or longest + self.max_new_tokens <= limit:
            return self.max_new_tokens
        require(
            longest < limit,
            f"a prompt of {longest} tokens leaves no room in the model's limit of {limit}; "
            "shorten it",
        )
        notice(f"the model's limit of {limit} tokens ends generation after {limit - longest} more")
        return limit - longest

    def final_length(self, config: ModelConfig, length: int) -> int:
        """How long a prompt of this length may grow."""
        return min(length + self.max_new_tokens, config.max_length or 2**31 - 1)


def not_finite(dtype: str) -> InputError:
    """The error for logits that are infinite or NaN, in a model that computes in this type."""
    if dtype == "float16":
        return InputError(
            "the logits are not finite, as when a model overflows float16; "
            "use the dtype bfloat16 or float32"
        )
    return InputError("the logits are not finite; check the weights for NaN or huge values")


def _check_prompts(config: ModelConfig, tokens: np.ndarray, mask: np.ndarray | None) -> int:
    """The length of the longest prompt."""
    require(tokens.ndim == 2, f"tokens must have the shape (batch, seq), not {tokens.shape}")
    require(tokens.size, "the prompt is empty; give at least one token")
    require(tokens.dtype.kind in "iu", f"tokens must be integers, not {tokens.dtype}")
    real = np.ones(tokens.shape, bool) if mask is None else mask.astype(bool)
    require(
        real.shape == tokens.shape,
        f"mask must have the shape of the tokens, {tokens.shape}, not {real.shape}",
    )
    lengths = real.sum(1)
    require(lengths.all(), f"the prompt in row {lengths.argmin()} is empty: its mask is all false")
    used = tokens if mask is None else tokens[real]
    for token in (used.min(), used.max()):
        require(
            0 <= token < config.vocab_size,
            f"the token {token} is outside the model's vocabulary of {config.vocab_size}; "
            "use the model's own tokenizer",
        )
    return int(lengths.max())
