"""What the other side of a comparison must offer."""

import abc
import contextlib
from typing import NamedTuple

import numpy as np

from jaxmodel.formats.stored import StoredModel
from parity.findings import WeightDifference
from parity.layouts import PLAIN, Layout
from parity.taps import Trace


class Quantized(NamedTuple):
    """A candidate's weights after quantisation.

    Attributes:
        values: What they stand for, as floats.
        names: Those that are in int8.
        has_original: Whether it was quantised for this comparison, from floats that are at hand.
    """

    values: StoredModel
    names: frozenset[str]
    has_original: bool


class Candidate(abc.ABC):
    """The implementation that is compared with a recording of JAX.

    Attributes:
        required: The tap points that it must show, and None for all. Others count if it shows them.
        start: The tap point at whose input it begins, if it is not given the tokens.
        drafts: Whether it runs multi-token prediction.
        isolates: Whether `run` can give each layer JAX's input.
        takes_noise: Whether `with_noise` reaches it, so that limits can be measured.
    """

    name: str
    required: frozenset[str] | None = None
    start: str | None = None
    drafts = isolates = takes_noise = True

    @abc.abstractmethod
    def run(
        self,
        tokens: np.ndarray,
        *,
        layout: Layout = PLAIN,
        inputs: Trace | None = None,
        cached: bool = False,
    ) -> Trace:
        """The output at its tap points. Routers' choices are optional.

        With `inputs`, each layer, the final norm and the head take their input from there.
        """

    @abc.abstractmethod
    def describe(self) -> str:
        """The version, device and type of the runs so far."""

    def refusal(self, layout: Layout, shape: tuple[int, ...]) -> str | None:
        """Why it cannot be given this padding or these documents."""
        return None

    def gradients(self, tokens: np.ndarray) -> dict[str, np.ndarray]:
        """Sketches of the next-token loss's gradients."""
        return {}

    def with_noise(self, size: float, seed: int) -> contextlib.AbstractContextManager[None]:
        """Inside, every branch's input and output have relative noise of this size."""
        return contextlib.nullcontext()

    def decodes_like_a_full_pass(self, length: int) -> bool:
        """Whether it has a cache that is meant to give its full pass, on rows of this length."""
        return False

    def in_int8(self) -> Quantized | None:
        """Its weights, if they are quantised."""
        return None

    def unloaded_weights(self) -> list[WeightDifference]:
        """The weights that it did not find, and initialised at random."""
        return []

    def notes(self, length: int, *, failed: set[str]) -> list[str]:
        """What a reader of the report should know about it, given the checks that failed."""
        return []
