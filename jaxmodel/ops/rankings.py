"""Which kernels have proved right on a device, fastest first. `selfcheck` measures this.

On an accelerator, "auto" follows the rankings that are in force: those given to `following`, or
else the ones that are saved for this device and these versions.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import jaxlib

from jaxmodel.support.files import require_version
from jaxmodel.support.measurements import measurements_path, read_measurements, write_measurements
from jaxmodel.support.version import __version__

VERSION = 1


class Request(NamedTuple):
    """A call that needs a kernel. Its shape is one device's, without the batch and the length."""

    operation: str
    dtype: str
    shape: tuple[tuple[str, int], ...] = ()

    def __str__(self) -> str:
        return ", ".join([self.operation, self.dtype, *(f"{k}={n}" for k, n in self.shape)])


class Choice(NamedTuple):
    """An implementation, and its chunk or block size if that is not its default."""

    name: str
    size: int | None = None

    def __str__(self) -> str:
        return f"{self.name} ({self.size})" if self.size else self.name


@dataclasses.dataclass(frozen=True)
class Rankings:
    """The right choices for each `str(request)`, as measured on one `device`."""

    device: Mapping[str, str]
    choices: Mapping[str, tuple[Choice, ...]] = dataclasses.field(default_factory=dict)

    def __or__(self, newer: "Rankings") -> "Rankings":
        return Rankings(self.device, {**self.choices, **newer.choices})

    def to_dict(self) -> dict[str, Any]:
        return {"version": VERSION, "device": dict(self.device), "choices": dict(self.choices)}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any], source: object) -> Self:
        require_version(source, stored.get("version"), VERSION)
        choices = {key: tuple(map(Choice._make, row)) for key, row in stored["choices"].items()}
        return cls(stored["device"], choices)


def this_device() -> dict[str, str]:
    """What a measurement is valid for."""
    device = jax.local_devices()[0]
    versions = {"jaxmodel": __version__, "jax": jax.__version__, "jaxlib": jaxlib.__version__}
    return {"device": device.device_kind, "runtime": device.client.platform_version} | versions


def on_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def path() -> Path:
    return measurements_path(this_device())


@functools.cache
def saved() -> Rankings:
    """This device's saved rankings. There may be none."""
    found = read_measurements(path(), Rankings.from_dict, "run jaxmodel selfcheck to replace it")
    return found or Rankings(this_device())


def save(rankings: Rankings) -> None:
    """Add these to the saved ones."""
    write_measurements(path(), (saved() | rankings).to_dict())
    saved.cache_clear()


@dataclasses.dataclass(frozen=True, eq=False)
class Scope:
    """What `choose` consults and reports while a program is traced.

    Attributes:
        forced: The choice for some operations, which is then used or refused.
        requests: Collects each request for "auto", with a notice if the fast kernel is ruled out.
    """

    rankings: Rankings | None = None
    forced: Mapping[str, Choice] = dataclasses.field(default_factory=dict)
    requests: dict[Request, str | None] = dataclasses.field(default_factory=dict)


_scope = jax.make_user_context(None)  # Part of the key of every `jit`, so none reuses a trace.


@contextlib.contextmanager
def following(
    rankings: Rankings | None = None, forced: Mapping[str, Choice] = {}
) -> Iterator[Scope]:
    with _scope(scope := Scope(rankings, forced)):
        yield scope


def current(platform: str) -> Scope:
    if _scope.value:
        return _scope.value
    # Several hosts may have saved different rankings, and they must all trace one program.
    usable = on_accelerator() and platform == jax.default_backend() and jax.process_count() == 1
    return Scope(saved() if usable else None)
