"""The course of a run: its last step, the samples of each step, and its place in the schedule."""

import dataclasses
import datetime
import math
from collections.abc import Callable, Sequence

from jaxmodel.checkpoint.record import Order, Record
from jaxmodel.config import DataConfig, RunConfig, TrainConfig, count_parameters
from jaxmodel.config.weights import weight_specs
from jaxmodel.data.loader import Data, Samples, open_samples
from jaxmodel.data.shuffles import require_order_fits
from jaxmodel.support.errors import notice, require
from jaxmodel.support.files import PathLike, is_remote, local_path
from jaxmodel.train.checks import check_tokenizer
from jaxmodel.train.start_point import StartPoint, compare_runs, reorders_data


@dataclasses.dataclass(frozen=True)
class Course:
    """`config` has the last step, also where epochs or samples gave the length.

    Attributes:
        start: The steps that are done already.
        schedule_batch: See `Record`.
        epoch: Gives the samples in one pass over the data.
    """

    config: RunConfig
    order: Order
    start: int
    schedule_batch: int | None
    epoch: Callable[[], float]

    @property
    def last(self) -> int:
        return max(self.config.train.steps, self.start)

    def position(self, step: int) -> float:
        """The place in the schedule once `step` steps are done."""
        return self.order.consumed(step) / self.schedule_batch if self.schedule_batch else step


def prepare(
    config: RunConfig,
    point: StartPoint,
    *,
    in_place: bool,
    phase: bool,
    samples: int | None,
    cache_dir: PathLike | None,
    started: datetime.datetime | None,
    outputs: Sequence[PathLike | None],
) -> tuple[Course, Data]:
    """Open the data, plan the run, and check both against what it starts from. See `train.run`."""
    config, train = config.replace(model=point.model or config.model), config.train
    if not train.epochs:  # Too long a run is refused before its data is read.
        require_order_fits(config.data, seq_len=train.seq_len, samples=point.order.planned)
    opened = open_samples(
        _with_saved_template(config.data, point.record),
        seq_len=train.seq_len,
        vocab_size=config.model.vocab_size,
        seed=train.seed,
        validate=train.eval_steps > 0,
        assets=point.assets,
        cache_dir=cache_dir,
        started=started,
        exclude=[path for path in outputs if path and not is_remote(path)],
    )
    course = _plan(config, point, opened, samples, phase and not in_place and bool(point.record))
    order, valid = course.order, opened.validation_samples(train.eval_steps, train.batch_size)
    data = opened.ordered(max(order.consumed(course.last), 1), valid, order.planned)
    if point.weights:
        check_tokenizer(config, point.assets, data.assets)
    compare_runs(dataclasses.replace(point, order=order), course.config, data, in_place=in_place)
    return course, data


def _with_saved_template(data: DataConfig, old: Record | None) -> DataConfig:
    """A run has a copy of its chat template, so the file need not exist any more."""
    name = data.chat_template
    saved = old and name and name == old.config.data.chat_template and not local_path(name).exists()
    return data.replace(chat_template=None) if saved else data


def trained_share(config: RunConfig) -> str:
    """How many parameters train, as in "1,024 of 9,000"."""
    total = f"{count_parameters(config.model):,}"
    if not config.tuning:
        return total
    specs = config.tuning.apply(weight_specs(config.model)).values()
    return f"{sum(spec.size for spec in specs if spec.trains):,} of {total}"


def _plan(
    config: RunConfig, point: StartPoint, data: Samples, samples: int | None, new_phase: bool
) -> Course:
    train, old, start = config.train, point.record, point.step
    require(samples is None or not train.epochs, "give either epochs or samples, not both")
    restarts = bool(new_phase and old and reorders_data(old, config, data.splits.fingerprint))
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
    if new_phase:
        config = _as_new_phase(config, point)
    _check_skipped(config.train, point)
    return Course(config, order, start, batch, lambda: data.epoch)


def _as_new_phase(config: RunConfig, point: StartPoint) -> RunConfig:
    """By default, the final decay of "wsd" does not begin before the phase does."""
    assert point.record
    start, steps, optimizer = point.step, config.train.steps, config.optimizer
    require(steps > start, f"{point.folder} is at step {start} already; give more steps or epochs")
    end, old = optimizer.decay_steps or steps, point.record.config
    unchanged = optimizer == old.optimizer and end == (optimizer.decay_steps or old.train.steps)
    late = optimizer.decay == "wsd" and not optimizer.final_decay_steps and 0.9 * end < start < end
    if late and not unchanged:
        return config.replace(optimizer=optimizer.replace(final_decay_steps=end - start))
    return config


def _check_skipped(train: TrainConfig, point: StartPoint) -> None:
    if beyond := [step for step in train.skip_steps if step > train.steps]:
        notice(f"skip_steps has step {beyond[0]}, and the run ends at step {train.steps}")
    if point.record:
        added = set(train.skip_steps) - set(point.record.config.train.skip_steps)
        require(
            min(added, default=math.inf) > point.step,
            f"step {min(added, default=0)} cannot be skipped, since {point.folder} is at step "
            f"{point.step}; go on from an earlier checkpoint, with --from and --from-step",
        )
