"""What differs between two configs, in words."""

from collections.abc import Iterator
from typing import Any

from jaxmodel.config import ModelConfig, RunConfig
from jaxmodel.config.patterns import SYMBOLS


def run_changes(old: RunConfig, new: RunConfig) -> dict[str, str]:
    """The changes outside the model, by the field's dotted name."""
    before, after = ({**c.to_dict(), "model": None, "version": None} for c in (old, new))
    return dict(_changes("", before, after))


def model_changes(old: ModelConfig, new: ModelConfig) -> list[str]:
    """Each change once, however the layers are spelled and however many it reaches."""
    layers = dict.fromkeys(("pattern", "layers", *SYMBOLS.values()))
    found = list(_changes("model", old.to_dict() | layers, new.to_dict() | layers))
    for pair in dict.fromkeys(zip(old.stack, new.stack, strict=False)):
        found += _changes("model.shared_norm", *(layer.shared_norm for layer in pair))
        for before, after in zip(*(layer.branches for layer in pair), strict=False):
            found += _changes(f"model.{before.kind}", before.to_dict(), after.to_dict())
    return list(dict.fromkeys(words for _, words in found))


def _changes(name: str, old: Any, new: Any) -> Iterator[tuple[str, str]]:
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        for key in old:
            yield from _changes(f"{name}.{key}".lstrip("."), old[key], new[key])
    elif old != new:
        yield name, f"{name} was {_short(old)!r} and is now {_short(new)!r}"


def _short(value: Any) -> Any:
    return value.get("kind", "set") if isinstance(value, dict) else value
