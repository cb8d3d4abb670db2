"""The metrics of a run as files: `metrics.jsonl`, TensorBoard events and plots."""

import contextlib
import importlib.util
import io
import json
import math
import re
import socket
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from etils import epath

from jaxmodel.checkpoint.storage import replace_file
from jaxmodel.support.errors import notice
from jaxmodel.train import plots
from jaxmodel.train.logs import Log, errors_as_notices, open_log
from jaxmodel.train.metrics import scalars

METRICS = "metrics.jsonl"
UPLOAD_SECONDS = 60.0

_STEP = re.compile(rb'\{\s*"step":\s*([0-9]+)')


class MetricsWriter:
    """Writes a run's metric files. Records after the step `start` are dropped, to be redone.

    Once the files are open, a failed write is a notice and never stops the run.
    """

    def __init__(
        self,
        stack: contextlib.ExitStack,
        folder: epath.Path | None,
        tensorboard: epath.Path | None,
        start: int,
    ) -> None:
        self._folder = folder
        self._synced = time.monotonic()
        self._metrics = self._events = None
        self._lines = 0
        if folder is not None:
            self._metrics = open_log(folder / METRICS, stack, joined=True)
            self._lines, size = _lines_up_to(self._metrics.local, start)
            self._metrics.truncate(size)
            if missing := [m for m in ("matplotlib", "tensorboard") if not _installed(m)]:
                notice(
                    f"plots and TensorBoard need {' and '.join(missing)}: "
                    'run pip install ".[plot]" in the jaxmodel checkout'
                )
        if tensorboard is not None and _installed("tensorboard"):
            name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
            self._events = open_log(tensorboard / name, stack, joined=False)
            self._events.write(_opening_events(start))

    def _logs(self) -> Iterator[Log]:
        return filter(None, (self._metrics, self._events))

    def write(self, record: Mapping[str, Any]) -> None:
        if self._metrics:
            self._metrics.write(json.dumps(_finite(record), allow_nan=False).encode() + b"\n")
            self._lines += 1
        if self._events:
            self._events.write(_scalar_events(record))
        if time.monotonic() - self._synced > UPLOAD_SECONDS:
            self.sync()

    def sync(self) -> None:
        """Flush the files to disk or, for a bucket, start an upload. Called before each save."""
        for log in self._logs():
            log.sync()
        self._synced = time.monotonic()

    def close(self) -> None:
        for log in self._logs():
            log.finish()
        self.plot()

    def abandon(self) -> None:
        """Stop uploading, since another run has taken over the folder."""
        for log in self._logs():
            log.abandon()

    def plot(self) -> None:
        if self._folder is not None and self._metrics and _installed("matplotlib"):
            with (
                errors_as_notices("the plots were not written"),
                open(self._metrics.local, "rb") as lines,
            ):
                for name, picture in plots.draw(_records(lines), self._lines).items():
                    replace_file(self._folder / name, picture)


def _installed(module: str) -> bool:
    """A folder of logs named `tensorboard` beside a script has a spec too, but no origin."""
    spec = importlib.util.find_spec(module)
    return spec is not None and spec.origin is not None


def _lines_up_to(path: Path, last: int) -> tuple[int, int]:
    """The lines and bytes up to the end of step `last`. A crash may have left a partial line."""
    kept, size = (0, 0), 0
    with open(path, "rb") as lines:
        for count, line in enumerate(lines, 1):
            size += len(line)
            step = _STEP.match(line)
            if step and int(step[1]) <= last and line.endswith(b"\n"):
                kept = count, size
    return kept


def _records(lines: Iterator[bytes]) -> Iterator[dict[str, Any]]:
    for line in lines:
        with contextlib.suppress(ValueError):
            yield json.loads(line)


def _finite(value: Any) -> Any:
    """The value with None for NaN and infinity, which JSON cannot hold."""
    if isinstance(value, Mapping):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return value if math.isfinite(value) else None


def _opening_events(start: int) -> bytes:
    """The header, and a START event, on which TensorBoard drops the steps that are redone."""
    from tensorboard.compat.proto.event_pb2 import SessionLog

    restart = _event(step=start + 1, session_log=SessionLog(status=SessionLog.START))
    return _event(file_version="brain.Event:2") + restart


def _scalar_events(record: Mapping[str, Any]) -> bytes:
    values = [{"tag": name, "simple_value": value} for name, value in scalars(record).items()]
    return _event(step=record["step"], summary={"value": values})


def _event(**fields: Any) -> bytes:
    """One TensorBoard record, as bytes for a `Log`, which retries after a failed write."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    framed = io.BytesIO()
    RecordWriter(framed).write(Event(wall_time=time.time(), **fields).SerializeToString())
    return framed.getvalue()
