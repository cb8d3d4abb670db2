"""Arrays by tap name as the candidate, from any framework: given, or from a function."""

import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxmodel.config import ModelConfig
from jaxmodel.support.errors import InputError, suggestion
from parity.arguments import Arguments
from parity.candidate import Candidate
from parity.layouts import PLAIN, Layout
from parity.recording import Recording
from parity.taps import Trace, comparable_names, unknown_tap
from parity.views import best_reading, views

_RUNS = ("plain", "padded", "packed")


def _is_by_run(arrays: Mapping[str, Any]) -> bool:
    return any(isinstance(value, Mapping) for value in arrays.values())


def require_known_names(arrays: Mapping[str, Any], config: ModelConfig, start: str | None) -> None:
    """Refuse a map of tap points, or of runs with such maps, that is empty or misspelt."""
    known = comparable_names(config, start)
    if start is not None:  # Only the layer itself was given JAX's input.
        known = [name for name in known if f"{name}.".startswith(f"{start}.")]
    for run, taps in arrays.items() if _is_by_run(arrays) else [("plain", arrays)]:
        if run not in _RUNS or not isinstance(taps, Mapping):
            raise InputError(f"{run!r} is no run with its arrays; {suggestion(str(run), _RUNS)}")
        for name in taps:
            if name not in known:
                raise unknown_tap(str(name), config, start)
        if all(name.endswith(".experts") for name in taps):
            raise InputError(f"there are no arrays to compare; give some, such as {known[-1]!r}")


class Arrays(Candidate):
    """A port that parity cannot reach into, so that each layer inherits the errors before it.

    Attributes:
        dtypes: The types that the arrays came in.
    """

    name, required, takes_noise = "your arrays", frozenset(), False

    def __init__(
        self, source: Mapping[str, Any] | Callable, recording: Recording, *, start: str | None
    ) -> None:
        self.start, self.isolates, self._recording = start, start is not None, recording
        self.dtypes: set[str] = set()
        self._refusals: dict[str, str] = {}
        layouts = {layout.name: layout for layout in (PLAIN, *recording.layouts)}
        if not isinstance(source, Mapping):
            source = self._computed(source, layouts)
        require_known_names(source, recording.config, start)
        if not _is_by_run(source):  # They belong to the caller's own mask or documents, if any.
            source = {recording.layouts[0].name if len(layouts) == 2 else "plain": source}
        for run in source.keys() - layouts.keys():
            raise InputError(f"JAX made no {run} run of this input; {suggestion(run, layouts)}")
        self._traces = {
            run: {name: self._read(name, array, layouts[run]) for name, array in taps.items()}
            for run, taps in source.items()
        }
        self.drafts = any(name.startswith("mtp.") for taps in source.values() for name in taps)

    def _computed(self, function: Callable, layouts: Mapping[str, Layout]) -> dict[str, Any]:
        recording, arguments, results = self._recording, Arguments(function), {}
        for run, layout in layouts.items():
            if reason := arguments.refusal(layout):
                self._refusals[run] = f"the function {reason}"
                continue
            x = recording.input_of(self.start, run) if self.start else recording.tokens.copy()
            result = function(x, **arguments.of(layout, x.shape))
            taps = result if isinstance(result, Mapping) else {self.start or "logits": result}
            require_known_names(taps, recording.config, self.start)
            # Read at once, since the function may fill the same arrays again.
            results[run] = {name: self._read(name, array, layout) for name, array in taps.items()}
        return results

    def _read(self, name: str, value: Any, layout: Layout) -> np.ndarray:
        want = self._recording.full_pass(layout)[name]
        self.dtypes.update(re.findall(r"b?float\d+", str(getattr(value, "dtype", "")).lower()))
        if "torch" in sys.modules and sys.modules["torch"].is_tensor(value):
            value = value.detach().cpu().float().numpy()
        try:
            array = np.array(value, np.float32).astype(want.dtype, copy=False)
        except (TypeError, ValueError):
            raise InputError(f"{name!r} must be an array, not a {type(value).__name__}") from None
        real = layout.real(want.shape)
        readings = [(array, view) for view in views(array.shape, want.shape[-1], real)]
        if not readings:
            raise InputError(
                f"{name!r} must have the shape {want.shape}, not {array.shape}; compute it on "
                "parity.make_inputs(model), or give the tokens= that it was computed on"
            )
        return best_reading(readings, want, real)[1].read(array)

    def describe(self) -> str:
        return f"arrays of {' and '.join(sorted(self.dtypes)) or 'numbers'}"

    def refusal(self, layout: Layout, shape: tuple[int, ...]) -> str | None:
        if layout.name in self._traces:
            return None
        return self._refusals.get(layout.name, "there are none for it")

    def notes(self, length: int, *, failed: set[str]) -> list[str]:
        if self.isolates or not failed:
            return []
        return [
            "Arrays inherit the errors of earlier layers, so only the first failure counts. If all "
            "of them fail, check that they were computed on the same input."
        ]

    def run(
        self,
        tokens: np.ndarray,
        *,
        layout: Layout = PLAIN,
        inputs: Trace | None = None,
        cached: bool = False,
    ) -> Trace:
        return dict(self._traces[layout.name])
