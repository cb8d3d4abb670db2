"""The course of a run: its last step, the samples of each step, and its place in the schedule."""

import dataclasses
import datetime
import math
from collections.abc import Sequence

from jaxmodel.checkpoint.record import Order
from jaxmodel.config import RunConfig, count_parameters
from jaxmodel.config.weights import weight_specs
from jaxmodel.data.loader import Data, Samples, open_samples
from jaxmodel.data.shuffles import require_order_fits
from jaxmodel.support.errors import notice, require
from jaxmodel.support.files import PathLike
from jaxmodel.train.start_point import StartPoint, reorders_data


@dataclasses.dataclass(frozen=True)
class Course:
    """`config` has the last step, also where epochs or samples gave the length.

    Attributes:
        start: The steps that are done already.
        schedule_batch: See `Record`.
    """

    config: RunConfig
    order: Order
    start: int
    schedule_batch: int | None = None

    @property
    def last(self) -> int:
        return max(self.config.train.steps, self.start)

    def position(self, step: int) -> float:
        """The place in the schedule once `step` steps are done."""
        return self.order.consumed(step) / self.schedule_batch if self.schedule_batch else step


def open_run_data(
    config: RunConfig,
    point: StartPoint,
    cache_dir: PathLike | None,
    started: datetime.datetime | None,
    exclude: Sequence[PathLike],
) -> Samples:
    train = config.train
    if not train.epochs:  # Too long a run is refused before its data is read.
        require_order_fits(config.data, seq_len=train.seq_len, samples=point.order.planned)
    return open_samples(
        config.data,
        seq_len=train.seq_len,
        vocab_size=config.model.vocab_size,
        seed=train.seed,
        validate=train.eval_steps > 0,
        assets=point.assets,
        cache_dir=cache_dir,
        started=started,
        exclude=exclude,
    )


def ordered_data(data: Samples, course: Course) -> Data:
    train, order = course.config.train, course.order
    valid = train.eval_steps * train.batch_size
    return data.ordered(max(order.consumed(course.last), 1), valid, order.planned)


def trained_share(config: RunConfig) -> str:
    """How many parameters train, as in "1,024 of 9,000"."""
    total = f"{count_parameters(config.model):,}"
    if not config.tuning:
        return total
    specs = config.tuning.apply(weight_specs(config.model)).values()
    return f"{sum(spec.size for spec in specs if spec.trains):,} of {total}"


def plan_course(
    config: RunConfig, point: StartPoint, data: Samples, *, samples: int | None, restart_data: bool
) -> Course:
    """`samples` and `restart_data` are the options of `train.run`."""
    train, old, start = config.train, point.record, point.step
    require(samples is None or not train.epochs, "give either epochs or samples, not both")
    restarts = bool(restart_data and old and reorders_data(old, config, data.splits.fingerprint))
    order = Order.fresh(config, start) if restarts else point.order
    steps, batch = train.steps, None
    if train.epochs:
        steps = order.steps_within(math.ceil(train.epochs * data.epoch) - 1) + 1
    elif samples is not None:
        steps, batch = max(order.steps_within(samples), start), train.batch_size
    config = config.replace(train=train.replace(steps=steps))

    optimizer = config.optimizer
    if batch and not optimizer.decay_steps and order.consumed(steps) != steps * batch:
        ending = optimizer.replace(decay_steps=order.consumed(steps) / batch)
        config = config.replace(optimizer=ending)
    elif (
        old
        and not (batch or restarts)
        and old.config.optimizer.decay_steps == optimizer.decay_steps
    ):
        batch = old.schedule_batch
    if restarts or not start:
        exact = samples if train.batch_ramp else None
        order = order.replace(planned=exact or max(order.consumed(steps), 1))
    if beyond := [step for step in train.skip_steps if step > steps]:
        notice(f"skip_steps has step {beyond[0]}, and the run ends at step {steps}")
    return Course(config, order, start, batch)
