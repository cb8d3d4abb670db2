"""Which candidate a call means, and whether its options suit that candidate."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxmodel.config import ModelConfig
from jaxmodel.formats.stored import StoredModel
from jaxmodel.support.errors import InputError, suggestion
from parity import metrics
from parity.candidate import Candidate
from parity.inputs import (
    hugging_face_folder,
    is_model_of,
    is_torch_module,
    is_transformers_model,
)
from parity.recording import Recording
from parity.sides.arrays import Arrays, require_known_names
from parity.tap_map import TapMap
from parity.taps import require_start
from torch_bridge.device import choose_device, import_torch, usable_device
from torch_bridge.switches import QUANTIZATIONS

_DTYPES = ("float32", "float16", "bfloat16")


def _checked_tolerance(value: Any) -> float:
    """As a Python float, since a report is written as JSON."""
    with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if not isinstance(value, bool | str | bytes) and 0 < float(value) < math.inf:
            return float(value)
    raise InputError(f"the tolerance must be a finite number above 0, not {value!r}")


@dataclasses.dataclass(frozen=True)
class Options:
    """The options of `replay` that describe the candidate."""

    against: str = "torch"
    device: str = "auto"
    dtype: str | None = None
    quantize: str | None = None
    tolerance: float | None = None
    taps: "TapMap | None" = None
    layer: str | None = None
    call: Callable | None = None
    seq_first: bool = False

    def __post_init__(self) -> None:
        if self.against not in ("torch", "transformers"):
            raise InputError(f"against must be 'torch' or 'transformers', not {self.against!r}")
        if self.tolerance is not None:
            object.__setattr__(self, "tolerance", _checked_tolerance(self.tolerance))
        if self.quantize not in (None, *QUANTIZATIONS):
            advice = suggestion(str(self.quantize), QUANTIZATIONS)
            raise InputError(f"quantize cannot be {self.quantize!r}; {advice}")
        if self.call is not None and not callable(self.call):
            raise InputError("call must be a function of the module and its input")

    def given(self, *names: str) -> list[str]:
        """Those of these options that do not have their defaults."""
        return [name for name in names if getattr(self, name) != getattr(Options, name)]

    def refuse(self, reason: str, *names: str) -> None:
        for name in self.given(*names):
            raise InputError(f"{name} has no effect {reason}; leave it out")


_OF_PORTS = ("taps", "layer", "call", "seq_first")


class Choice(NamedTuple):
    """A candidate, and the coarsest type that it computes in or stores its weights in."""

    candidate: Candidate
    dtype: str


def chosen_dtype(asked: str | None, model: object, default: str) -> str:
    """The type asked for, else a live model's own, else the default."""
    name = str(asked or getattr(model, "dtype", default)).removeprefix("torch.")
    if name not in _DTYPES:
        raise InputError(f"dtype cannot be {name!r}; {suggestion(name, _DTYPES)}")
    return name


def is_port(model: object) -> bool:
    """Whether this is someone's module, function or arrays, with no weights that we can read."""
    ours = is_model_of(model, "torch_bridge.model") or is_model_of(model, "jaxmodel.model")
    return not ours and (isinstance(model, Mapping) or callable(model))


def _finds_its_own_taps(port: Any, options: Options) -> bool:
    """Whether this is a whole transformers model, to be tapped as `--against transformers` does."""
    whole = is_transformers_model(port) and port.get_output_embeddings() is not None
    return whole and not options.given(*_OF_PORTS)


def choose_model(model: Any, stored: StoredModel, options: Options, default_dtype: str) -> Choice:
    """The bridge or transformers, on weights that we can read."""
    import_torch()  # It names a missing extra, and copes with a torch_npu that has no CANN.
    from parity.sides.bridge import Bridge
    from parity.sides.hugging_face import Transformers
    from torch_bridge.model import Model

    options.refuse("with a model folder or a whole torch_bridge.Model", *_OF_PORTS)
    usable_device(options.device)
    device, dtype = (
        choose_device(options.device).device,
        chosen_dtype(options.dtype, model, default_dtype),
    )
    if options.against == "transformers":
        options.refuse("with transformers", "quantize")
        folder = hugging_face_folder(model)
        return Choice(Transformers.load(stored, folder, device=device, dtype=dtype), dtype)
    if not (live := isinstance(model, Model)):
        model = Model.from_stored(stored, device=device, dtype=dtype, quantize=options.quantize)
    elif options.quantize not in (None, model.quantize):
        raise InputError("a live torch_bridge model runs as it is; give quantize to its load")
    elif dtype != chosen_dtype(None, model, dtype) or options.device not in (
        "auto",
        str(model.device),
    ):
        raise InputError("a live torch_bridge model runs as it is; leave out dtype and device")
    return Choice(Bridge(model, live=live), model.quantize or dtype)


def prepare_port(port: Any, config: ModelConfig, options: Options) -> Callable[[Recording], Choice]:
    """Check all that can be checked before JAX runs. The result takes JAX's recording."""
    if isinstance(port, type):
        raise InputError(f"{port.__name__} is a class; give an instance that holds the weights")
    options.refuse("with a port, which runs where it is", "device")
    if not is_transformers_model(port):
        options.refuse("with a port", "against")
    if options.layer is not None:
        require_start(config, options.layer)
    asked = [chosen_dtype(options.dtype, None, "float32"), *filter(None, [options.quantize])]

    def choice(candidate: Candidate, dtypes: set[str]) -> Choice:
        return Choice(candidate, metrics.coarsest(*asked, *dtypes.intersection(_DTYPES)))

    if not is_torch_module(port):
        options.refuse("with arrays or a function", "taps", "call", "seq_first")
        if isinstance(port, Mapping):
            require_known_names(port, config, options.layer)

        def read_arrays(recording: Recording) -> Choice:
            arrays = Arrays(port, recording, start=options.layer)
            return choice(arrays, arrays.dtypes)

        return read_arrays

    from parity.sides.hugging_face import Transformers
    from parity.sides.module import Module, find_places
    from parity.sides.pytorch import device_of, dtypes_of

    if device_of(port).type == "meta":
        raise InputError("the module is on the meta device; load its weights onto a real one first")
    if _finds_its_own_taps(port, options):
        live = Transformers(port, config, own_config=config, origin=", live")
        return lambda _: choice(live, dtypes_of(port))
    places = find_places(port, options.taps, config, options.layer)

    def tap_module(recording: Recording) -> Choice:
        start, call, seq_first = options.layer, options.call, options.seq_first
        module = Module(port, places, recording, start=start, call=call, seq_first=seq_first)
        return choice(module, dtypes_of(port))

    return tap_module
