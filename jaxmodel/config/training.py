"""The config of a training run: the model, its data, its optimiser and its mesh."""

import re
import tomllib
from typing import Any, Literal, Self

from jaxmodel.config.base import Config
from jaxmodel.config.fields import Count, Length, NonNegative, Positive, Rate, Size
from jaxmodel.config.mesh import MeshConfig
from jaxmodel.config.model import ModelConfig
from jaxmodel.config.overlay import overlaid
from jaxmodel.config.patterns import SYMBOLS
from jaxmodel.support.errors import InputError, notice, require
from jaxmodel.support.files import PathLike, read_text, require_version

CONFIG_VERSION = 2

Remat = Literal["none", "selective", "full"]


class OptimizerConfig(Config):
    """AdamW with a linear warm-up, a decay and clipping by the global norm.

    Attributes:
        decay_steps: The step at which the rate reaches `min_lr`; the last step by default.
        clip_norm: 0 switches clipping off.
    """

    lr: NonNegative = 3e-4
    min_lr: NonNegative = 0.0
    warmup_steps: NonNegative = 0
    warmup_init_lr: NonNegative = 0.0
    decay: Literal["cosine", "linear", "constant", "inverse_sqrt"] = "cosine"
    decay_steps: Positive | None = None
    beta1: Rate = 0.9
    beta2: Rate = 0.95
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.1
    clip_norm: NonNegative = 1.0

    def _validate(self) -> None:
        require(self.min_lr <= self.lr, f"min_lr ({self.min_lr}) must be at most lr ({self.lr})")


class DataConfig(Config):
    """Where the tokens come from, and how documents are packed.

    Attributes:
        paths: Text files, folders of them, JSON Lines or `.bin/.idx` prefixes, written as for
            Megatron's `--data-path`: either paths alone, or a weight before each.
        split: The shares of training, validation and test.
        valid_paths: Validation data of its own; then all of `paths` is for training.
        tokenizer: "bytes", a folder or a hub id. Unset, it is the initial model's, or bytes.
        eod_id: The token that ends a document; the tokenizer's by default.
        reset_attention: No state or attention crosses the end of a document.
        reset_positions: Positions restart with each document.
        segment_length: With `reset_attention`, state and attention stop after every so many
            tokens of a row, in place of the ends of documents. Positions still follow those.
        mask_eod_loss: No loss where the input token ends a document.
    """

    paths: tuple[str, ...] = ()
    split: tuple[NonNegative, NonNegative, NonNegative] = (969, 30, 1)
    valid_paths: tuple[str, ...] = ()
    tokenizer: str | None = None
    eod_id: Count | None = None
    reset_attention: bool = True
    reset_positions: bool = True
    segment_length: Length | None = None
    mask_eod_loss: bool = False

    def _validate(self) -> None:
        require(self.split[0] > 0, f"split {self.split} leaves nothing to train on")
        require(
            self.reset_attention or not self.segment_length, "segment_length needs reset_attention"
        )


class TrainConfig(Config):
    """The training loop.

    Attributes:
        batch_size: Sequences in one optimiser step, over all devices.
        accumulation: Into how many consecutive parts a step's batch is cut.
        dtype: What the model computes in. Weights and optimiser state stay float32.
        remat: What the backward pass recomputes: nothing, all but the weights' matmuls, or all.
        eval_steps: Batches in each validation; 0 switches validation off.
        keep: How many checkpoints are kept; unset keeps all.
    """

    steps: Length = 1000
    batch_size: Size = 8
    seq_len: Size = 512
    accumulation: Size = 1
    seed: Count = 0
    dtype: Literal["float32", "bfloat16"] = "float32"
    remat: Remat = "none"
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


class RunConfig(Config):
    """Everything that defines a run. A TOML config has one table for each field."""

    version: Count = CONFIG_VERSION
    model: ModelConfig
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    data: DataConfig = DataConfig()
    mesh: MeshConfig = MeshConfig()

    @classmethod
    def from_toml(cls, path: PathLike, *, model: ModelConfig | None = None) -> Self:
        """Read a config file. Given a `model`, its [model] table only changes the keys it gives."""
        data = read_toml(path)
        keys = data.get("model", {})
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
