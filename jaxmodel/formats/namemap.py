"""The two-way map between our weights and the tensors of a PyTorch checkpoint.

A format lists `Link`s, each saying which of our weights one of its tensors holds. The layout
follows from the weight's own axes, so no format spells out a reshape:

    linear (inputs..., outputs...)    <->  (outputs, inputs)
    conv (taps, channels...)          <->  (channels, 1, taps)
    embeddings, Mamba-1's A_log       <->  as they are
    everything else                   <->  flat

with a leading axis of experts kept in front. For example:

    links = under("layers.0.", "model.layers.0.", [
        Link("input_layernorm.weight", "norm_scale"),
        *linear("mlp.gate_up_proj", "mlp.gate", "mlp.up"),
    ])
    names = NameMap(config, links)
    read = names.reader(tensors)           # theirs -> ours, checked up front
    tensors = names.tensors(stored.read)   # ours -> theirs
"""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np

from jaxmodel.config import ModelConfig, MoEConfig
from jaxmodel.config.specs import WeightSpec
from jaxmodel.config.weights import weight_specs
from jaxmodel.formats.adapters import Read
from jaxmodel.formats.dtypes import DTYPES
from jaxmodel.formats.stored import PartReader, Slices
from jaxmodel.formats.tensors import Shape, Tensors
from jaxmodel.support.errors import InputError


@dataclasses.dataclass(frozen=True)
class Link:
    """Their tensor `key` is our weights `names`, joined end to end.

    Names that the model lacks are skipped, and a link with none left is dropped, so one list
    serves with and without biases, gates and norms.

    Attributes:
        expert: The tensor holds this one expert. Unset, experts stay stacked on axis 0.
        blocks: Each weight is cut into this many blocks, and the tensor holds every weight's
            first block, then every second one, and so on, as in Megatron's qkv.
        on_inputs: Join linear weights along their inputs in place of their outputs.
    """

    key: str
    names: str | tuple[str, ...]
    _: dataclasses.KW_ONLY
    expert: int | None = None
    blocks: int = 1
    on_inputs: bool = False

    @property
    def parts(self) -> tuple[str, ...]:
        return (self.names,) if isinstance(self.names, str) else self.names

    def join(self, parts: list[np.ndarray]) -> np.ndarray:
        """Their tensor, from a (..., outputs, inputs) array for each of our weights."""
        axis = -1 if self.on_inputs else -2
        cut = [np.split(part, self.blocks, axis) for part in parts]
        return _joined([piece for block in zip(*cut, strict=True) for piece in block], axis)


def linear(
    module: str, *names: str, expert: int | None = None, blocks: int = 1, on_inputs: bool = False
) -> list[Link]:
    """The weight and the bias of a PyTorch linear or conv module."""
    biases = tuple(f"{name}_bias" for name in names)
    return [
        Link(f"{module}.weight", names, expert=expert, blocks=blocks, on_inputs=on_inputs),
        Link(f"{module}.bias", biases, expert=expert, blocks=blocks),
    ]


def norm(module: str, name: str) -> list[Link]:
    """The weight and the bias of a PyTorch norm."""
    return [Link(f"{module}.weight", f"{name}_scale"), Link(f"{module}.bias", f"{name}_bias")]


def under(ours: str, theirs: str, links: Iterable[Link]) -> list[Link]:
    """The links with a prefix on our names and one on their keys."""
    return [
        dataclasses.replace(link, key=theirs + link.key, names=tuple(ours + n for n in link.parts))
        for link in links
    ]


def mamba2_links() -> list[Link]:
    """The Mamba2 mixer as state-spaces, Megatron and Hugging Face all name it."""
    sections = ("z_proj", "x_proj", "B_proj", "C_proj", "dt_proj")
    return [
        *linear("in_proj", "mlp_gate", "mlp_up", *sections),
        *linear("conv1d", "x_conv", "B_conv", "C_conv"),
        *(Link(name, name) for name in ("dt_bias", "A_log", "D")),
        *norm("norm", "norm"),
        *linear("out_proj", "mlp_down", "out_proj", on_inputs=True),
    ]


def mamba1_links() -> list[Link]:
    """The Mamba-1 mixer as state-spaces, BlackMamba and Hugging Face all name it."""
    return [
        *linear("in_proj", "x_proj", "z_proj"),
        *linear("conv1d", "x_conv"),
        Link("x_proj.weight", ("dt_down", "B_proj", "C_proj")),
        Link("dt_proj.weight", "dt_proj"),
        Link("dt_proj.bias", "dt_bias"),
        *(Link(name, name) for name in ("A_log", "D")),
        *linear("out_proj", "out_proj"),
        *(link for n in ("dt", "B", "C") for link in norm(f"{n.lower()}_layernorm", f"{n}_norm")),
    ]


@dataclasses.dataclass(frozen=True)
class _Layout:
    """One weight as a stack of (rows, columns) matrices in their orientation."""

    lead: Shape
    rows: int
    columns: int
    transposed: bool
    tail: Shape

    @classmethod
    def of(cls, spec: WeightSpec, one_expert: bool) -> "_Layout":
        lead = spec.shape[:1] if spec.per_expert and not one_expert else ()
        shape = spec.shape[spec.per_expert :]
        match spec.role:
            case "matrix":
                return cls(lead, spec.fan_out, spec.fan_in, True, (spec.fan_in,))
            case "conv":
                return cls(lead, spec.fan_out, spec.fan_in, True, (1, spec.fan_in))
            case "embedding":
                return cls(lead, shape[0], shape[1], False, shape[1:])
            case "vector":
                extra = shape[len(spec.outputs) :]
                return cls(lead, spec.fan_out, math.prod(extra), False, extra)

    def theirs(self, ours: np.ndarray) -> np.ndarray:
        if self.transposed:
            return ours.reshape(*self.lead, self.columns, self.rows).swapaxes(-1, -2)
        return ours.reshape(*self.lead, self.rows, self.columns)

    def ours(self, theirs: np.ndarray) -> np.ndarray:
        return theirs.swapaxes(-1, -2) if self.transposed else theirs


class NameMap:
    """Links checked against a model: they must cover each of its weights exactly once."""

    def __init__(self, config: ModelConfig, links: Iterable[Link]) -> None:
        self._specs = weight_specs(config)
        self.links: dict[str, Link] = {}
        self._links_of: dict[str, list[Link]] = {name: [] for name in self._specs}
        for link in links:
            if names := tuple(name for name in link.parts if name in self._specs):
                link = self.links[link.key] = dataclasses.replace(link, names=names)
                for name in names:
                    self._links_of[name].append(link)
        for name, weight_links in self._links_of.items():
            if not weight_links:
                raise InputError(f"this format has no place for the weight {name}")
            experts = [link.expert for link in weight_links]
            if experts != [None] and experts != list(range(self._specs[name].shape[0])):
                raise ValueError(f"{name} is linked to the experts {experts}")
        self.shapes: dict[str, Shape] = {key: self._shape(x) for key, x in self.links.items()}
        """Their keys and shapes."""

    def reader(self, tensors: Tensors) -> Read:
        """`read(our name)` over their tensors, which are checked now."""
        tensors.check(self.shapes)

        def read(name: str) -> np.ndarray:
            sections = [self._section(link, name, tensors) for link in self._links_of[name]]
            return _joined([s[None] for s in sections], 0).reshape(self._specs[name].shape)

        def part(name: str, slices: Slices) -> np.ndarray:
            links, shape = self._links_of[name], self._specs[name].shape
            if links[0].expert is None:
                return self._part(links[0], name, tensors, slices)
            experts = [self._section(link, name, tensors) for link in links[slices[0]]]
            return _stacked([expert.reshape(shape[1:])[slices[1:]] for expert in experts])

        return PartReader(read, part)

    def tensors(self, read: Read) -> Tensors:
        """Their tensors, each made when it is read."""
        # The experts of one layer are written in turn, each from the same few stacked weights.
        stacked: dict[str, np.ndarray] = {}

        def ours(name: str, expert: int | None) -> np.ndarray:
            if expert is None:
                return read(name)
            if name not in stacked:
                layer = name.rpartition(".")[0]
                for other in [other for other in stacked if other.rpartition(".")[0] != layer]:
                    del stacked[other]
                stacked[name] = read(name)
            return stacked[name][expert]

        def make(key: str) -> np.ndarray:
            link = self.links[key]
            parts = [
                layout.theirs(ours(name, link.expert))
                for name, layout in self._layouts(link).items()
            ]
            return link.join(parts).reshape(self.shapes[key])

        return Tensors("the model", self.shapes, make)

    def _layouts(self, link: Link) -> dict[str, _Layout]:
        one_expert = link.expert is not None
        return {name: _Layout.of(self._specs[name], one_expert) for name in link.parts}

    def _shape(self, link: Link) -> Shape:
        layouts = list(self._layouts(link).values())
        first = layouts[0]
        if link.on_inputs:
            return (*first.lead, first.rows, sum(layout.columns for layout in layouts))
        return (*first.lead, sum(layout.rows for layout in layouts), *first.tail)

    def _part(self, link: Link, name: str, tensors: Tensors, slices: Slices) -> np.ndarray:
        """A view of their tensor or, if that is interleaved, of a copy of the blocks needed."""
        spec = self._specs[name]
        shape, axis = list(spec.shape), spec.axes.index(spec.outputs[0])
        size, spare = divmod(shape[axis], link.blocks)
        if spare or link.on_inputs:
            return self._section(link, name, tensors).reshape(shape)[slices]
        start, stop, _ = slices[axis].indices(shape[axis])
        first, last = start // size, -(-stop // size)
        shape[axis], own = (last - first) * size, slice(start - first * size, stop - first * size)
        section = self._section(link, name, tensors, slice(first, last)).reshape(shape)
        return section[(*slices[:axis], own, *slices[axis + 1 :])]

    def _section(
        self, link: Link, name: str, tensors: Tensors, blocks: slice = slice(None)
    ) -> np.ndarray:
        """One of our weights, or some of its blocks, from their tensor and in our orientation."""
        array = tensors.read(link.key)
        if array.dtype.name not in DTYPES.values():
            raise InputError(
                f"{tensors.source}: {link.key} has the type {array.dtype}; "
                "use a model that is not quantised"
            )
        layouts = self._layouts(link)
        layout, axis = layouts[name], -1 if link.on_inputs else -2
        sizes = [part.columns if link.on_inputs else part.rows for part in layouts.values()]
        array = array.reshape(*layout.lead, layout.rows if link.on_inputs else sum(sizes), -1)
        edges = np.cumsum(sizes[:-1], dtype=int) // link.blocks
        index = link.parts.index(name)
        wanted = np.split(array, link.blocks, axis)[blocks]
        pieces = [np.split(block, edges, axis)[index] for block in wanted]
        return layout.ours(pieces[0] if len(pieces) == 1 else _joined(pieces, axis))


def _joined(arrays: list[np.ndarray], axis: int) -> np.ndarray:
    """A C-ordered concatenation. Types that differ are widened, so that nothing is rounded."""
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) > 1:
        widest = np.float64 if np.dtype(np.float64) in dtypes else np.float32
        arrays = [array.astype(widest) for array in arrays]
    shape = list(arrays[0].shape)
    shape[axis] = sum(array.shape[axis] for array in arrays)
    joined = np.empty(shape, arrays[0].dtype)
    # NumPy copies its own integers much faster than bfloat16.
    bits = f"u{joined.itemsize}"
    np.concatenate([array.view(bits) for array in arrays], axis, out=joined.view(bits))
    return joined


def _stacked(arrays: list[np.ndarray]) -> np.ndarray:
    """A stack in which column-major matrices stay so, since transposing is the slow part."""
    if arrays[0].ndim == 2 and arrays[0].strides[0] < arrays[0].strides[1]:
        return _joined([array.T[None] for array in arrays], 0).swapaxes(1, 2)
    return _joined([array[None] for array in arrays], 0)


def require_room_for_experts(config: ModelConfig, tensors: Tensors) -> None:
    """Refuse an absurd number of experts before a link is made for each."""
    experts = sum(moe.experts for moe in config.branches(MoEConfig))
    if experts > max(len(tensors.shapes), 2**13):
        raise InputError(
            f"{tensors.source} has {len(tensors.shapes)} tensors, too few for the config's "
            f"{experts} experts; check that the config belongs to these weights"
        )


def without_tied_head(
    tensors: Tensors, embedding: str, head: str, fix: str = "untie them in config.json"
) -> Tensors:
    """The tensors of a tied model, whose one matrix may be stored under either key or both."""
    if head not in tensors.shapes:
        return tensors
    if embedding not in tensors.shapes:
        return tensors.renamed(lambda key: embedding if key == head else key)
    if not np.array_equal(tensors.read(head), tensors.read(embedding)):
        raise InputError(
            f"{tensors.source}: the config ties {head} to {embedding}, but the two differ; {fix}"
        )
    return tensors.renamed(lambda key: None if key == head else key)
