"""All that JAX computed for one input, in a file that another machine can check against."""

import dataclasses
import json
import zlib
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import safetensors
import safetensors.numpy
from jaxtyping import Float

from jaxmodel.config import ModelConfig
from jaxmodel.formats.native import upgrade_v1
from jaxmodel.formats.stored import Assets
from jaxmodel.support.errors import InputError, suggestion
from jaxmodel.support.files import PathLike, local_path, require_version
from parity.layouts import PLAIN, Layout
from parity.output import write_file
from parity.sketches import ROUNDINGS
from parity.taps import Trace, branch_taps, require_start, tap_points

VERSION = 3
_KEY = "jaxmodel-parity recording"
MARK = f'"{_KEY}":'.encode()


@dataclasses.dataclass(frozen=True, eq=False)
class Recording:
    """The JAX side of a comparison. On disk it is a safetensors file.

    Attributes:
        description: The version, device and type of the runs.
        runs: "full" is the plain pass. "decoding" went through the cache, and "associative" and
            "sequential" used that scan, in the branches that have it. "padded" and "packed" are
            the full passes of `layouts`.
        weights: A sketch of each weight.
        gradients: A sketch of each weight's gradient, if those were asked for.
        rounded_weights: For each 16-bit type, a sketch of each weight rounded to it.
        assets: The tokenizer's files. Version 1 holds neither these nor `rounded_weights`.
        own_rope_length: The config's `rope_length` is the model's. If not, it was given for this
            comparison, and a replay gives it to the other model too.
        layouts: The padding and the documents with which the tokens also ran. From version 3.
        norms: The weights of the norms before the branches, for `input_of`. From version 3.
    """

    config: ModelConfig = dataclasses.field(repr=False)
    dtype: str
    description: str
    tokens: np.ndarray = dataclasses.field(repr=False)
    runs: dict[str, Trace] = dataclasses.field(repr=False)
    weights: dict[str, np.ndarray] = dataclasses.field(repr=False)
    gradients: dict[str, np.ndarray] = dataclasses.field(repr=False)
    rounded_weights: dict[str, dict[str, np.ndarray]] = dataclasses.field(
        default_factory=dict, repr=False
    )
    assets: Assets | None = dataclasses.field(default=None, repr=False)
    own_rope_length: bool = dataclasses.field(default=False, repr=False)
    layouts: tuple[Layout, ...] = dataclasses.field(default=(), repr=False)
    norms: dict[str, np.ndarray] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def inputs(self) -> dict[str, dict[str, np.ndarray]]:
        """The keywords of each run's call: "plain" and, if they ran, "padded" and "packed"."""
        return named_inputs(self.tokens, self.layouts)

    def full_pass(self, layout: Layout) -> Trace:
        return self.runs["full" if layout is PLAIN else layout.name]

    def input_of(self, layer: str, run: str = "plain") -> Float[np.ndarray, "batch seq hidden"]:
        """What JAX gave a layer ("layers.3") or a branch ("layers.3.moe") in one of `inputs`.

        A branch's input has been through its norm. Padding holds the plain run's values, so that
        it shows wherever it leaks.
        """
        require_start(self.config, layer)
        layouts = {layout.name: layout for layout in (PLAIN, *self.layouts)}
        if run not in layouts:
            raise InputError(f"the recording has no run {run!r}; {suggestion(run, layouts)}")
        source = next(tap.input for tap in tap_points(self.config) if tap.name == layer) or ""
        if layer == "logits" and self.config.output_norm:
            source = "final_norm"
        real = layouts[run].real(self.tokens.shape)[..., None]
        x = np.where(real, self.full_pass(layouts[run])[source], self.runs["full"][source])
        return self._normed(layer, x) if layer in branch_taps(self.config) else x

    def _normed(self, branch: str, x: np.ndarray) -> np.ndarray:
        if not self.norms:
            raise InputError("a recording before version 3 holds no branch's input; record again")
        name, norm, x = branch_norms(self.config)[branch], self.config.norm, x.astype(np.float64)
        if norm.type == "layer":
            x = x - x.mean(-1, keepdims=True)
        x = x / np.sqrt(np.square(x).mean(-1, keepdims=True) + norm.eps)
        x = x * (self.norms[f"{name}_scale"] + norm.zero_centered)
        x = x + self.norms.get(f"{name}_bias", 0)
        return (x * branch_taps(self.config)[branch].input_scale).astype(np.float32)

    def save(self, path: PathLike) -> None:
        """Write one file. Only an earlier recording is replaced."""
        groups = self.runs | {"weights": self.weights, "gradients": self.gradients}
        groups |= {f"{dtype} weights": one for dtype, one in self.rounded_weights.items()}
        groups |= {f"{layout.name} input": layout.arguments() for layout in self.layouts}
        groups["norms"] = self.norms
        if self.assets is not None:
            groups["files"] = {k: np.frombuffer(v, np.uint8) for k, v in self.assets.files}
        arrays = {"input/tokens": np.ascontiguousarray(self.tokens)} | {
            f"{group}/{name}": np.ascontiguousarray(array)
            for group, members in groups.items()
            for name, array in members.items()
        }
        header: dict[str, Any] = {
            "version": VERSION,
            "config": self.config.to_dict(),
            "dtype": self.dtype,
            "description": self.description,
            "runs": list(self.runs),
            "layouts": [layout.name for layout in self.layouts],
            "files": self.assets and [name for name, _ in self.assets.files],
            "own_rope_length": self.own_rope_length,
        }
        header["checksum"] = _checksum(header, arrays)
        write_file(path, safetensors.numpy.save(arrays, {_KEY: json.dumps(header)}), MARK)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read what `save` wrote. Damage is an error, so that it cannot pass for a mismatch."""
        if not local_path(path).is_file():
            raise InputError(f"there is no file {str(path)!r}; give --replay what --record wrote")
        damaged = InputError(f"{path} is damaged or is not a parity recording; record it again")
        try:
            with safetensors.safe_open(local_path(path), "numpy") as file:
                header = json.loads(file.metadata()[_KEY])
                require_version(path, header["version"], VERSION)
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if header.pop("checksum") != _checksum(header, arrays):
                raise damaged
        except InputError:
            raise
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror or error}") from None
        except (safetensors.SafetensorError, ValueError, KeyError, TypeError):
            raise damaged from None

        def group(name: str) -> dict[str, np.ndarray]:
            members = ((key.partition("/"), array) for key, array in arrays.items())
            return {key[2]: array for key, array in members if key[0] == name}

        config, files = ModelConfig.from_dict(header["config"]), header.get("files")
        if header["version"] == 1:  # Its runs had fixed rotary tables, even those of an import.
            config = upgrade_v1(config, Assets())
        assets = Assets(tuple((name, arrays[f"files/{name}"].tobytes()) for name in files or ()))
        return cls(
            config,
            header["dtype"],
            header["description"],
            arrays["input/tokens"],
            {name: group(name) for name in header["runs"]},
            group("weights"),
            group("gradients"),
            {dtype: found for dtype in ROUNDINGS if (found := group(f"{dtype} weights"))},
            None if files is None else assets,
            header.get("own_rope_length", False),
            tuple(Layout(**group(f"{name} input")) for name in header.get("layouts", ())),
            group("norms"),
        )


def named_inputs(tokens: np.ndarray, layouts: Iterable[Layout]) -> dict[str, dict[str, np.ndarray]]:
    calls = {layout.name: {"tokens": tokens} | layout.arguments() for layout in (PLAIN, *layouts)}
    return {run: {name: x.copy() for name, x in call.items()} for run, call in calls.items()}


def branch_norms(config: ModelConfig) -> dict[str, str]:
    """For each branch's tap point, how the names of its norm's weights begin."""
    return {
        f"{name}.{branch.kind}": f"{name}.{norm}"
        for name, layer in config.named_layers().items()
        for norm, branch in zip(layer.norm_names, layer.branches, strict=True)
    }


def _checksum(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> int:
    checksum = zlib.crc32(json.dumps(header, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.data, checksum)
    return checksum
