"""Sliding windows, which each family spreads over its layers in its own way."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxmodel.config import DynamicScaling
from jaxmodel.formats.hf.family import Fields
from jaxmodel.formats.settings import Settings
from jaxmodel.support.errors import require

_TYPES = {"sliding_attention": True, "full_attention": False, "attention": False}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Windows:
    """The rule for `sliding_window`. List it after those of the layers and the rotation.

    Attributes:
        default: The window where the key is absent. Null means none.
        switched: There is no window without `use_sliding_window`.
        by_layer: Whether block i has the window, given `max_window_layers`, unless `layer_types`
            says. None means that all have it.
        reads_types: It takes `layer_types` even so.
        required: transformers cannot run the family without a window.
    """

    default: int | None = None
    switched: bool = False
    by_layer: Callable[[int, int], bool] | None = None
    reads_types: bool = False
    required: bool = False

    def read(self, settings: Settings, fields: Fields) -> Fields:
        settings.ignore("sliding_window", "use_sliding_window", "max_window_layers")
        window = None if "sliding_window" in settings else self.default
        if self.switched and not settings.flag("use_sliding_window", False):
            window = None
        elif settings.raw("sliding_window") is not None:
            window = settings.length("sliding_window")
        slides = self._slides(settings, len(fields["layers"]) // 2, window)
        if isinstance(fields["attention.rope.scaling"], DynamicScaling):
            return {"windows": [window if x else None for x in slides], "max_length": None}
        hides = window is not None and window < fields["max_length"]
        return {"windows": [window if hides and x else None for x in slides]}

    def _slides(self, settings: Settings, count: int, window: int | None) -> list[bool]:
        types = settings.raw("layer_types")
        if types is None:
            edge = settings.size("max_window_layers", 28, low=0)
            return [not self.by_layer or self.by_layer(i, edge) for i in range(count)]
        known = isinstance(types, list) and all(isinstance(t, str) and t in _TYPES for t in types)
        if not known or len(types) != count:
            settings.fail("layer_types", f"a list of {count} full_attention or sliding_attention")
        slides = [_TYPES[name] for name in types]
        if any(slides) and window is None:
            settings.refuse("layer_types", "sliding_attention without a window")
        if not (self.by_layer or self.reads_types) and window and not all(slides):
            settings.refuse("layer_types", "in this family, a window on only some layers")
        return slides

    def write(self, fields: Fields) -> dict[str, Any]:
        windows = fields["windows"]
        window = next(filter(None, windows), None)
        if not window:
            require(not self.required, "it needs a sliding window")
            return {"sliding_window": None} if self.default and not self.switched else {}
        keys: dict[str, Any] = {"sliding_window": window}
        if self.switched:
            keys |= {"use_sliding_window": True, "max_window_layers": windows.index(window)}
        if self.by_layer:
            keys["layer_types"] = ["sliding_attention" if w else "full_attention" for w in windows]
        if not fields["max_length"] and not fields["rope_length"]:
            keys |= _room_for(window, fields)
        return keys


def _room_for(window: int, fields: Fields) -> dict[str, Any]:
    """A model with no `max_length` gets one past its window, which would else be read as none."""
    scaled = fields["attention.rope"] and fields["attention.rope.scaling"]
    return {} if scaled else {"max_position_embeddings": max(2 * window, 4096)}
