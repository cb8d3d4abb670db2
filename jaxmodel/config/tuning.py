"""Which weights a fine-tune trains: low-rank adapters (LoRA), and frozen weights."""

import dataclasses
import fnmatch
from collections.abc import Iterable, Sequence

from jaxmodel.config.base import Config
from jaxmodel.config.fields import Positive, Size
from jaxmodel.config.specs import ZEROS, Specs, WeightSpec, uniform_within
from jaxmodel.support.errors import InputError, require, suggestion

DOWN, UP = "_lora_a", "_lora_b"
"""The adapter of the matrix `w` is `w_lora_a`, to the rank, and `w_lora_b`, from it."""


class LoraConfig(Config):
    """Freezes the model, and adds `alpha / rank * a @ b` to its matrices.

    A glob matches a weight's stored name, or its end after any dot: `q_proj`, `mlp.*`.

    Attributes:
        alpha: Twice the rank by default.
        targets: Globs of the matrices to adapt. By default that is all but the routers.
        train: Globs of weights that are trained in full beside the adapters, such as `head`.
    """

    rank: Size = 16
    alpha: Positive | None = None
    targets: tuple[str, ...] = ()
    train: tuple[str, ...] = ()

    @property
    def scale(self) -> float:
        return 2.0 if self.alpha is None else self.alpha / self.rank


class Tuning(Config):
    """What trains of a model. By default that is every weight.

    Attributes:
        freeze: Globs of weights that neither train nor get an adapter.
    """

    lora: LoraConfig | None = None
    freeze: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.lora or self.freeze)

    def apply(self, specs: Specs, prefix: str = "") -> Specs:
        """These weights with the frozen ones marked, and their adapters.

        `prefix` is what their stored names begin with.
        """
        if not self:
            return specs
        tuned: Specs = {}
        for name, spec in specs.items():
            frozen = matches(prefix + name, self.freeze)
            if self.lora and not frozen and not matches(prefix + name, self.lora.train):
                frozen, targets = True, self.lora.targets
                chosen = matches(prefix + name, targets) if targets else not spec.routes
                if chosen and spec.role == "matrix":
                    tuned |= adapter_specs(name, spec, self.lora.rank)
                    spec = dataclasses.replace(spec, adapter_scale=self.lora.scale)
            tuned[name] = dataclasses.replace(spec, frozen=frozen)
        return tuned

    def check(self, specs: Specs) -> None:
        """Refuse a glob that matches none of a model's weights, and a run with nothing to train."""
        require_matches("freeze", self.freeze, specs, "weight")
        if self.lora:
            matrices = [name for name, spec in specs.items() if spec.role == "matrix"]
            require_matches("lora.targets", self.lora.targets, matrices, "projection")
            require_matches("lora.train", self.lora.train, specs, "weight")
        require(
            any(spec.trains for spec in self.apply(specs).values()),
            f"freeze ({' '.join(self.freeze)}) leaves nothing to train; freeze less",
        )


def matches(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(f".{name}", f"*.{glob}") for glob in globs)


def adapter_specs(name: str, matrix: WeightSpec, rank: int) -> Specs:
    """The two factors of an adapter. They start as PEFT's do, with a product of zero."""
    sizes = dict(zip(matrix.axes, matrix.shape, strict=True)) | {"adapter": rank}
    experts = matrix.axes[: matrix.per_expert]

    def factor(inputs: tuple[str, ...], outputs: tuple[str, ...], bound: float) -> WeightSpec:
        axes = (*experts, *inputs, *outputs)
        return dataclasses.replace(
            matrix,
            shape=tuple(sizes[axis] for axis in axes),
            axes=axes,
            init=uniform_within(bound) if bound else ZEROS,
            inputs=inputs,
            outputs=outputs,
        )

    return {
        name + DOWN: factor(matrix.inputs, ("adapter",), matrix.fan_in**-0.5),
        name + UP: factor(("adapter",), matrix.outputs, 0),
    }


def require_matches(field: str, globs: Sequence[str], names: Iterable[str], what: str) -> None:
    for glob in globs:
        if not any(matches(name, [glob]) for name in names):
            ends = dict.fromkeys(name.rpartition(".")[2] for name in names)
            raise InputError(
                f"{field}: {glob!r} matches no {what} of this model; {suggestion(glob, ends)}"
            )
