"""The collectives in compiled HLO: their mesh axes, and the bytes that a device sends."""

import dataclasses
import re
from collections.abc import Iterable

import numpy as np

from jaxmodel.config import MeshConfig
from jaxmodel.config.mesh import MESH_AXES
from jaxmodel.plan.hlo import Instruction

_KINDS = re.compile(
    r"(all-gather|all-reduce|reduce-scatter|(?:ragged-)?all-to-all|collective-permute)(?:-start)?"
)


@dataclasses.dataclass(frozen=True)
class Collective:
    """`count` operations of one kind in a step, and the bytes that one device sends in all."""

    kind: str
    axes: tuple[str, ...]
    count: int
    bytes: int


def collectives_of(
    instructions: Iterable[tuple[Instruction, int]], mesh: MeshConfig
) -> list[tuple[Collective, Instruction]]:
    """Every collective that runs, with its instruction."""
    found, chains = [], set()
    for instruction, count in instructions:
        match = _KINDS.fullmatch(instruction.opcode)
        # The compiler repeats a collective in each of the fusions that it overlaps it with.
        chain = instruction.attribute(r'chain_id="([0-9]+)"')
        if match is None or chain in chains:
            continue
        chains |= {chain} - {""}
        # A TPU's reduce-scatter is a fusion of an all-reduce and a slice.
        fused = instruction.computation.startswith("all-reduce-scatter")
        kind = "reduce-scatter" if fused and match[1] == "all-reduce" else match[1]
        groups = _groups(instruction, mesh.devices)
        places = np.unravel_index(groups, [getattr(mesh, axis) for axis in MESH_AXES])
        axes = tuple(a for a, at in zip(MESH_AXES, places, strict=True) if np.ptp(at, axis=1).any())
        sent = _bytes_sent(kind, instruction, groups.shape[1])
        found.append((Collective(kind, axes, count, round(sent * count)), instruction))
    return found


def summed(collectives: Iterable[Collective]) -> list[Collective]:
    """One entry for each kind and set of axes, the largest first."""
    totals: dict[tuple[str, tuple[str, ...]], Collective] = {}
    for one in collectives:
        before = totals.get((one.kind, one.axes), Collective(one.kind, one.axes, 0, 0))
        totals[one.kind, one.axes] = dataclasses.replace(
            one, count=before.count + one.count, bytes=before.bytes + one.bytes
        )
    return sorted(totals.values(), key=lambda one: -one.bytes)


def _bytes_sent(kind: str, instruction: Instruction, peers: int) -> float:
    sizes = [sum(shape.bytes for shape in x.results) for x in instruction.operands]
    away = (peers - 1) / peers
    if kind == "ragged-all-to-all":  # The larger of its two buffers has headroom.
        return min(sizes[:2]) * away
    factors = {"all-gather": peers - 1, "all-reduce": 2 * away, "collective-permute": 1}
    return sum(sizes) * factors.get(kind, away)


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]+", text)]


def _iota(text: str) -> np.ndarray:
    """The device order written as `[4,2]T(1,0)`."""
    shape, _, order = text.partition("T")
    ids = np.arange(np.prod(_numbers(shape))).reshape(_numbers(shape))
    return ids.transpose(_numbers(order)).ravel() if order else ids.ravel()


def _groups(instruction: Instruction, devices: int) -> np.ndarray:
    """The devices that talk to each other, a row for each group. HLO has three spellings."""
    if listed := instruction.attribute(r"(?:replica_groups|source_target_pairs)=\{\{(.*?)\}\}"):
        return np.array([_numbers(group) for group in listed.split("},{")])
    if iota := instruction.attribute(r"replica_groups=(\[\S*[\])])"):
        shape, _, order = iota.partition("<=")
        return _iota(order).reshape(_numbers(shape))
    named = re.search(
        r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((\S*)\))? \{(.*?)\}", instruction.rest
    )
    if named is None:
        return np.arange(devices)[None]
    sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=([0-9]+)", named[1])}
    ids = (_iota(named[2]) if named[2] else np.arange(devices)).reshape(list(sizes.values()))
    inner = [list(sizes).index(name) for name in re.findall(r"'(\w+)'", named[3])]
    ids = np.moveaxis(ids, inner, range(-len(inner), 0))
    return ids.reshape(-1, np.prod(ids.shape[ids.ndim - len(inner) :], dtype=int))
