"""A fine-tune as its changes to a base model, and the weights that the two add up to."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Self

import numpy as np

from jaxmodel.config import ModelConfig
from jaxmodel.config.specs import Specs
from jaxmodel.config.tuning import DOWN, UP

Read = Callable[[str], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Adapter:
    """Low-rank adapters, and the weights that were trained in full beside them.

    Attributes:
        scales: For each matrix that has an adapter, the factor on it.
        read: Gives the two factors of an adapter, and the weights in `replaced`.
        base: The model that it was trained on, as that was named.
        base_config: That model's own config, if it is known.
    """

    scales: Mapping[str, float]
    replaced: Collection[str]
    read: Read
    base: str | None = None
    base_config: ModelConfig | None = None

    @classmethod
    def of(cls, specs: Specs, read: Read) -> Self:
        """From the specs of a tuned model."""
        scales = {name: spec.adapter_scale for name, spec in specs.items() if spec.adapter_scale}
        replaced = [k for k, spec in specs.items() if not (spec.frozen or spec.is_adapter)]
        return cls(scales, replaced, read)

    def merged(self, base: Read, specs: Specs) -> Read:
        """The base's weights with these changes, in float32, so that none is rounded away."""

        def read(name: str) -> np.ndarray:
            weight = (self.read if name in self.replaced else base)(name).astype(np.float32)
            if name in self.scales:
                spec = specs[name]
                experts = spec.shape[: spec.per_expert]
                down = self.read(name + DOWN).reshape(*experts, spec.fan_in, -1)
                up = self.read(name + UP).reshape(*experts, -1, spec.fan_out)
                change = (self.scales[name] * down.astype(np.float32)) @ up.astype(np.float32)
                weight += change.reshape(spec.shape)
            return weight

        return read
