"""A run's frozen weights. They stay in its base model, and are checked as they are read."""

import functools
import os
import warnings
import zlib
from collections.abc import Sequence

import numpy as np

from jaxmodel.checkpoint.record import Record
from jaxmodel.checkpoint.runs import RunFolder
from jaxmodel.checkpoint.weight_reader import WeightReader
from jaxmodel.config.specs import Specs
from jaxmodel.config.weights import weight_specs
from jaxmodel.formats.folders import open_model
from jaxmodel.formats.stored import StoredModel
from jaxmodel.support.errors import InputError, Notice, require


def checksum(weight: np.ndarray) -> int:
    """Of the values, so that a copy of the model in another format or a wider type has the same."""
    return zlib.crc32(np.ascontiguousarray(weight, "<f4").data)


def base_name(names: Sequence[str]) -> str:
    """The absolute path, which comes last, if it exists. Otherwise the name that was given."""
    return names[-1] if os.path.exists(names[-1]) else names[0]


def open_base(names: Sequence[str]) -> StoredModel:
    with warnings.catch_warnings(action="ignore", category=Notice):
        return open_model(base_name(names))


class FrozenWeights:
    """Reads them by name. The base is opened only once one of its weights is needed."""

    def __init__(self, folder: RunFolder, record: Record, moved_to: Sequence[str] = ()) -> None:
        assert record.base
        self._folder, self._checksums = folder, record.base.checksums
        self.names = tuple(moved_to) or record.base.names
        self._record = record

    def __call__(self, name: str) -> np.ndarray:
        if name not in self._checksums:
            return self._own(name)
        weight = self._base.read(name) if name in self._base_specs else None
        if weight is None or checksum(weight) != self._checksums[name]:
            raise self._refusal(f"{self.names[0]} is not that model, since its {name} differs")
        return weight

    @functools.cached_property
    def _own(self) -> WeightReader:
        frozen = self._folder.frozen
        require(frozen.steps(), f"{frozen} has lost the frozen weights; restore it")
        return WeightReader(functools.partial(frozen.reading, 0), self._record)

    @functools.cached_property
    def _base(self) -> StoredModel:
        try:
            return open_base(self.names)
        except InputError as error:
            raise self._refusal(f"that does not open ({error})") from None

    @functools.cached_property
    def _base_specs(self) -> Specs:
        return weight_specs(self._base.config)

    def _refusal(self, cause: str) -> InputError:
        return InputError(
            f"{self._folder} holds only what was trained on top of its base model, and {cause}; "
            "name a copy of the original with --base (base=)"
        )
