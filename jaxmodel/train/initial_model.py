"""The model that a run starts from: checking a config against it, and its weights' digest."""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Callable
from typing import Self

import jax
import numpy as np
from jax.sharding import Mesh

from jaxmodel.checkpoint.frozen import checksum, open_base
from jaxmodel.checkpoint.record import Ancestor, Base, Order
from jaxmodel.checkpoint.sources import open_source
from jaxmodel.config import ModelConfig, RunConfig
from jaxmodel.config.compare import Difference, differences
from jaxmodel.config.overlay import overlaid, stated_keys
from jaxmodel.config.weights import weight_shapes, weight_specs
from jaxmodel.formats.run_paths import is_run
from jaxmodel.formats.stored import StoredModel, StoredMoments
from jaxmodel.layers.parameters import ArraySpec, random_array
from jaxmodel.model import Model
from jaxmodel.support.errors import InputError, notice, require
from jaxmodel.support.files import PathLike, is_remote, real_path
from jaxmodel.train.changes import model_changes
from jaxmodel.train.state import model_options

_DIGEST_SAMPLES = 64

FindUnintended = Callable[[ModelConfig, ModelConfig], list[Difference]]
"""Given a model's config and the run's, the differences that the user did not ask for."""


def left_at_default(given: ModelConfig, wanted: ModelConfig) -> list[Difference]:
    """For a config built in Python, a field at its default counts as not given."""
    return differences(given, wanted) and differences(overlaid(given, stated_keys(wanted)), wanted)


def source_names(source: PathLike) -> tuple[str, ...]:
    """A source as it was named, and as an absolute path."""
    name = os.fspath(source)
    return (name,) if is_remote(name) else (name, str(real_path(name)))


@dataclasses.dataclass(frozen=True)
class InitialModel:
    """Weights to start from. They are opened lazily, since a resumed run does not need them.

    Attributes:
        names: The result of `source_names`.
        unintended: Finds the changes to refuse, because the user did not ask for them.
        progress: Returns the step and the data order at which the weights were saved, if this run
            continues that training.
        moments: Returns Adam's state at that step, if the run goes on with it.
        opens_by_name: `open` gives just what its name does, with no options.
    """

    open: Callable[[], StoredModel]
    names: tuple[str, ...] = ()
    unintended: FindUnintended = left_at_default
    progress: Callable[[], tuple[int, Order] | None] = lambda: None
    moments: Callable[[], StoredMoments | None] = lambda: None
    opens_by_name: bool = False

    @classmethod
    def of(
        cls, source: PathLike | StoredModel, *, unintended: FindUnintended = left_at_default
    ) -> Self:
        if isinstance(source, StoredModel):
            return cls(lambda: source, unintended=unintended)
        return cls(
            lambda: open_source(source), source_names(source), unintended, opens_by_name=True
        )

    def __str__(self) -> str:
        return self.names[0] if self.names else "the initial model"

    def check(self, given: ModelConfig, wanted: ModelConfig) -> None:
        """Report what the config changes. Refuse other shapes, and unintended changes."""
        if given.mtp and not wanted.mtp:
            notice(f"the run has no multi-token prediction, so it leaves out that of {self}")
            given = given.replace(mtp=None)
        elif wanted.mtp and not given.mtp:
            notice(f"{self} has no multi-token prediction, so those blocks start at random")
            wanted = wanted.replace(mtp=None)
        ours, theirs = weight_shapes(wanted), weight_shapes(given)
        for name in ours | theirs:
            require(
                ours.get(name) == theirs.get(name),
                f"{self} does not fit the config: {name} is {theirs.get(name, 'absent')} there and "
                f"{ours.get(name, 'absent')} in the config; match what jaxmodel describe shows",
            )
        for found in self.unintended(given, wanted):
            raise InputError(
                f"{self} has {found.setting} = {found.ours}, which these settings leave at "
                f"{found.theirs}, so they would train another function; give the model's "
                "value, or use jaxmodel train --init, which takes it from the model"
            )
        if changed := model_changes(given, wanted):
            notice(f"the run changes {self}: {'; '.join(changed)}")

    def load(
        self, stored: StoredModel, config: RunConfig, mesh: Mesh | None
    ) -> tuple[Model, Ancestor, Base]:
        """Load the weights as the run's model, computing their digests while they are read."""
        samples, checksums = {}, {}
        specs = config.tuning.apply(weight_specs(config.model))
        given = weight_specs(stored.config)
        lasting = self._lasting_copy(stored) if config.tuning else None
        held = weight_specs(lasting.config) if lasting else {}

        def read(name: str) -> np.ndarray:
            if name not in given:
                spec = ArraySpec((name,), specs[name])
                return np.asarray(random_array(spec, jax.random.key(config.train.seed)))
            weight = stored.read(name)
            if not name.startswith("mtp."):
                samples[name] = _sample(weight)
            if lasting and specs[name].frozen and name in held:
                value = checksum(weight)
                if lasting is stored or value == checksum(lasting.read(name)):
                    checksums[name] = value
            return weight

        options = model_options(config)
        model = Model.from_arrays(config.model, read, mesh=mesh, assets=stored.assets, **options)
        ancestor = Ancestor(names=self.names, digest=_digest(samples), model=stored.config)
        return (
            model,
            ancestor,
            Base(self.names, checksums, lasting.config.vocab_size if lasting else None),
        )

    def _lasting_copy(self, stored: StoredModel) -> StoredModel | None:
        """What its name alone will open later. A run deletes its checkpoints, so it is no base."""
        if not self.names or is_run(self.names[0]):
            return None
        if self.opens_by_name:
            return stored
        with contextlib.suppress(InputError):
            return open_base(self.names)
        return None

    def digest(self) -> str:
        stored = self.open().without_mtp()
        return _digest({name: _sample(stored.read(name)) for name in weight_specs(stored.config)})


def _sample(weight: np.ndarray) -> bytes:
    indices = np.linspace(0, weight.size - 1, _DIGEST_SAMPLES).astype(int)
    return weight[np.unravel_index(indices, weight.shape)].astype("<f4").tobytes()


def _digest(samples: dict[str, bytes]) -> str:
    return hashlib.sha256(b"".join(samples[name] for name in sorted(samples))).hexdigest()[:32]
