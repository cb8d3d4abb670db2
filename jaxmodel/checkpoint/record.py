"""What `run.json` holds: a run's state, apart from its arrays."""

import dataclasses
import datetime
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from jaxmodel.config import ModelConfig, RunConfig, TrainConfig
from jaxmodel.config.base import Config
from jaxmodel.config.fields import Count, Size
from jaxmodel.support.errors import require

RUN_VERSION = 2


class Stretch(Config):
    """A range of steps with one batch size. It begins after `step`, with `samples` consumed."""

    step: Count
    samples: Count
    batch_size: Size


class Order(Config):
    """Which samples each step takes.

    Attributes:
        planned: The number of samples that the first start planned for, which fixes their order.
        stretches: One for the first start, and one for each change of the batch size.
    """

    planned: Count
    stretches: tuple[Stretch, ...]

    def _validate(self) -> None:
        require(self.planned and self.stretches, "an order needs samples and a batch size")

    @classmethod
    def fresh(cls, config: RunConfig, step: int = 0) -> Self:
        """The order of data that is read from its beginning after `step`."""
        order = cls(planned=1, stretches=tuple(_stretches(config.train, step, 0)))
        return order.replace(planned=max(order.consumed(config.train.steps), 1))

    def _stretch(self, step: int) -> Stretch:
        return next((s for s in reversed(self.stretches) if s.step <= step), self.stretches[0])

    def batch_size(self, step: int) -> int:
        """That of the step which follows `step`."""
        return self._stretch(step).batch_size

    def consumed(self, step: int) -> int:
        """The position in the data once `step` steps are done."""
        last = self._stretch(step)
        return last.samples + (step - last.step) * last.batch_size

    def steps_within(self, samples: int) -> int:
        """The last step that consumes no more than these."""
        begun = (s for s in reversed(self.stretches) if s.samples <= samples)
        last = next(begun, self.stretches[0])
        return last.step + (samples - last.samples) // last.batch_size

    def resumed(self, step: int, train: TrainConfig) -> Self:
        """The order of a run that goes on after `step`, with these batch sizes."""
        kept = [stretch for stretch in self.stretches if stretch.step < step]
        for stretch in _stretches(train, step, self.consumed(step)):
            if not kept or kept[-1].batch_size != stretch.batch_size:
                kept.append(stretch)
        return self.replace(stretches=kept)


def _stretches(train: TrainConfig, step: int, samples: int) -> Iterator[Stretch]:
    """What is left of the ramp at this point, and then the full batch."""
    for size, until in train.batch_ramp:
        if samples < until:
            yield Stretch(step=step, samples=samples, batch_size=size)
            steps = -(-(until - samples) // size)
            step, samples = step + steps, samples + steps * size
    yield Stretch(step=step, samples=samples, batch_size=train.batch_size)


@dataclasses.dataclass(frozen=True)
class Base:
    """The model that holds a run's frozen weights.

    Attributes:
        names: The model as it was named, and as an absolute path.
        checksums: Of each weight that is read from it. The run folder holds any other frozen one.
        vocab_size: Its own, which the run may have padded.
    """

    names: tuple[str, ...] = ()
    checksums: Mapping[str, int] = dataclasses.field(default_factory=dict)
    vocab_size: int | None = None


class Ancestor(Config):
    """What a run started from. With every field at its default, that is random weights.

    Attributes:
        names: The model or run as it was named, and as an absolute path.
        digest: A hash that distinguishes a moved copy of it from another model.
        model: The initial model's own config, before the run's config changed any of it.
        step: Of a run, the checkpoint that this one went on from.
    """

    names: tuple[str, ...] = ()
    digest: str = ""
    model: ModelConfig | None = None
    step: Count | None = None


@dataclasses.dataclass(frozen=True)
class Record:
    """The contents of `run.json`.

    Attributes:
        data: The fingerprint of the training data.
        stacks: For each array that stacks repeated layers, the names of its weights in order.
        started: The local time of the first start, which chat templates get as the current time.
        ancestor: None for a run that began in version 1, which did not record it.
        schedule_batch: Where the schedule counts samples, how many of them make one of its steps.
        model_v1: Only for a file of version 1: its model config before any upgrade.
        kernels: On an accelerator, the `ops.rankings.Rankings` that its kernels were chosen by.
        base: Only where weights are frozen.
        loss: The name of the function that `train.run` was given as its loss.
    """

    config: RunConfig
    data: str
    stacks: Mapping[str, tuple[str, ...]]
    order: Order
    started: datetime.datetime
    ancestor: Ancestor | None
    schedule_batch: int | None = None
    model_v1: ModelConfig | None = None
    kernels: Mapping[str, Any] | None = None
    base: Base | None = None
    loss: str | None = None

    @property
    def needs_base(self) -> bool:
        """Whether some of the run's weights lie in a model outside its folder."""
        return bool(self.base and self.base.checksums)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any], modified_time: Callable[[], float]) -> Self:
        """`modified_time` gives the time at which the file was last written."""
        config, data = RunConfig.from_dict(stored["config"]), stored["data"]
        stacks = {key: tuple(map(str, names)) for key, names in stored["stacks"].items()}
        if stored["version"] == 1:
            # Each start of such a run planned its order anew, read the clock, and wrote this file.
            started = datetime.datetime.fromtimestamp(modified_time())
            return cls(config, data, stacks, Order.fresh(config), started, None, None, config.model)
        started = datetime.datetime.fromisoformat(stored["started"])
        ancestor = stored["ancestor"] and Ancestor.from_dict(stored["ancestor"])
        order, batch = Order.from_dict(stored["order"]), stored.get("schedule_batch")
        if base := stored.get("base"):
            size = base.get("vocab_size")
            base = Base(tuple(map(str, base["names"])), dict(base["checksums"]), size and int(size))
        rest: dict[str, Any] = {key: stored.get(key) for key in ("kernels", "loss")} | {
            "base": base
        }
        return cls(config, data, stacks, order, started, ancestor, batch and int(batch), **rest)

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": RUN_VERSION,
            "config": self.config.to_dict(),
            "data": self.data,
            "order": self.order.to_dict(),
            "started": self.started.isoformat(timespec="seconds"),
            "ancestor": self.ancestor and self.ancestor.to_dict(),
            "schedule_batch": self.schedule_batch,
            "kernels": self.kernels,
            "stacks": self.stacks,
            "base": self.base and dataclasses.asdict(self.base),
            "loss": self.loss,
        }
