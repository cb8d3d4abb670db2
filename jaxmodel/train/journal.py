"""The metrics of a run as files: `metrics.jsonl`, TensorBoard events and plots."""

import contextlib
import importlib.util
import json
import math
import os
import socket
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from etils import epath

from jaxmodel.checkpoint.storage import write_whole
from jaxmodel.errors import notice
from jaxmodel.files import is_remote
from jaxmodel.train import plots

METRICS = "metrics.jsonl"
UPLOAD_SECONDS = 60.0


class _GrowingFile:
    """A file that is appended to. For a bucket it grows on this host, and is uploaded whole."""

    def __init__(self, path: epath.Path, start: bytes, stack: contextlib.ExitStack) -> None:
        self.path = path
        self.local = Path(os.fspath(path))
        if is_remote(path):
            self.local = Path(stack.enter_context(tempfile.TemporaryDirectory())) / path.name
        write_whole(epath.Path(self.local), start)
        self._file = stack.enter_context(open(self.local, "ab", buffering=0))  # noqa: SIM115

    def write(self, data: bytes) -> None:
        while data:  # A disk that is filling up takes a part, and only then refuses.
            data = data[self._file.write(data) :]

    def sync(self) -> None:
        if is_remote(self.path):
            write_whole(self.path, self.local.read_bytes())
        else:
            os.fsync(self._file.fileno())


class Journal:
    """Records each step once. It forgets the steps after `start`, which are about to be redone."""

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
            kept = list(_lines_up_to(folder / METRICS, start))
            self._lines = len(kept)
            self._metrics = _GrowingFile(folder / METRICS, b"".join(kept), stack)
            if missing := [m for m in ("matplotlib", "tensorboardX") if not _installed(m)]:
                notice(
                    f"plots and TensorBoard need {' and '.join(missing)}: "
                    'run pip install ".[plot]" in the jaxmodel checkout'
                )
        if tensorboard is not None and _installed("tensorboardX"):
            name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
            self._events = _GrowingFile(tensorboard / name, _opening_events(start), stack)

    def write(self, record: Mapping[str, Any]) -> None:
        if self._metrics:
            self._metrics.write(json.dumps(_finite(record), allow_nan=False).encode() + b"\n")
            self._lines += 1
        if self._events:
            self._events.write(_scalar_events(record))
        if time.monotonic() - self._synced > UPLOAD_SECONDS:
            self.sync()

    def sync(self) -> None:
        """Make what was written durable. It precedes a save, so no checkpoint outruns its log."""
        for file in filter(None, (self._metrics, self._events)):
            file.sync()
        self._synced = time.monotonic()

    def plot(self) -> None:
        if self._folder is not None and self._metrics and _installed("matplotlib"):
            with open(self._metrics.local, encoding="utf-8") as lines:
                for name, picture in plots.draw(lines, self._lines).items():
                    write_whole(self._folder / name, picture)


def _installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _lines_up_to(path: epath.Path, last: int) -> Iterator[bytes]:
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError, KeyError, TypeError):  # A crash may have torn one.
            if json.loads(line)["step"] <= last:
                yield line + b"\n"


def _finite(value: Any) -> Any:
    """The value with null for what JSON cannot hold."""
    if isinstance(value, Mapping):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return value if math.isfinite(value) else None


def _opening_events(start: int) -> bytes:
    """The header, and the mark that makes TensorBoard drop an earlier attempt's later steps."""
    from tensorboardX.proto.event_pb2 import SessionLog

    restart = _event(step=start + 1, session_log=SessionLog(status=SessionLog.START))
    return _event(file_version="brain.Event:2") + restart


def _scalar_events(record: Mapping[str, Any]) -> bytes:
    scalars = {k: v for k, v in record.items() if k not in ("step", "expert_load")}
    for layer, shares in record.get("expert_load", {}).items():
        scalars[f"expert_load/layer_{layer}/max"] = max(shares) * len(shares)
        scalars[f"expert_load/layer_{layer}/min"] = min(shares) * len(shares)
    values = [{"tag": name, "simple_value": value} for name, value in scalars.items()]
    return _event(step=record["step"], summary={"value": values})


def _event(**fields: Any) -> bytes:
    """One framed event. tensorboardX's own writer would hide a full disk in its thread."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    def checked(data: bytes) -> bytes:
        return data + masked_crc32c(data).to_bytes(4, "little")

    event = Event(wall_time=time.time(), **fields).SerializeToString()
    return checked(len(event).to_bytes(8, "little")) + checked(event)
