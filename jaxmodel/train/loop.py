"""The training loop. It fetches a step's metrics while the next runs, so devices never idle."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from jaxmodel.config import RunConfig
from jaxmodel.config.counts import training_flops
from jaxmodel.data import Data, batches
from jaxmodel.formats.tokenizer import is_bytewise
from jaxmodel.sharding import target_platform
from jaxmodel.support.memory import host_memory, require_memory
from jaxmodel.train.batch import host_rows, shard_batch
from jaxmodel.train.course import Course
from jaxmodel.train.errors import TrainingError
from jaxmodel.train.metrics import StepRecord, step_record, validation_record
from jaxmodel.train.mfu import peak_flops
from jaxmodel.train.multihost import StopSignals, say_once
from jaxmodel.train.objective import Loss
from jaxmodel.train.optimizer import Arrays
from jaxmodel.train.state import TrainState
from jaxmodel.train.step import make_eval_step, make_train_step

_TIMING_WINDOW_SECONDS = 0.25
_MEMORY_ADVICE = (
    "take fewer sequences at a time (accumulation, or --micro-batch-size), "
    "or recompute (remat, or --recompute-granularity)"
)


@contextlib.contextmanager
def _translate_out_of_memory() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise TrainingError(
            f"{str(error).splitlines()[0].rstrip('.')}; {_MEMORY_ADVICE}"
        ) from error


class _PendingStep(NamedTuple):
    """A step that may still be running."""

    step: int
    metrics: Arrays
    signal: jax.Array | int
    ended: Future[float]


def _finish_time(metrics: Arrays) -> float:
    jax.block_until_ready(metrics)
    return time.perf_counter()


def _batches(dataset: Any, mesh: Mesh | None, size: int, first: int) -> Iterator[Arrays]:
    local = batches(dataset, batch_size=size, start_sample=first, rows=host_rows(mesh, size))
    return (shard_batch(batch, mesh, batch_size=size) for batch in local)


@dataclasses.dataclass
class Loop:
    """Trains a state to the config's last step. Logging and saving go through its callbacks.

    Attributes:
        callbacks: Receive each step's record, in order, and those that hold only a validation.
        on_step: Receives only the steps' records.
        save: Receives a state that is known to be finite, after its step was logged.
        profile: The first and the last step of a trace, and its folder.
    """

    course: Course
    data: Data
    signals: StopSignals
    callbacks: Sequence[Callable[[StepRecord], None]]
    on_step: Callable[[StepRecord], None] | None
    save: Callable[[int, TrainState], None]
    check_finite: bool
    profile: tuple[int, int, str] | None
    optimizer: optax.GradientTransformation | None = None
    loss: Loss | None = None

    @property
    def config(self) -> RunConfig:
        return self.course.config

    def run(self, state: TrainState, *, baseline: bool) -> tuple[TrainState, int]:
        """The last state, and the signal that ended the run early or else 0.

        With `baseline`, it validates before its first step.
        """
        train, mesh, start = self.config.train, state.model.mesh, self.course.start
        if mesh is None:  # Placed like a restored state, so that a resume finds its step compiled.
            state = jax.device_put(state, jax.local_devices()[0])
        self._durations = collections.deque[tuple[float, int]]()
        self._peak = peak_flops(mesh)
        self._evaluate = make_eval_step(self.config)
        validates = self.data.valid is not None and train.eval_steps > 0
        skipped = set(train.skip_steps)
        with contextlib.ExitStack() as stack:
            stream = self._training_batches(mesh)
            batch = next(stream)
            stack.enter_context(_translate_out_of_memory())
            compiled = {len(batch["tokens"]): self._compile(state, batch)}
            if validates and baseline:
                self._log({"step": start} | self._validate(state))
            self.signals.arm()
            # A step is read after the next has been launched, which is too late to time it.
            timer = ThreadPoolExecutor(1, "timer")
            stack.callback(timer.shutdown, wait=False)
            trace = stack.enter_context(contextlib.ExitStack())
            first, last, folder = self.profile or (0, 0, "")
            previous, stop = None, 0
            self._clock = time.perf_counter()

            for step in range(start + 1, train.steps + 1):
                if step == max(first, start + 1) <= last:
                    trace.enter_context(jax.profiler.trace(folder))
                if step in skipped:
                    say_once(f"skipping the data of step {step}")
                    state, pending = state._replace(step=state.step + 1), None
                else:
                    if (size := len(batch["tokens"])) not in compiled:
                        compiled = {size: self._compile(state, batch)}
                        self._clock = time.perf_counter()
                    position = self._position(step - 1)
                    with jax.profiler.StepTraceAnnotation("train", step_num=step):
                        state, metrics = compiled[size](state, batch, position)
                    ended = timer.submit(_finish_time, metrics)
                    pending = _PendingStep(step, metrics, self.signals.poll(), ended)
                if step < train.steps:
                    batch = next(stream)
                if previous:
                    self._log(self._fetch_metrics(previous))
                    stop = stop or int(previous.signal)
                previous = pending

                is_last = step == train.steps
                validating = validates and (is_last or step % train.eval_every == 0)
                saving = is_last or step % train.save_every == 0
                resizing = self.course.order.batch_size(step) not in compiled
                if not (stop or saving or validating or resizing or step in (first - 1, last)):
                    continue
                record, previous = self._fetch_metrics(pending) if pending else {}, None
                stop = stop or int(pending.signal if pending else 0)
                if step == last:
                    trace.close()
                if record := record | (self._validate(state) if validating and not stop else {}):
                    self._log({"step": step} | record)
                if saving or stop:
                    self.save(step, state)
                if stop:
                    break
                self._clock = time.perf_counter()
        return state, stop

    def _position(self, steps_done: int) -> np.float32 | None:
        """The place in the config's schedule. A user's optimiser keeps its own."""
        return None if self.optimizer else np.float32(self.course.position(steps_done))

    def _log(self, record: StepRecord) -> None:
        for callback in self.callbacks:
            callback(record)
        if self.on_step and "loss" in record:
            self.on_step(record)

    def _compile(self, state: TrainState, batch: Arrays) -> jax.stages.Compiled:
        began, train = time.perf_counter(), self.config.train
        config = self.config.replace(train=train.with_batch_size(len(batch["tokens"])))
        step = make_train_step(config, optimizer=self.optimizer, loss=self.loss)
        compiled = step.lower(state, batch, self._position(0)).compile()
        say_once(f"compiled the step in {time.perf_counter() - began:.1f} s")
        mesh, memory = state.model.mesh, compiled.memory_analysis()
        # An accelerator raises when it runs out. On a CPU, the kernel would kill the process.
        if memory and target_platform(mesh) == "cpu":
            per_device = memory.argument_size_in_bytes + memory.temp_size_in_bytes
            needed = per_device * (len(mesh.local_devices) if mesh else 1)
            require_memory(needed, host_memory(), "the step's arrays", _MEMORY_ADVICE)
        return compiled

    def _training_batches(self, mesh: Mesh | None) -> Iterator[Arrays]:
        order, start = self.course.order, self.course.start
        edges = [start, *(s.step for s in order.stretches if s.step > start), sys.maxsize]
        for begin, end in itertools.pairwise(edges):
            stream = _batches(self.data.train, mesh, order.batch_size(begin), order.consumed(begin))
            yield from itertools.islice(stream, end - begin)

    def _fetch_metrics(self, pending: _PendingStep) -> StepRecord:
        """Wait for a step, and time it from the end of the one before."""
        record = step_record(pending.step, jax.device_get(pending.metrics), self.config.model)
        began, self._clock = self._clock, pending.ended.result()
        size = self.course.order.batch_size(pending.step - 1)
        self._durations.append((self._clock - began, size * self.config.train.seq_len))
        # Average over a window, since steps of a few milliseconds cannot be timed alone.
        while sum(t for t, _ in self._durations) - self._durations[0][0] > _TIMING_WINDOW_SECONDS:
            self._durations.popleft()
        for name in ("loss", "grad_norm", "weight_norm") if self.check_finite else ():
            if not math.isfinite(record[name]):
                raise TrainingError(
                    f"{name} is {record[name]} at step {pending.step}; "
                    "lower the learning rate, or warm up for longer"
                )
        seconds, tokens = map(sum, zip(*self._durations, strict=True))
        speed = tokens / seconds
        flops = speed * self._flops_per_token
        return record | {"tokens_per_second": speed, "mfu": flops / self._peak}

    @functools.cached_property
    def _flops_per_token(self) -> float:
        return training_flops(self.config)

    def _validate(self, state: TrainState) -> StepRecord:
        """The loss on the same held-out batches each time."""
        train = self.config.train
        stream = _batches(self.data.valid, state.model.mesh, train.batch_size, 0)
        sums = jax.device_get([self._evaluate(state.model, batch) for batch in stream])
        nats, tokens = map(float, np.array(sums, np.float64).sum(axis=0))
        return validation_record(nats, tokens, bytewise=is_bytewise(self.data.assets))
