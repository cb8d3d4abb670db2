"""Showing generated tokens as they come, and timing them."""

import re
import sys
import time
from collections.abc import Sequence

from jaxmodel.formats.replies import Reply

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Meter:
    """Measures prefill time (up to each prompt's first token) and decoding speed."""

    def __init__(self) -> None:
        self.prefill_seconds = self.decode_seconds = 0.0
        self.decoded_tokens = 0
        self._last = time.perf_counter()

    def step(self, advanced: Sequence[Reply]) -> None:
        """Count one piece of work, which either read prompts or decoded."""
        before, self._last = self._last, time.perf_counter()
        if advanced and len(advanced[0].tokens) > 1:
            self.decode_seconds += self._last - before
            self.decoded_tokens += len(advanced)
        else:
            self.prefill_seconds += self._last - before

    def summary(self, replies: Sequence[Reply]) -> str:
        line = (
            f"{sum(len(x.prompt) for x in replies)} prompt tokens in {self.prefill_seconds:.2f} s"
        )
        line += f", then {sum(len(x.tokens) for x in replies)} new tokens"
        if self.decoded_tokens:
            line += f" at {self.decoded_tokens / self.decode_seconds:.1f} tokens/s"
        return line


def show(text: str) -> None:
    """Write text at once. A terminal gets no control codes, whatever the model produced."""
    if sys.stdout.isatty():
        text = _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
