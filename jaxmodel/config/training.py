"""The config of a training run: the model, its data, its optimiser and its mesh."""

import re
import tomllib
from typing import Any, Literal, Self

from jaxmodel.config.base import Config
from jaxmodel.config.data import DataConfig
from jaxmodel.config.fields import Count, Length, Positive, Size
from jaxmodel.config.mesh import MeshConfig
from jaxmodel.config.model import ModelConfig
from jaxmodel.config.optimizer import OptimizerConfig
from jaxmodel.config.overlay import overlaid
from jaxmodel.config.patterns import SYMBOLS
from jaxmodel.config.tuning import LoraConfig, Tuning
from jaxmodel.support.errors import InputError, notice, require
from jaxmodel.support.files import PathLike, read_text, require_version

CONFIG_VERSION = 2

Remat = Literal["none", "selective", "full"]


class TrainConfig(Config):
    """The training loop.

    Attributes:
        epochs: If set, the run ends after this many passes over its data, in place of `steps`.
        batch_size: Sequences in one optimiser step, over all devices.
        batch_ramp: Smaller batches to begin with, as (size, samples): each size holds until that
            many samples are consumed.
        accumulation: Into how many consecutive parts a step's batch is cut.
        dtype: What the model computes in, and holds frozen matrices in. Trained weights and the
            optimiser's state stay float32.
        freeze: Globs of the weights that are not trained. See `LoraConfig`.
        skip_steps: Steps whose data is passed over, with no update.
        remat: What the backward pass recomputes: nothing, all but the weights' matmuls, or all.
        eval_steps: Batches in each validation, or fewer that hold all its chats; 0 for none.
        keep: How many checkpoints are kept; unset keeps all.
    """

    steps: Length = 1000
    epochs: Positive | None = None
    batch_size: Size = 8
    batch_ramp: tuple[tuple[Size, Count], ...] = ()
    seq_len: Size = 512
    accumulation: Size = 1
    seed: Count = 0
    dtype: Literal["float32", "bfloat16"] = "float32"
    remat: Remat = "none"
    freeze: tuple[str, ...] = ()
    skip_steps: tuple[Length, ...] = ()
    save_every: Length = 1000
    keep: Length | None = 3
    eval_every: Length = 100
    eval_steps: Count = 8

    def _validate(self) -> None:
        require(
            self.batch_size % self.accumulation == 0,
            f"accumulation ({self.accumulation}) must divide batch_size ({self.batch_size})",
        )
        require(self.seed < 2**32, f"seed ({self.seed}) must be below 2**32")
        ends = [0, *(samples for _, samples in self.batch_ramp)]
        require(
            ends == sorted(set(ends)), f"the samples in batch_ramp must rise, not be {ends[1:]}"
        )
        for size, _ in self.batch_ramp:
            require(
                size <= self.batch_size,
                f"batch_ramp has a batch of {size}, above batch_size ({self.batch_size})",
            )

    def with_batch_size(self, size: int) -> Self:
        """The loop at a stage of the ramp, with the fewest parts that take no more memory."""
        rows = self.batch_size // self.accumulation
        parts = next(n for n in range(-(-size // rows), size + 1) if size % n == 0)
        return self.replace(batch_size=size, accumulation=parts, batch_ramp=())


class RunConfig(Config):
    """Everything that defines a run. A TOML config has one table for each field."""

    version: Count = CONFIG_VERSION
    model: ModelConfig
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    data: DataConfig = DataConfig()
    mesh: MeshConfig = MeshConfig()
    lora: LoraConfig | None = None

    @property
    def tuning(self) -> Tuning:
        return Tuning(lora=self.lora, freeze=self.train.freeze)

    @classmethod
    def from_toml(
        cls, path: PathLike, *, model: ModelConfig | None = None, base: Self | None = None
    ) -> Self:
        """Read a config file. Given a `model`, its [model] table only changes the keys it gives.

        Given a `base`, so do all its tables.
        """
        data = read_toml(path)
        keys, model = data.get("model", {}), model or (base.model if base else None)
        for name, table in base.to_dict().items() if base else ():
            given = data.get(name, {})
            if name != "model" and isinstance(table, dict) and isinstance(given, dict):
                data[name] = table | ({"epochs": None} if "steps" in given else {}) | given
        try:
            if model and isinstance(keys, dict):
                data["model"] = overlaid(model, keys)
            config = cls.from_dict(data)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        if data.get("version", 1) == 1:
            upgraded = config.model if model else _pinned(config.model)
            config = config.replace(version=CONFIG_VERSION, model=upgraded)
        present = {branch.kind for layer in config.model.stack for branch in layer.branches}
        for symbol, kind in SYMBOLS.items():
            changed = getattr(config.model, kind) != getattr(ModelConfig, kind)
            if kind in keys and kind not in present and (changed or model):
                notice(f"{path}: model.{kind} has no effect, since the pattern has no {symbol}")
        return config


def _pinned(model: ModelConfig) -> ModelConfig:
    """In version 1, which a file without a version is, `rope_length` is `max_length` by default."""
    if model.rope_length or not model.length_scalings:
        return model
    original = min(scaling.original_length for scaling in model.length_scalings)
    return model.replace(rope_length=model.max_length or original)


def read_toml(path: PathLike) -> dict[str, Any]:
    """The tables of a config file, with only its version checked."""
    text = read_text(path)
    try:
        data = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}{_line_of(error, text)}") from None
    require_version(path, data.get("version", CONFIG_VERSION), CONFIG_VERSION)
    return data


def _line_of(error: Exception, text: str) -> str:
    """The line that a TOML error points to, with any invisible character spelled out."""
    place = re.search(r"\(at line ([0-9]+)", str(error))
    line = place and text.split("\n")[int(place[1]) - 1]
    return f": {line[:80]!r}" if line else ""
