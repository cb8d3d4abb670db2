"""The tensors of a folder, in one file or in shards, read and written one at a time."""

import dataclasses
import json
import math
import struct
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, Self

import numpy as np

from jaxmodel.formats import pickles
from jaxmodel.formats.dtypes import DTYPES, numpy_dtype
from jaxmodel.support.errors import InputError
from jaxmodel.support.files import read_json, write_json
from jaxmodel.support.progress import track

Shape = tuple[int, ...]

SHARD_ELEMENTS = 2**31
_MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
_SAFETENSORS, _PICKLE = "model.safetensors", "pytorch_model.bin"


@dataclasses.dataclass(frozen=True)
class Tensors:
    """Named arrays whose shapes are known before any is read. `source` names them in errors.

    `read` may return a view of a mapped file: copy what you keep.
    """

    source: str
    shapes: Mapping[str, Shape]
    read: Callable[[str], np.ndarray]

    @classmethod
    def of(cls, source: object, arrays: Mapping[str, np.ndarray]) -> Self:
        return cls(str(source), {key: a.shape for key, a in arrays.items()}, arrays.__getitem__)

    def renamed(self, rename: Callable[[str], str | None]) -> "Tensors":
        """The same tensors under other keys. Those renamed to None are left out."""
        keys: dict[str, str] = {}
        for old in self.shapes:
            if (new := rename(old)) is not None and keys.setdefault(new, old) != old:
                raise InputError(f"{self.source} holds both {keys[new]} and {old}; remove one")
        shapes = {new: self.shapes[old] for new, old in keys.items()}
        return Tensors(self.source, shapes, lambda key: self.read(keys[key]))

    def check(self, expected: Mapping[str, Shape]) -> None:
        """Refuse a missing, extra or misshapen tensor, by name."""
        advice = "check that the config belongs to these weights"
        if missing := [key for key in expected if key not in self.shapes]:
            raise InputError(
                f"{self.source} lacks the tensor {_first_and_count(missing)}; {advice}"
            )
        if extra := [key for key in self.shapes if key not in expected]:
            raise InputError(
                f"{self.source} has the unexpected tensor {_first_and_count(extra)}; {advice}"
            )
        for key, shape in expected.items():
            if tuple(self.shapes[key]) != shape:
                raise InputError(
                    f"{self.source}: {key} has the shape {tuple(self.shapes[key])}, "
                    f"and the config needs {shape}; {advice}"
                )


def _first_and_count(keys: list[str]) -> str:
    return keys[0] + (f" (and {len(keys) - 1} more)" if len(keys) > 1 else "")


def open_tensors(folder: Path) -> Tensors:
    """The weights of a folder laid out as Hugging Face does, with safetensors preferred."""
    for name, open_file in ((_SAFETENSORS, open_safetensors), (_PICKLE, open_pickle)):
        if _present(folder / name):
            return open_file(folder / name)
        if _present(index := folder / f"{name}.index.json"):
            return _open_shards(index, open_file)
    raise InputError(
        f"{folder} holds no weights: it needs {_SAFETENSORS}, {_PICKLE} or their .index.json"
    )


def has_tensors(folder: Path) -> bool:
    """Whether the folder has weights, or some of their files."""
    patterns = ("*.safetensors", "*.safetensors.index.json", "pytorch_model*.bin*")
    return any(_present(path) for pattern in patterns for path in folder.glob(pattern))


def _present(path: Path) -> bool:
    if path.is_symlink() and not path.exists():
        raise InputError(f"{path} is a link to nothing; copy a hub cache's folder with cp -L")
    return path.is_file()


def _open_shards(index: Path, open_file: Callable[[Path], Tensors]) -> Tensors:
    shard_of = read_json(index).get("weight_map")
    if not isinstance(shard_of, dict) or not all(
        isinstance(name, str) for name in shard_of.values()
    ):
        raise InputError(f"{index} needs a 'weight_map' from tensors to file names; restore it")
    shards: dict[str, Tensors] = {}
    for name in dict.fromkeys(shard_of.values()):
        # The name is checked, not the resolved path: a hub cache links each file to a blob.
        relative = PurePosixPath(name.replace("\\", "/"))
        if relative.is_absolute() or ".." in relative.parts or ":" in name or len(name) > 255:
            raise InputError(f"{index} points to {name!r}, outside its folder; restore it")
        if not name.isprintable() or not _present(index.parent / relative):
            raise InputError(f"{index} lists the shard {name!r}, which is missing; fetch it again")
        shards[name] = open_file(index.parent / relative)
        if unlisted := [key for key in shards[name].shapes if shard_of.get(key) != name]:
            raise InputError(
                f"{index} does not place {_first_and_count(unlisted)} in {name}; restore both"
            )
    for key, name in shard_of.items():
        if key not in shards[name].shapes:
            raise InputError(f"{index} places {key} in {name}, which lacks it; restore both")
    shapes = {key: shards[name].shapes[key] for key, name in shard_of.items()}
    return Tensors(str(index.parent), shapes, lambda key: shards[shard_of[key]].read(key))


def open_pickle(path: Path) -> Tensors:
    state = pickles.load(path)
    if isinstance(state, dict) and isinstance(state.get("model"), dict):
        state = state["model"]  # as BlackMamba saves it
    if not isinstance(state, dict):
        raise InputError(f"{path} holds a {type(state).__name__}, not a state dict")
    for key, value in state.items():
        if not (isinstance(key, str) and isinstance(value, np.ndarray)):
            raise InputError(f"{path}: the entry {key!r} is not a tensor; save only the state dict")
    return Tensors.of(path, state)


def open_safetensors(path: Path) -> Tensors:
    """One safetensors file.

    The library maps a whole file, whose pages then stay resident, and does not say which tensor
    is cut off. Here each tensor has a mapping of its own, which is released with the array.
    """
    header, data_start, data_size = _read_header(path)
    absolute = path.absolute()  # reads come later, perhaps from another working directory
    entries = {
        key: _checked_entry(path, key, entry, data_size)
        for key, entry in header.items()
        if key != "__metadata__"
    }

    def read(key: str) -> np.ndarray:
        dtype, shape, start = entries[key]
        try:
            # Copy-on-write, since PyTorch takes no read-only array.
            return np.asarray(np.memmap(absolute, dtype, "c", data_start + start, shape))
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {key} from {path}: {error}") from None

    return Tensors(str(path), {key: entry[1] for key, entry in entries.items()}, read)


def _read_header(path: Path) -> tuple[dict[str, Any], int, int]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            head = file.read(8)
            length = int.from_bytes(head, "little")
            if head == b"version ":
                raise InputError(f"{path} is a Git LFS pointer; run git lfs pull")
            fits = 8 + length <= size and length <= _MAX_HEADER_BYTES
            text = file.read(length) if fits else b""
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    try:
        header = json.loads(text)
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise InputError(f"{path} is truncated or is not a safetensors file; fetch it again")
    return header, 8 + length, size - 8 - length


def _checked_entry(path: Path, key: str, entry: Any, size: int) -> tuple[np.dtype, Shape, int]:
    match entry:
        case {"dtype": str(name), "shape": list(shape), "data_offsets": [start, end]} if (
            all(type(number) is int and 0 <= number < 2**63 for number in (start, end, *shape))
            and len(shape) <= 8
        ):
            if name not in DTYPES:
                raise InputError(
                    f"{path}: {key} has the type {name}; only {', '.join(DTYPES)} are supported, "
                    "so use a model that is not quantised"
                )
            if end > size:
                raise InputError(f"{path} is cut off before the end of {key}; fetch it again")
            dtype = numpy_dtype(DTYPES[name])
            if end - start == math.prod(shape) * dtype.itemsize:
                return dtype, tuple(shape), start
    raise InputError(f"{path}: the header's entry for {key} is damaged; fetch the file again")


def write_tensors(tensors: Tensors, folder: Path) -> dict[str, np.dtype]:
    """Write `model.safetensors`, or shards and their index. Returns each tensor's type."""
    shards: list[list[str]] = [[]]
    filled = 0
    for key, shape in tensors.shapes.items():
        if filled and filled + math.prod(shape) > SHARD_ELEMENTS:
            shards.append([])
            filled = 0
        shards[-1].append(key)
        filled += math.prod(shape)
    if len(shards) == 1:
        return write_safetensors(tensors, shards[0], folder / _SAFETENSORS)
    dtypes: dict[str, np.dtype] = {}
    shard_of: dict[str, str] = {}
    for number, keys in enumerate(shards, 1):
        name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        dtypes |= write_safetensors(tensors, keys, folder / name)
        shard_of |= dict.fromkeys(keys, name)
    total = sum(math.prod(tensors.shapes[key]) * dtype.itemsize for key, dtype in dtypes.items())
    index = {"metadata": {"total_size": total}, "weight_map": shard_of}
    write_json(folder / f"{_SAFETENSORS}.index.json", index)
    return dtypes


def write_safetensors(tensors: Tensors, keys: list[str], path: Path) -> dict[str, np.dtype]:
    """Stream tensors to a file. (The library's writer needs them all in memory at once.)"""
    names = {dtype: name for name, dtype in DTYPES.items()}
    entries: dict[str, dict[str, Any]] = {}

    def header(entries: Mapping[str, object]) -> bytes:
        return json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()

    # Types are known only after reading, so leave room for the longest header there could be.
    longest = {"dtype": "BF16", "data_offsets": [2**48, 2**48]}
    header_size = len(header({key: longest | {"shape": tensors.shapes[key]} for key in keys}))
    header_size += -header_size % 8
    with path.open("wb") as file:
        file.seek(8 + header_size)
        for key, array in _aligned((key, tensors.read(key)) for key in track(keys, path.name)):
            if array.shape != tensors.shapes[key] or array.dtype.name not in names:
                raise InputError(
                    f"{key} is {array.dtype} of the shape {array.shape}; "
                    f"it must be floating point, of the shape {tensors.shapes[key]}"
                )
            start = file.tell() - 8 - header_size
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            entries[key] = {
                "dtype": names[array.dtype.name],
                "shape": array.shape,
                "data_offsets": [start, start + array.nbytes],
            }
        file.seek(0)
        file.write(struct.pack("<Q", header_size) + header(entries).ljust(header_size))
    return {key: numpy_dtype(DTYPES[entry["dtype"]]) for key, entry in entries.items()}


def _aligned(arrays: Iterable[tuple[str, np.ndarray]]) -> Iterable[tuple[str, np.ndarray]]:
    """Put last the 16-bit tensors of odd size, which would misalign the float32 ones after them."""
    odd = []
    for key, array in arrays:
        if array.nbytes % 4:
            odd.append((key, array))
        else:
            yield key, array
    yield from odd
