"""Keeping the processes of a run in step: they fail together, and they stop together."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxmodel.console import say
from jaxmodel.errors import InputError


def is_primary() -> bool:
    """Whether this is the process that logs and that owns the folder."""
    return jax.process_index() == 0


def tell(message: str) -> None:
    """One line of progress for the whole run."""
    if is_primary():
        say(message)


def gather(value: int) -> list[int]:
    """Every process's value. It waits for all of them."""
    if jax.process_count() == 1:
        return [value]
    return multihost_utils.process_allgather(np.int32(value)).tolist()


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Wait for all processes after the block. Bad input on one ends all, so that none hangs."""
    try:
        yield
    except InputError:
        gather(1)
        raise
    if any(failed := gather(0)):
        raise InputError(f"process {failed.index(1)} refused to start; its output says why")


class StopSignals:
    """Defers SIGTERM and Ctrl-C until there is a checkpoint. A second one acts at once."""

    def __init__(self, mesh: Mesh | None) -> None:
        self._mesh = mesh
        self._received = 0
        self._previous: dict[int, object] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())  # type: ignore[arg-type]

    def _note(self, number: int, _: FrameType | None) -> None:
        self._received = number
        self.__exit__()

    def poll(self) -> jax.Array | int:
        """The signal that any process has received, or 0. It blocks nothing until it is read."""
        if self._mesh is None or jax.process_count() == 1:
            return self._received
        each = NamedSharding(self._mesh, PartitionSpec(self._mesh.axis_names))
        mine = np.full(1, self._received, np.int32)
        return jnp.max(jax.make_array_from_callback((self._mesh.size,), each, lambda _: mine))


def act_on(number: int) -> None:
    """End the way the deferred signal would have."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
