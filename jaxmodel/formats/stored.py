"""A model in the form that all formats share: a config, and NumPy arrays read on demand."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from jaxmodel.config import DynamicScaling, ModelConfig
from jaxmodel.config.specs import Specs
from jaxmodel.config.weights import weight_specs
from jaxmodel.formats.adapters import Adapter, Read
from jaxmodel.support.errors import notice, require

Slices = tuple[slice, ...]


@dataclasses.dataclass(frozen=True)
class Assets:
    """The small files that are stored with the weights, by their Hugging Face names.

    These are the tokenizer, its chat template and the generation config. The class is hashable
    so that a Flax module can hold it as a static attribute.
    """

    files: tuple[tuple[str, bytes], ...] = dataclasses.field(default=(), repr=False)

    def get(self, name: str) -> bytes | None:
        return dict(self.files).get(name)


@dataclasses.dataclass(frozen=True)
class PartReader:
    """A `StoredModel.read` that can also give a part of a weight without reading the rest."""

    whole: Read
    part: Callable[[str, Slices], np.ndarray]

    def __call__(self, name: str) -> np.ndarray:
        return self.whole(name)


@dataclasses.dataclass(frozen=True)
class StoredModel:
    """`read(name)` gives one weight of `weight_specs(config)`, in the type it is stored in.

    Attributes:
        adapter: Of a fine-tune on frozen weights, what it changed. `read` has that merged in.
    """

    config: ModelConfig
    read: Callable[[str], np.ndarray]
    assets: Assets = dataclasses.field(default_factory=Assets)
    adapter: Adapter | None = None

    def read_part(self, name: str, slices: Slices) -> np.ndarray:
        """`read(name)[slices]`, for a run of indices on each axis.

        It may have any layout, and be a view of a file: copy what you keep.
        """
        if isinstance(self.read, PartReader):
            return self.read.part(name, slices)
        array, shape = np.asarray(self.read(name)), self._specs[name].shape
        require(array.shape == shape, f"{name} must have the shape {shape}, not {array.shape}")
        return array[slices]

    @functools.cached_property
    def _specs(self) -> Specs:
        return weight_specs(self.config)

    def without_mtp(self) -> "StoredModel":
        """The same model without its blocks of multi-token prediction."""
        return dataclasses.replace(self, config=self.config.replace(mtp=None))

    def with_rope_length(self, rope_length: int | None) -> "StoredModel":
        """The same weights under a config with this `rope_length`, if one is given."""
        if rope_length is None:
            return self
        if not self.config.length_scalings:
            notice(
                "rope_length (--rope-length) has no effect: the model has no longrope or dynamic "
                "scaling"
            )
        return dataclasses.replace(self, config=pin_rope_length(self.config, rope_length))


@dataclasses.dataclass(frozen=True)
class StoredMoments:
    """Adam's state. `first(name)` and `second(name)` are laid out as that weight is.

    Attributes:
        count: The updates that they have taken, for the bias correction.
    """

    first: Callable[[str], np.ndarray]
    second: Callable[[str], np.ndarray]
    count: int


def pin_rope_length(config: ModelConfig, rope_length: int) -> ModelConfig:
    """The config with its rotary tables fixed at a length. Dynamic scaling gets that limit.

    Other formats use one number for both `max_length` and the length at which scaling starts.
    """
    config = config.replace(rope_length=rope_length)
    starts = [s.original_length for s in config.length_scalings if isinstance(s, DynamicScaling)]
    if config.max_length in starts and not config.learned_positions:
        return config.replace(max_length=max(rope_length, config.max_length or 0))
    return config
