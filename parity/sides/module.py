"""Any `nn.Module` as the candidate, tapped by hooks at the places that a map names.

A layer is isolated by handing on JAX's value from each tap point, once the module's own is read.
So nothing needs to be known of how its layers are called.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from jaxmodel.config import ModelConfig
from jaxmodel.support.errors import InputError
from parity.arguments import Arguments
from parity.candidate import Candidate
from parity.inputs import is_transformers_model
from parity.layouts import PLAIN, Layout
from parity.recording import Recording
from parity.sides import hugging_face
from parity.sides.probe import Probe
from parity.sides.pytorch import borrowed, device_of, dtypes_of, with_noise
from parity.tap_map import Submodule, TapMap, resolve
from parity.taps import Trace, branch_taps
from torch_bridge.layers.layer import Layer


def _modules(module: nn.Module) -> dict[str, nn.Module]:
    return dict(module.named_modules(remove_duplicate=False))


def find_places(
    module: nn.Module, taps: "TapMap | None", config: ModelConfig, start: str | None
) -> dict[str, Submodule]:
    """The map with its patterns expanded.

    With `start`, the module's result is by default that of the last layer that the map reaches.
    """
    modules = _modules(module)
    places = resolve({} if taps is None else taps, config, modules, start)
    if taps is not None and not places:
        raise InputError("taps is empty; name a tap point, or leave it out to compare the result")
    for name, place in places.items():
        if place.name and isinstance(modules[place.name], torch.jit.ScriptModule):
            raise InputError(
                f"taps[{name!r}]: {place.name!r} is TorchScript, which takes no hooks; "
                "give the module before it is scripted"
            )
    if start and all(place.name for place in places.values()):
        last = [start, *places][-1].removesuffix(".experts")
        if last in branch_taps(config) and last != start:
            last = last.rpartition(".")[0]
        places.setdefault(last, Submodule(""))
    return places


class Module(Candidate):
    """A port. `call(module, input, ...)` stands in for its own call; `start` is `layer=`."""

    def __init__(
        self,
        module: nn.Module,
        places: dict[str, Submodule],
        recording: Recording,
        *,
        start: str | None,
        call: Callable | None,
        seq_first: bool,
    ) -> None:
        self.name, self.start, self.required = type(module).__name__, start, frozenset(places)
        self.drafts = any(name.startswith("mtp.") for name in places)
        self._module, self._places, self._recording = module, places, recording
        self._call, self._seq_first, self._modules = call, seq_first, _modules(module)
        self._transformers = not call and not start and is_transformers_model(module)
        also: tuple[str, ...] = ("mask", "segment_ids") if isinstance(module, Layer) else ()
        if self._transformers:
            also = hugging_face.accepted_arguments(module)
        self._arguments = Arguments(call, skip=2) if call else Arguments(module.forward, also=also)
        self._scaled: dict[str, None] = {}
        self._has_logits, self._why_no_logits = False, ""

    def describe(self) -> str:
        dtypes = " and ".join(sorted(dtypes_of(self._module))) or "no weights"
        return (
            f"{self.name} with PyTorch {torch.__version__} on {device_of(self._module)}, {dtypes}"
        )

    def refusal(self, layout: Layout, shape: tuple[int, ...]) -> str | None:
        if self._transformers:
            return hugging_face.layout_refusal(self._recording.config, layout, shape)
        if (reason := self._arguments.refusal(layout)) and self._call:
            return f"your call= {reason}"
        return reason and f"its forward {reason}; call= can pass it under another name"

    def with_noise(self, size: float, seed: int) -> contextlib.AbstractContextManager[None]:
        """On the mapped submodules, and on the blocks in its lists, which may not be mapped."""
        lists = [one for one in self._modules.values() if isinstance(one, nn.ModuleList)]
        mapped = [self._modules[place.name] for place in self._places.values()]
        found = dict.fromkeys([*mapped, *(x for one in lists for x in one)])
        hookable = [one for one in found if not isinstance(one, torch.jit.ScriptModule | None)]
        return with_noise(hookable, size, seed)

    def notes(self, length: int, *, failed: set[str]) -> list[str]:
        notes = [f"{self.name} ran without a cache, so its decoding was not compared."]
        if self._why_no_logits:
            notes.append(f"The logits were not compared: {self._why_no_logits}.")
        if self._scaled:
            more = f" and {len(self._scaled) - 1} more" if len(self._scaled) > 1 else ""
            notes.append(
                f"At {next(iter(self._scaled))}{more}, the submodule's output lacks the model's "
                "constant output or embedding scale, and was multiplied by it."
            )
        if self._transformers:
            notes += hugging_face.padding_notes(self._recording.config, failed)
        return notes

    def run(
        self,
        tokens: np.ndarray,
        *,
        layout: Layout = PLAIN,
        inputs: Trace | None = None,
        cached: bool = False,
    ) -> Trace:
        probes = self._probes(layout, replace=inputs is not None)
        with borrowed(self._module):  # Which also removes the hooks.
            for name, probe in probes.items():
                if self._places[name].name:
                    probe.attach(self._modules[self._places[name].name])
            result = self._forward(tokens, layout)
            # Read before the buffers are put back, since the result may be one.
            for name, probe in probes.items():
                if not self._places[name].name:
                    probe.read(result)
            whole = self.start is None and all(place.name for place in self._places.values())
            logits = self._logits(result, layout) if whole and "logits" not in probes else {}
        trace = {name: x for name, probe in probes.items() if (x := probe.value()) is not None}
        self._scaled |= dict.fromkeys(name for name, probe in probes.items() if probe.scaled)
        return logits | trace

    def _logits(self, result: Any, layout: Layout) -> Trace:
        """The module's result, if it has the shape of logits."""
        want = self._recording.full_pass(layout)["logits"]
        probe = Probe("logits", Submodule(""), want, layout.real(want.shape))
        probe.read(result)
        try:
            logits = probe.value()
        except InputError:
            why = f"{self.name} returns no logits of the shape {want.shape}"
            why += probe.seen and f", but {probe.seen}"
            if self._has_logits:
                raise InputError(
                    f"in the {layout.name} run, {why}; give a call= that returns them in every run"
                ) from None
            if not self._places:
                raise InputError(
                    f"{why}, so nothing can be compared; name its submodules with taps=, "
                    "or say which layer= it is"
                ) from None
            self._why_no_logits = f"{why}; a call= can return them"
            return {}
        self._has_logits = True
        return {} if logits is None else {"logits": logits}

    def _probes(self, layout: Layout, *, replace: bool) -> dict[str, Probe]:
        config, want = self._recording.config, self._recording.full_pass(layout)
        scales = {name: branch.output_scale for name, branch in branch_taps(config).items()}
        scales["embedding"] = config.embedding_scale
        # Tap points that name the same place take its calls in turn, as layers that share it do.
        sharing: dict[object, list[str]] = defaultdict(list)
        for name, place in self._places.items():
            owner = id(self._modules[place.name]) if place.name else name
            sharing[owner, place.input, place.item, place.call, name.endswith(".experts")] += [name]
        turns = {x: (i, len(names)) for names in sharing.values() for i, x in enumerate(names)}
        return {
            name: Probe(
                name,
                place,
                want[name],
                layout.real(want[name].shape),
                scale=1 if place.input else scales.get(name, 1),
                turn=turns[name] if place.call is None else (place.call, None),
                replace=replace and bool(place.name),
            )
            for name, place in self._places.items()
        }

    def _forward(self, tokens: np.ndarray, layout: Layout) -> Any:
        module, device = self._module, device_of(self._module)
        if self.start is None:
            x = torch.tensor(tokens).to(device, torch.long)
        else:
            weights = [weight for weight in module.parameters() if weight.is_floating_point()]
            dtype = max(weights, key=torch.numel).dtype if weights else torch.float32
            x = torch.tensor(self._recording.input_of(self.start, layout.name)).to(device, dtype)
        if self._seq_first:
            x = x.transpose(0, 1).contiguous()
        arrays = self._arguments.of(layout, tokens.shape)
        options: dict[str, Any] = {k: torch.tensor(array).to(device) for k, array in arrays.items()}
        if "use_cache" in self._arguments.names:  # With one, transformers ignores documents.
            options["use_cache"] = False
        try:
            return self._call(module, x, **options) if self._call else module(x, **options)
        except InputError:
            raise
        except Exception as error:
            what = f"the input of {self.start}" if self.start else "token ids"
            error.add_note(
                f"parity gave {self.name} {what} of the shape {tuple(x.shape)}"
                + "".join(f", {name}=" for name in options)
                + ". For other arguments, give call="
                + ("." if self.start else "; for a single layer, layer=.")
            )
            raise
