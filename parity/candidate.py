"""What the PyTorch side of a comparison must offer."""

from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from parity.findings import WeightDifference
from parity.taps import Trace


class Candidate(Protocol):
    """The implementation that is compared with a recording of JAX."""

    name: str
    drafts: bool  # Whether it runs multi-token prediction.

    def run(
        self, tokens: np.ndarray, *, inputs: Trace | None = None, cached: bool = False
    ) -> Trace:
        """The output at every tap point; one that is missing fails. Routers' choices are optional.

        With `inputs`, each layer, the final norm and the head take their input from there.
        """

    def gradients(self, tokens: np.ndarray) -> dict[str, np.ndarray]:
        """Sketches of the next-token loss's gradients."""

    def with_noise(self, size: float, seed: int) -> AbstractContextManager[None]:
        """Inside, every branch's input and output have relative noise of this size."""

    def decodes_like_a_full_pass(self, length: int) -> bool:
        """Whether its decoding is meant to equal its full pass, on rows of this length."""

    def unloaded_weights(self) -> list[WeightDifference]:
        """The weights that it did not find, and initialised at random."""

    def notes(self, length: int, *, cache_fails: bool) -> list[str]:
        """What a reader of the report should know about it."""

    def describe(self) -> str:
        """The version, device and type of the runs so far."""
