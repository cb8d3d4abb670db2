"""Reading the `torch` format: one pickle for each tensor, pipeline and expert rank."""

import copy
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxmodel.config import ModelConfig, MoEConfig
from jaxmodel.formats import pickles
from jaxmodel.formats.megatron import experts, names
from jaxmodel.formats.megatron.adam_state import MASTER, Part, is_trained
from jaxmodel.formats.megatron.experts import ExpertLayout, Placement
from jaxmodel.formats.megatron.keys import (
    EMBEDDING,
    FINAL_NORM,
    canonical_key,
    expert_key,
    layer_numbers,
    mtp_blocks,
    renumbered,
    sharded_axis,
)
from jaxmodel.formats.megatron.model import branches_of
from jaxmodel.formats.megatron.rank_optimizer import RankState, rank_state
from jaxmodel.formats.tensors import Shape, Tensors
from jaxmodel.support.errors import InputError, notice, require

RANK_FILE = "model_optim_rng.pt"
_RANK_FOLDER = re.compile(r"mp_rank_([0-9]{2,3})(?:_([0-9]{3,4}))?(?:_([0-9]{3,4}))?")

State = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class _Rank:
    """One file, with a state dict for each virtual stage."""

    path: Path
    chunks: list[State]
    saved: dict[str, Any]

    @classmethod
    def load(cls, path: Path) -> "_Rank":
        saved = pickles.load(path)
        require(isinstance(saved, dict), f"{path} is no Megatron checkpoint: it holds no dict")
        virtual = itertools.takewhile(saved.__contains__, map("model{}".format, itertools.count()))
        chunks = [saved[name] for name in (["model"] if "model" in saved else virtual)]
        require(
            chunks and all(isinstance(chunk, dict) for chunk in chunks),
            f"{path} is no Megatron checkpoint: it has no 'model'",
        )
        return cls(path, [_weights(chunk, path) for chunk in chunks], saved)


def _weights(chunk: dict[Any, Any], path: Path) -> State:
    require(
        "language_model" not in chunk,
        f"{path} is of Megatron's legacy model classes; convert it to mcore first",
    )
    state: State = {}
    for stored, value in chunk.items():
        if (key := canonical_key(str(stored))) is None or value is None:
            continue
        require(
            isinstance(value, np.ndarray), f"{path}: {stored} is not a tensor; restore the file"
        )
        require(key not in state, f"{path} holds {stored} under two spellings; remove one")
        state[key] = value
    return state


def _rank_files(folder: Path) -> dict[tuple[int, ...], Path]:
    """Each file, by the numbers in its folder's name."""
    found = {
        tuple(int(part) for part in match.groups() if part): path / RANK_FILE
        for path in sorted(folder.iterdir())
        if (match := _RANK_FOLDER.fullmatch(path.name))
    }
    require(found, f"{folder} has neither mp_rank_* folders nor a .metadata file")
    return found


def common_state(folder: Path) -> dict[str, Any]:
    """What the first rank saved, such as the arguments and the iteration."""
    return _Rank.load(next(iter(_rank_files(folder).values()))).saved


class RankFiles:
    """The files of one iteration. The parallel sizes follow from the files themselves."""

    def __init__(self, folder: Path) -> None:
        found = {numbers: _Rank.load(path) for numbers, path in _rank_files(folder).items()}
        require(
            len({len(numbers) for numbers in found}) == 1,
            f"{folder} mixes the mp_rank_* folders of two layouts; remove the older ones",
        )
        first = next(iter(found.values()))
        for rank in found.values():
            require(
                str(rank.saved.get("iteration")) == str(first.saved.get("iteration"))
                and len(rank.chunks) == len(first.chunks),
                f"{rank.path} and {first.path} come from different saves; restore them",
            )
        # A lone second number is the expert rank if all ranks have an embedding, else the stage.
        # The stage that has multi-token prediction has an embedding too.
        by_expert = all(
            EMBEDDING in rank.chunks[0]
            and mtp_blocks(rank.chunks[0]) == mtp_blocks(first.chunks[0])
            for rank in found.values()
        )
        ranks = {
            (at[0], 0, at[1]) if len(at) == 2 and by_expert else (*at, 0, 0)[:3]: rank
            for at, rank in found.items()
        }
        self.tp, self.pp, self.ep = (1 + max(axis) for axis in zip(*ranks, strict=True))
        self.source = f"{folder} (tp={self.tp}, pp={self.pp}, ep={self.ep})"
        self.arguments = first.saved.get("args")
        self.optimizer = first.saved.get("optimizer")
        self._ranks = ranks
        self._states = self._join_stages()
        self._compare_embeddings()
        self.keys = list(dict.fromkeys(itertools.chain(*self._states.values())))

    def of_optimizer(self, part: Part) -> Self:
        """The same files, with this part of the optimiser's state in place of each weight."""

        def value(at: tuple[int, ...], chunk: int, key: str, weight: np.ndarray) -> np.ndarray:
            # One expert rank saves the state of the dense weights that they all hold.
            holders = [at] if experts.is_expert(key) else [(*at[:2], ep) for ep in range(self.ep)]
            for holder in holders:
                if state := self._optimizer_states.get(holder, {}).get((chunk, key)):
                    return state.get(part, weight) if part == MASTER else state[part]
            require(not is_trained(key), f"{self._ranks[at].path.parent} has no moments of {key}")
            return weight

        def chunks(at: tuple[int, ...]) -> list[State]:
            return [
                {key: value(at, number, key, weight) for key, weight in chunk.items()}
                for number, chunk in enumerate(self._ranks[at].chunks)
            ]

        other = copy.copy(self)
        other._ranks = {
            at: dataclasses.replace(r, chunks=chunks(at)) for at, r in self._ranks.items()
        }
        other._states = other._join_stages()
        return other

    @functools.cached_property
    def _optimizer_states(self) -> dict[tuple[int, ...], RankState]:
        return {
            at: rank_state(rank.path, rank.saved.get("optimizer"), rank.chunks)
            for at, rank in self._ranks.items()
        }

    def _join_stages(self) -> dict[tuple[int, int], State]:
        """Each (tensor, expert) rank's weights from all stages, with global layer numbers."""
        pairs = sorted({(tp, ep) for tp, _, ep in self._ranks})
        for (tp, ep), pp in itertools.product(pairs, range(self.pp)):
            require((tp, pp, ep) in self._ranks, self._missing_rank(tp, pp, ep))
        for tp in range(self.tp):
            require(any(pair[0] == tp for pair in pairs), self._missing_rank(tp, 0, 0))
        stages = [self._ranks[pairs[0][0], pp, pairs[0][1]] for pp in range(self.pp)]
        order = list(itertools.product(range(len(stages[0].chunks)), range(self.pp)))
        if len(stages[0].chunks) == 2 and f"{FINAL_NORM}weight" in stages[0].chunks[1]:
            order[self.pp :] = reversed(order[self.pp :])  # MindSpeed's dualpipev runs back.
        states: dict[tuple[int, int], State] = {pair: {} for pair in pairs}
        counter = itertools.count()
        for virtual, pp in order:
            ranks = {(tp, ep): self._ranks[tp, pp, ep] for tp, ep in pairs}
            keys = itertools.chain(*(rank.chunks[virtual] for rank in ranks.values()))
            numbers = {local: next(counter) for local in layer_numbers(keys)}
            for pair, rank in ranks.items():
                for key, array in rank.chunks[virtual].items():
                    states[pair].setdefault(renumbered(key, numbers), array)
        return states

    def _compare_embeddings(self) -> None:
        """Training keeps the copy beside multi-token prediction equal, but a converter need not."""
        tp, _, ep = min(self._ranks)
        chunks = (chunk for pp in range(self.pp) for chunk in self._ranks[tp, pp, ep].chunks)
        copies = [chunk[EMBEDDING] for chunk in chunks if EMBEDDING in chunk]
        if not all(np.array_equal(copies[0], other) for other in copies[1:]):
            notice(f"{self.source}: the stages' copies of {EMBEDDING} differ; the first is used")

    def _missing_rank(self, tp: int, pp: int, ep: int) -> str:
        name = rank_folder(tp, pp if self.pp > 1 else None, ep if self.ep > 1 else None)
        return f"{self.source} lacks {name}; copy the folders of all nodes into one place"

    def vocab_size(self) -> int:
        return sum(len(np.atleast_1d(shard)) for shard in self._shards(EMBEDDING))

    def tensors(
        self, config: ModelConfig, placement: Callable[[], Placement]
    ) -> tuple[Tensors, int, int]:
        """The merged tensors, and the shard counts of the dense layers and of the experts."""
        shards = {key: self._shards(key) for key in self.keys if not experts.is_expert(key)}
        expert_shards = 1
        if stored := [key for key in self.keys if experts.is_expert(key)]:
            moe = next(iter(branches_of(config, MoEConfig)), None)
            if moe is None:
                raise InputError(f"{self.source} has {stored[0]}, but the flags have no experts")
            width = moe.latent or config.hidden_size
            layout = self._expert_layout(moe, width, stored, placement)
            shards |= self._expert_shards(moe, width, layout)
            expert_shards = layout.shards_per_expert
        shapes = {key: self._merged_shape(key, parts) for key, parts in shards.items()}
        for key, parts in shards.items():
            if parts[0].shape[:1] == (names.latent_rows(config, key),):
                shards[key], shapes[key] = parts[:1], parts[0].shape

        def read(key: str) -> np.ndarray:
            parts, axis = shards[key], sharded_axis(key)
            return parts[0] if axis is None or len(parts) == 1 else np.concatenate(parts, axis)

        return Tensors(self.source, shapes, read), self.tp, expert_shards

    def _shards(self, key: str) -> list[np.ndarray]:
        """One for each tensor rank. Expert ranks hold copies, so the first is used."""
        shards: dict[int, np.ndarray] = {}
        for (tp, ep), state in self._states.items():
            require(
                key in state,
                f"{self.source} lacks the tensor {key} on tensor rank {tp}, expert rank {ep}; "
                "restore that file",
            )
            shards.setdefault(tp, state[key])
        return list(shards.values())

    def _merged_shape(self, key: str, parts: list[np.ndarray]) -> Shape:
        forms = {(part.shape, part.dtype.name) for part in parts}
        require(
            len(forms) == 1,
            f"{self.source}: the ranks disagree on {key}: {sorted(forms)}; restore their files",
        )
        sharded = sharded_axis(key)
        return tuple(
            n * len(parts) if axis == sharded else n for axis, n in enumerate(parts[0].shape)
        )

    def _expert_layout(
        self, moe: MoEConfig, hidden: int, stored: list[str], placement: Callable[[], Placement]
    ) -> ExpertLayout:
        """Infer the expert tensor-parallel size from how much of the experts one rank holds."""
        prefix = stored[0].partition(".experts.")[0]
        held = max(
            sum(state[key].size for key in stored if key.startswith(prefix) and key in state)
            for state in self._states.values()
        )
        total = moe.experts * moe.expert.width * hidden * (2 + moe.expert.gated)
        etp, remainder = divmod(total, self.ep * held or 1)
        # Only grouped shards look the same in both placements.
        ambiguous = not remainder and etp > 1 and experts.GROUPED.fullmatch(stored[0])
        fits = etp and not remainder and self.tp % etp == 0
        layout = ExpertLayout(
            moe.experts, self.ep, etp, placement() if fits and ambiguous else "cut"
        )
        require(
            fits
            and layout.per_rank * self.ep * etp == moe.experts * layout.shards_per_expert
            and moe.expert.width % layout.shards_per_expert == 0,
            f"{self.source}: {prefix}.experts has {held} values on a rank, which is not a shard of "
            f"{moe.experts} experts of width {moe.expert.width}; check --num-experts, "
            "--moe-ffn-hidden-size and --swiglu, and that no tensor or mp_rank_* folder is missing",
        )
        return layout

    def _expert_shards(
        self, moe: MoEConfig, hidden: int, layout: ExpertLayout
    ) -> dict[str, list[np.ndarray]]:
        present = {(tp % layout.etp, ep) for tp, ep in self._states}
        for tp, ep in itertools.product(range(layout.etp), range(self.ep)):
            require((tp, ep) in present, self._missing_rank(tp, 0, ep))
        slices: dict[str, dict[int, np.ndarray]] = {}
        for pair, state in self._states.items():
            own, shard_index = layout.held_by(*pair)
            for key, array in state.items():
                views = experts.unpacked(key, array, moe, layout, hidden, self.source)
                for prefix, local, matrix, weight in views:
                    require(local < len(own), f"{self.source} has the unexpected tensor {key}")
                    merged_key = expert_key(prefix, own[local], matrix)
                    slices.setdefault(merged_key, {})[shard_index] = weight
        return {key: [parts[i] for i in sorted(parts)] for key, parts in slices.items()}


def rank_folder(tp: int, pp: int | None, ep: int | None) -> str:
    """A pipeline or expert rank is None where that size is 1."""
    return f"mp_rank_{tp:02}" + "".join(f"_{rank:03}" for rank in (pp, ep) if rank is not None)
