"""Where measurements of kernels are kept: a JSON file for each device and set of versions."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from jaxmodel.support.atomic import write_atomically
from jaxmodel.support.errors import InputError, notice
from jaxmodel.support.files import cache_folder, read_json

Parsed = TypeVar("Parsed")


def measurements_path(device: Mapping[str, str]) -> Path:
    """`device` is everything that a measurement is valid for."""
    digest = hashlib.sha256(json.dumps(device).encode()).hexdigest()[:16]
    return cache_folder() / "kernels" / f"{digest}.json"


def read_measurements(
    path: Path, parse: Callable[[dict[str, Any], Path], Parsed], remedy: str
) -> Parsed | None:
    """None if there are none and, with a notice that ends in `remedy`, if they are damaged."""
    if path.exists():
        try:
            return parse(read_json(path), path)
        except (InputError, KeyError, TypeError, AttributeError):
            notice(f"{path} cannot be read; {remedy}")
    return None


def write_measurements(path: Path, stored: Mapping[str, Any]) -> None:
    """A failure gives only a notice, since they can be made again."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(stored, indent=1).encode())
    except OSError as error:
        notice(f"cannot keep the kernels' ranking in {path} ({error.strerror}); set XDG_CACHE_HOME")
