"""Reading the `torch_dist` format: a PyTorch distributed checkpoint, chunk by chunk.

PyTorch's own reader unpickles `.metadata` without restriction and fills a whole state dict at
once, so it is not used.
"""

import collections
import copy
import dataclasses
import functools
import itertools
import math
import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxmodel.config import ModelConfig
from jaxmodel.config.fields import MAX_LAYERS
from jaxmodel.formats import pickles
from jaxmodel.formats.megatron import saved_args
from jaxmodel.formats.megatron.adam_state import MASTER, Part, is_trained, rounds_to
from jaxmodel.formats.megatron.experts import Placement
from jaxmodel.formats.megatron.keys import (
    EMBEDDING,
    canonical_key,
    layer_numbers,
    renumbered,
)
from jaxmodel.formats.tensors import Shape, Tensors
from jaxmodel.support.errors import InputError, require

METADATA = ".metadata"
_COMMON_STATE = "common_state/shard_0_1"
_OPTIMIZER = re.compile(r"(chained_[0-9]+\.)?optimizer\.")
_STATE = re.compile(r"(?:chained_[0-9]+\.)?optimizer\.state\.(?:fp32_)?(\w+)\.(.+)")
# Mamba2's sections are z, x, B, C and dt, and the delta rule's are z and the others.
_SECTIONS = ("query", "key", "value", "z", "x", "B", "C", "dt", "beta", "alpha")
_CACHED_CHUNKS = 8  # One chunk may hold many experts, which are read in turn.


@dataclasses.dataclass(frozen=True)
class _ByteRange:
    """A byte range of a file, written by `torch.save`."""

    file: str
    start: int
    length: int

    def check(self, folder: Path, key: str) -> None:
        require(
            re.fullmatch(r"\w[\w.-]{0,200}", self.file),
            f"{folder / METADATA} points outside its folder, to {self.file!r}",
        )
        path = folder / self.file
        require(
            path.is_file() and 0 <= self.start <= path.stat().st_size - self.length,
            f"{path} is missing or cut off before the end of {key}; fetch it again",
        )

    def load(self, folder: Path, key: str) -> Any:
        path = folder / self.file
        try:
            with path.open("rb") as file:
                file.seek(self.start)
                data = file.read(self.length)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}; check the file") from None
        return pickles.loads(data, f"{path}, where it holds {key},")


@dataclasses.dataclass(frozen=True)
class _Chunk:
    """A rectangular block of a tensor."""

    offset: Shape
    shape: Shape
    location: _ByteRange


@dataclasses.dataclass(frozen=True)
class _Slice:
    """`stored[key][index]`: equal layers, and experts, are stacked on leading axes."""

    key: str
    index: Shape


class _Unpickler(pickle.Unpickler):
    """Builds plain data, and a stand-in for every class or function. It imports nothing."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("numpy.") and name == "scalar":  # Some offsets are NumPy's integers.
            return lambda _, data: int.from_bytes(data, "little", signed=True)
        plain = {"torch.Size": tuple, "collections.OrderedDict": dict}
        return plain.get(f"{module}.{name}", pickles.Inert)


class DistributedFiles:
    """The files of one iteration."""

    def __init__(self, folder: Path) -> None:
        self.source = str(folder)
        self._folder = folder
        self._stored, common = _read_metadata(folder / METADATA)
        self._weights = list(self._stored)
        for key in self._weights:
            self._check(key)
        saved = _load_common(folder, common)
        self.arguments, self.optimizer = saved.get("args"), saved.get("optimizer")
        self._read_slice: Callable[[_Slice], np.ndarray] = self._read
        self.tp = saved_args.as_mapping(self.arguments).get("tensor_model_parallel_size")
        self._slices = self._slices_by_key()
        self.keys = list(self._slices)
        self._load = functools.lru_cache(_CACHED_CHUNKS)(self._load_chunk)
        self._chunks_at = functools.cache(self._index_chunks)

    def vocab_size(self) -> int:
        require(EMBEDDING in self._slices, f"{self.source} lacks the tensor {EMBEDDING}")
        return self._shape(EMBEDDING)[0]

    def tensors(
        self, config: ModelConfig, placement: Callable[[], Placement]
    ) -> tuple[Tensors, int, int]:
        """The merged tensors, and shard counts of 1: this format stores global tensors."""
        shapes = {key: self._shape(key) for key in self._slices}

        def read(key: str) -> np.ndarray:
            arrays = [self._read_slice(part) for part in self._slices[key]]
            return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)

        return Tensors(self.source, shapes, read), 1, 1

    def of_optimizer(self, part: Part) -> Self:
        """The same files, with this part of the optimiser's state in place of each weight."""
        if len(self._stored) == len(self._weights):
            self._stored |= _read_metadata(self._folder / METADATA, optimizer=True)[0]
        states = self._states(part)
        for key in filter(is_trained, self._weights):
            if key in states:
                self._check(states[key])
            elif part != MASTER:
                raise InputError(
                    f"{self.source} has no moments under the name {key}; newer releases name them "
                    "only if saved with --dist-ckpt-optim-fully-reshardable"
                )
        masters = self._states(MASTER)
        transposed = functools.cache(lambda key: self._is_transposed(key, masters.get(key)))

        def read(weight: _Slice) -> np.ndarray:
            if weight.key not in states:
                return self._read(weight)
            return self._read_state(states[weight.key], weight, transposed(weight.key))

        other = copy.copy(self)
        other._read_slice = read
        return other

    def _states(self, part: Part) -> dict[str, str]:
        """The stored key of this part, by that of each weight that has it."""
        matches = filter(None, map(_STATE.fullmatch, self._stored))
        return {match[2]: match[0] for match in matches if match[1] == part}

    def _read_state(self, key: str, weight: _Slice, transposed: bool) -> np.ndarray:
        """The distributed optimiser stores a grid of shards, each of them flattened."""
        shape = self._stored[weight.key][0][len(weight.index) :]
        array = self._read(_Slice(key, weight.index))
        require(array.dtype.kind != "i", f"{self.source} holds {key} as {array.dtype}")
        if array.shape == shape:
            return array
        grid, whole = array.shape[:-1], shape[::-1] if transposed else shape
        require(
            len(grid) == len(shape) and array.size == math.prod(shape),
            f"{self.source}: {key} has the shape {array.shape}, and its weight {shape}",
        )
        shard = [size // count for size, count in zip(whole, grid, strict=True)]
        require(math.prod(shard) == array.shape[-1], f"{self.source}: {key} has uneven shards")
        axes = [at for axis in range(len(grid)) for at in (axis, axis + len(grid))]
        array = array.reshape(*grid, *shard).transpose(axes).reshape(whole)
        return array.T if transposed else array

    def _is_transposed(self, key: str, master: str | None) -> bool:
        """It flattens grouped experts as (inputs, outputs). Only the values always show that."""
        shape = self._stored[key][0]
        is_matrix = ".experts." in key and key.endswith(".weight")
        if not (is_matrix and master) or self._stored[master][0] == shape:
            return False
        first = _Slice(key, (0,) * (len(shape) - 2))
        rows, columns = self._stored[master][0][-3:-1]
        if shape[-2] % rows or shape[-1] % columns:
            return True
        return not rounds_to(self._read_state(master, first, False), self._read(first))

    def _check(self, key: str) -> None:
        shape, chunks = self._stored[key]
        inside = all(len(c.offset) == len(c.shape) == len(shape) for c in chunks) and all(
            0 <= start <= start + size <= end
            for chunk in chunks
            for start, size, end in zip(chunk.offset, chunk.shape, shape, strict=True)
        )
        require(
            shape and inside and 0 < sum(math.prod(c.shape) for c in chunks) == math.prod(shape),
            f"{self.source}: the chunks of {key} do not make up its shape {shape}; restore it",
        )
        for chunk in chunks:
            chunk.location.check(self._folder, key)

    def _slices_by_key(self) -> dict[str, list[_Slice]]:
        sections: dict[str, dict[int, _Slice]] = {}
        for stored in self._weights:
            shape = self._stored[stored][0]
            key, order = canonical_key(stored) or "", 0
            base, _, section = key.rpartition(".")
            if section in _SECTIONS and base.endswith((".weight", ".bias")):
                key, order = base, _SECTIONS.index(section)
            # Each stacked axis becomes a placeholder for an index in the key.
            key = re.sub(r"^decoder\.layers\.(?![0-9])", "decoder.layers.\0.", key)
            key = key.replace(".experts.experts.", ".experts.local_experts.\0.")
            stacked = shape[: key.count("\0")]
            require(
                len(stacked) < len(shape) and all(size <= MAX_LAYERS for size in stacked),
                f"{self.source}: {stored} cannot have the shape {shape}; restore the checkpoint",
            )
            for index in itertools.product(*map(range, stacked)):
                merged = functools.reduce(lambda text, i: text.replace("\0", str(i), 1), index, key)
                sections.setdefault(merged, {})[order] = _Slice(stored, index)
        numbers = {old: new for new, old in enumerate(layer_numbers(sections))}
        return {
            renumbered(key, numbers): [parts[order] for order in sorted(parts)]
            for key, parts in sections.items()
        }

    def _shape(self, key: str) -> Shape:
        shapes = [self._stored[part.key][0][len(part.index) :] for part in self._slices[key]]
        require(
            len({shape[1:] for shape in shapes}) == 1,
            f"{self.source}: the sections of {key} do not fit together: {shapes}; restore it",
        )
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])

    def _read(self, part: _Slice) -> np.ndarray:
        shape, stacked_axes = self._stored[part.key][0], len(part.index)
        blocks = {}
        for chunk in self._chunks_at(part.key, stacked_axes)[part.index]:
            within = tuple(i - at for i, at in zip(part.index, chunk.offset, strict=False))
            blocks[chunk.offset[stacked_axes:]] = self._load(part.key, chunk)[within]
        require(
            sum(block.size for block in blocks.values()) == math.prod(shape[stacked_axes:]),
            f"{self.source}: the chunks of {part.key} overlap; restore the checkpoint",
        )
        merged = np.zeros(shape[stacked_axes:], next(iter(blocks.values())).dtype)
        for offset, block in blocks.items():
            merged[tuple(slice(a, a + n) for a, n in zip(offset, block.shape, strict=True))] = block
        return merged

    def _index_chunks(self, key: str, stacked_axes: int) -> dict[Shape, list[_Chunk]]:
        """The chunks that reach each index of the stacked axes. There may be thousands."""
        index = collections.defaultdict(list)
        for chunk in self._stored[key][1]:
            spans = [range(a, a + n) for a, n in zip(chunk.offset, chunk.shape, strict=True)]
            for at in itertools.product(*spans[:stacked_axes]):
                index[at].append(chunk)
        return index

    def _load_chunk(self, key: str, chunk: _Chunk) -> np.ndarray:
        array = chunk.location.load(self._folder, key)
        require(
            isinstance(array, np.ndarray) and array.size == math.prod(chunk.shape),
            f"{self._folder / chunk.location.file} is damaged where it holds {key}; fetch it again",
        )
        return array.reshape(chunk.shape)


def common_state(folder: Path) -> dict[str, Any]:
    """What was saved beside the tensors, such as the arguments and the iteration."""
    return _load_common(folder, _read_metadata(folder / METADATA)[1])


def _load_common(folder: Path, location: _ByteRange | None) -> dict[str, Any]:
    """Older releases keep the common state in `common.pt`, newer ones in a one-item list entry."""
    common = None
    if (folder / "common.pt").exists():
        common = pickles.load(folder / "common.pt")
    elif location:
        location.check(folder, _COMMON_STATE)
        match location.load(folder, _COMMON_STATE):
            # PyTorch's default planner wraps the bytes once more.
            case pickles.Inert(state=(bytes(data), *_)):
                shards = pickles.loads(data, folder / location.file)
            case shards:
                pass
        common = shards[0] if isinstance(shards, list) and shards else None
    return common if isinstance(common, dict) else {}


def _read_metadata(
    path: Path, *, optimizer: bool = False
) -> tuple[dict[str, tuple[Shape, list[_Chunk]]], _ByteRange | None]:
    """The shape and chunks of each weight, or optimiser tensor, and where the common state is."""
    try:
        with path.open("rb") as file:
            metadata = _Unpickler(file).load().state
        locations = {
            (index.state["fqn"], index.state.get("offset")): location.state
            for index, location in metadata["storage_data"].items()
        }

        def location(key: str, offset: Shape | None) -> _ByteRange:
            found = locations[key, offset]
            return _ByteRange(
                str(found["relative_path"]), int(found["offset"]), int(found["length"])
            )

        def chunk(key: str, block: dict[str, Any]) -> _Chunk:
            offset, shape = (tuple(map(int, block[field])) for field in ("offsets", "sizes"))
            return _Chunk(offset, shape, location(key, block["offsets"]))

        tensors = {
            key: (
                tuple(map(int, entry.state["size"])),
                [chunk(key, block.state) for block in entry.state["chunks"]],
            )
            for key, entry in metadata["state_dict_metadata"].items()
            if "chunks" in (entry.state or ()) and canonical_key(key)
            if bool(_OPTIMIZER.match(key)) == optimizer
        }
        has_common = (_COMMON_STATE, None) in locations
        return tensors, location(_COMMON_STATE, None) if has_common else None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except Exception:  # damaged input makes pickle raise nearly every built-in error
        raise InputError(f"{path} is cut off or damaged; fetch it again") from None
