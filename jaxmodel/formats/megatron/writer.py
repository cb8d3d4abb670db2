"""Writing the `torch` format at a chosen layout."""

import itertools
import re
import shlex
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxmodel.config import (
    AttentionConfig,
    DeltaConfig,
    Mamba2Config,
    MLPConfig,
    ModelConfig,
    MoEConfig,
)
from jaxmodel.config.base import Config
from jaxmodel.config.fields import Size
from jaxmodel.formats import pickles
from jaxmodel.formats.adapting import adapted, resized
from jaxmodel.formats.assets import write_assets
from jaxmodel.formats.destination import MEGATRON_TRACKER
from jaxmodel.formats.megatron import experts, names, rewrites, saved_args
from jaxmodel.formats.megatron.experts import ExpertLayout, Form, Placement
from jaxmodel.formats.megatron.export import as_written, needs_later_release, to_flags
from jaxmodel.formats.megatron.export_attention import FlagValues
from jaxmodel.formats.megatron.keys import (
    EMBEDDING,
    EXPERT,
    FINAL_NORM,
    FUSED_NORMS,
    HEAD,
    LATER_NAMES,
    LAYER,
    expert_key,
    renumbered,
    sharded_axis,
)
from jaxmodel.formats.megatron.model import branches_of
from jaxmodel.formats.megatron.rank_files import RANK_FILE, rank_folder
from jaxmodel.formats.megatron.stacks import Trainer
from jaxmodel.formats.stored import StoredModel
from jaxmodel.formats.tensors import Tensors
from jaxmodel.support.errors import notice, require
from jaxmodel.support.progress import track

PADDING_ROWS = "jaxmodel_padding_rows"
"""The saved argument that counts the rows which the writer added to the vocabulary."""

_LINEAR = re.compile(r"(.+\.(?:linear_\w+|\w+_proj\w*))\.weight[0-9]*")
_IN_LAYER = re.compile(
    r"(decoder\.layers\.[0-9]+\.|mtp\.layers\.[0-9]+\.transformer_layer\.(?:layers\.[0-9]+\.)?)(.+)"
)

RankPair = tuple[int, int]
"""A tensor rank and an expert rank."""


class Layout(Config):
    """The options of `checkpoint.write`."""

    tp: Size
    pp: Size
    ep: Size
    virtual_stages: Size
    expert_form: Form | None
    tp_extend_ep: bool
    for_trainer: Trainer | None
    mla_mm_split: bool

    @property
    def placement(self) -> Placement:
        return "tp_extend_ep" if self.tp_extend_ep else "cut"

    @property
    def form(self) -> Form:
        return self.expert_form or ("grouped" if self.tp_extend_ep else "sequential")

    @property
    def trainer(self) -> Trainer | None:
        return "mindspeed" if self.tp_extend_ep or self.mla_mm_split else self.for_trainer

    def _validate(self) -> None:
        require(
            not self.mla_mm_split or self.for_trainer != "megatron", "mla_mm_split is MindSpeed's"
        )
        require(self.virtual_stages == 1 or self.pp > 1, "virtual_stages needs a pp above 1")
        require(
            not self.tp_extend_ep or (self.form == "grouped" and self.for_trainer != "megatron"),
            "tp_extend_ep is MindSpeed's, and needs the grouped expert form",
        )


def write_ranks(stored: StoredModel, folder: Path, layout: Layout) -> None:
    pickles.import_torch()
    padding = -stored.config.vocab_size % layout.tp
    stored = resized(stored, stored.config.vocab_size + padding)
    if (target := as_written(stored.config)) != stored.config:
        stored = adapted(stored, target)
    values, trainer = to_flags(stored.config, layout.trainer)
    _check(stored.config, layout, values["num_layers"])
    _check_mixers(stored.config, layout, trainer)
    _check_norm_groups(values, layout.tp, trainer)
    values |= _layout_values(layout, values["num_layers"])
    argv = saved_args.as_argv(values)
    arguments = saved_args.namespace(
        argv,
        padded_vocab_size=stored.config.vocab_size,
        add_position_embedding=True,
        **{PADDING_ROWS: padding},
    )
    writer = _Writer(stored, layout, values, trainer)
    common = {"args": arguments, "checkpoint_version": 3.0, "iteration": 0}
    for stage in range(layout.pp):
        writer.write_stage(stage, folder / "release", common)
    (folder / MEGATRON_TRACKER).write_text("release")
    (folder / "flags.txt").write_text(shlex.join(argv).replace(" --", "\n--") + "\n")
    write_assets(stored.assets, folder)


def _check(config: ModelConfig, layout: Layout, layers: int) -> None:
    tp = layout.tp
    divisions = [("pp x virtual_stages", layout.pp * layout.virtual_stages, layers, "layers")]
    divisions += [
        ("tp", tp, b.kv_heads, "key/value heads") for b in branches_of(config, AttentionConfig)
    ]
    divisions += [("tp", tp, b.width, "MLP channels") for b in branches_of(config, MLPConfig)]
    for mixer in branches_of(config, Mamba2Config):
        divisions += [
            ("tp", tp, mixer.groups, "Mamba groups"),
            ("tp", tp, mixer.d_mlp, "MLP channels"),
        ]
    if config.mtp:
        divisions.append(("tp", tp, config.hidden_size, "channels of the hidden state"))
    moes = branches_of(config, MoEConfig)
    require(
        moes or (layout.ep == 1 and not layout.expert_form and not layout.tp_extend_ep),
        "the model has no experts; leave out ep, expert_form and tp_extend_ep",
    )
    for moe in moes:
        divisions.append(("tp", tp, moe.shared.width if moe.shared else 0, "shared channels"))
        if layout.tp_extend_ep:
            require(not moe.router.capacity_factor, "tp_extend_ep allows no capacity_factor")
            divisions.append(("tp x ep", tp * layout.ep, moe.experts, "experts"))
        else:
            divisions += [("ep", layout.ep, moe.experts, "experts")]
            divisions += [("tp", tp, moe.expert.width, "channels of an expert")]
    _require_divisions(divisions)


def _check_mixers(config: ModelConfig, layout: Layout, trainer: Trainer) -> None:
    latents = [b.latent for b in branches_of(config, AttentionConfig) if b.latent]
    deltas = branches_of(config, DeltaConfig)
    require(
        latents or not layout.mla_mm_split,
        "the model has no latent attention; leave out mla_mm_split",
    )
    if trainer == "mindspeed":
        require(
            layout.tp == 1 or not (deltas or any(not latent.q_rank for latent in latents)),
            "MindSpeed runs the delta rule, and latent attention without q_rank, only at tp = 1; "
            "give that, or --for-trainer megatron (for_trainer= in Python)",
        )
        return
    sizes = [(delta.key_heads, "key heads of the delta rule") for delta in deltas]
    for latent in latents:
        sizes.append((latent.q_rank or 0, "channels of the queries' latent"))
        sizes.append((latent.kv_rank + latent.rope_dim, "channels of the latent and shared key"))
    _require_divisions([("tp", layout.tp, *size) for size in sizes])


def _require_divisions(divisions: list[tuple[str, int, int, str]]) -> None:
    for name, parts, size, what in divisions:
        require(
            size % parts == 0,
            f"{name} = {parts} does not divide the {size} {what}; choose a size that does",
        )


def _check_norm_groups(values: FlagValues, tp: int, trainer: Trainer) -> None:
    if values.get("use_fused_rmsnorm"):
        groups = values["tensor_model_parallel_size"]
        require(
            tp == groups,
            f"Mamba's gated norm has {groups} groups (mamba2.norm_group_size), which MindSpeed "
            f"computes only at tp = {groups}; give --tp {groups} (tp= in Python)",
        )
    elif trainer == "mindspeed" and values.get("mamba_num_groups", tp) > tp:
        notice(
            "run this without --use-fused-rmsnorm, with which MindSpeed would normalise the "
            f"{values['mamba_num_groups'] // tp} Mamba groups of a rank together"
        )


def _layout_values(layout: Layout, layers: int) -> FlagValues:
    chunk = layers // (layout.pp * layout.virtual_stages)
    return {
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "expert_model_parallel_size": layout.ep,
        "num_layers_per_virtual_pipeline_stage": chunk if layout.virtual_stages > 1 else None,
        "sequence_parallel": layout.tp > 1,
        "moe_grouped_gemm": layout.form != "sequential",
        "mla_mm_split": layout.mla_mm_split,
        "moe_tp_extend_ep": layout.tp_extend_ep,
        "moe_permutation_async_comm": layout.tp_extend_ep,
        "moe_token_dispatcher_type": "alltoall_seq" if layout.tp_extend_ep else None,
    }


class _Writer:
    """Splits the merged tensors into rank files, one pipeline stage at a time."""

    def __init__(
        self, stored: StoredModel, layout: Layout, values: FlagValues, trainer: Trainer
    ) -> None:
        config = stored.config
        self.layout, self.trainer, self.tied = layout, trainer, config.tied_head
        self.config, self.later_release = config, needs_later_release(values)
        self.pattern = values.get("hybrid_override_pattern", "")
        self.chunks = layout.pp * layout.virtual_stages
        self.layers_per_chunk = values["num_layers"] // self.chunks
        self.pairs = list(itertools.product(range(layout.tp), range(layout.ep)))
        count = values.get("num_experts", 0)
        self.experts = ExpertLayout(count, layout.ep, layout.tp, layout.placement)
        naming = names.Naming(
            not self.pattern, trainer == "mindspeed", layout.tp, self.experts.shards_per_expert
        )
        merged = names.name_map(config, naming).tensors(stored.read)
        if layout.mla_mm_split:
            merged = rewrites.split_up_projections(merged, config.branch(AttentionConfig))
        self.merged: Tensors = rewrites.shifted_delta_norms(merged, config, -1)

    def write_stage(self, stage: int, folder: Path, common: dict[str, Any]) -> None:
        """`torch.save` needs a rank's tensors at once, so they are buffered in a mapped file."""
        layout = self.layout
        with tempfile.TemporaryFile(dir=folder.parent) as scratch:
            buffered: dict[RankPair, dict[str, dict[str, Callable[[np.ndarray], np.ndarray]]]] = {
                pair: {} for pair in self.pairs
            }
            for virtual in range(layout.virtual_stages):
                model = f"model{virtual}" if layout.virtual_stages > 1 else "model"
                for key, array, pairs in self._shards(virtual * layout.pp + stage):
                    view = _spool(scratch, array)
                    for pair in pairs:
                        buffered[pair].setdefault(model, {})[key] = view
            scratch.flush()
            for (tp, ep), models in buffered.items():
                mapped = np.asarray(np.memmap(scratch, np.uint8, "c"))
                states = {
                    model: _with_extra_state({key: view(mapped) for key, view in views.items()})
                    for model, views in models.items()
                }
                name = rank_folder(
                    tp, stage if layout.pp > 1 else None, ep if layout.ep > 1 else None
                )
                (folder / name).mkdir(parents=True)
                pickles.save(common | states, folder / name / RANK_FILE)

    def _shards(self, chunk: int) -> Iterator[tuple[str, np.ndarray, list[RankPair]]]:
        """Each stored tensor of one model chunk, with the ranks that hold it."""
        first = chunk * self.layers_per_chunk
        numbers = {first + local: local for local in range(self.layers_per_chunk)}
        keys = {key: key for key in self.merged.shapes if self._chunk_of(key) == chunk}
        if self.tied and chunk == self.chunks - 1 and self.layout.pp > 1:
            keys[HEAD] = EMBEDDING
        if self.config.mtp and chunk == self.chunks - 1:
            keys |= {key: key for key in self.merged.shapes if key.startswith("embedding.")}
        for key, source in track(keys.items(), f"layers from {first}"):
            local = renumbered(key, numbers)
            if expert := EXPERT.fullmatch(key):
                if key == expert_key(expert[1], 0, 1):
                    prefix = self._in_release(renumbered(expert[1], numbers))
                    yield from self._expert_shards(expert[1], prefix)
                continue
            array, axis = self.merged.read(source), sharded_axis(key)
            if axis is None or (
                self.trainer == "mindspeed" and names.latent_rows(self.config, key)
            ):
                yield self._trainer_key(local, key), array, self.pairs
                continue
            for tp, shard in enumerate(np.split(array, self.layout.tp, axis)):
                pairs = [(tp, ep) for ep in range(self.layout.ep)]
                yield self._trainer_key(local, key), shard, pairs

    def _chunk_of(self, key: str) -> int:
        if layer := LAYER.fullmatch(key):
            return int(layer[1]) // self.layers_per_chunk
        return 0 if key.startswith("embedding.") else self.chunks - 1

    def _expert_shards(
        self, prefix: str, local: str
    ) -> Iterator[tuple[str, np.ndarray, list[RankPair]]]:
        for pair, matrix in itertools.product(self.pairs, (1, 2)):
            own, shard_index = self.experts.held_by(*pair)
            merged_weights = (self.merged.read(expert_key(prefix, e, matrix)) for e in own)
            weights = [
                np.split(w, self.experts.shards_per_expert, matrix - 1)[shard_index]
                for w in merged_weights
            ]
            for key, array in experts.packed(local, matrix, weights, self.layout.form).items():
                yield key, array, [pair]

    def _trainer_key(self, local: str, key: str) -> str:
        """The name that this trainer uses for a key."""
        if key.startswith(FINAL_NORM):
            if self.pattern:
                return key.replace("final_layernorm", "final_norm")
            moved = self.config.mtp and self.trainer == "mindspeed"
            return key.removeprefix("decoder.") if moved else key
        layer = _IN_LAYER.fullmatch(key)
        if layer is None or self.trainer == "mindspeed":
            return local
        prefix, name = layer.groups()
        for norm, linear in FUSED_NORMS:
            if name.startswith(norm) and f"{prefix}{linear}weight" in self.merged.shapes:
                local = f"{local.removesuffix(name)}{linear}layer_norm_{name.removeprefix(norm)}"
        return self._in_release(local)

    def _in_release(self, key: str) -> str:
        """A model that only Megatron's later releases can run gets their names."""
        if self.later_release and self.trainer == "megatron":
            for usual, later in LATER_NAMES.items():
                key = key.replace(usual, later)
        return key


def _spool(scratch: IO[bytes], array: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Append an array to the file. Returns a function that views it in the mapped file."""
    start, size, dtype, shape = scratch.tell(), array.nbytes, array.dtype, array.shape
    scratch.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    scratch.write(bytes(-size % 8))
    return lambda mapped: mapped[start : start + size].view(dtype).reshape(shape)


def _with_extra_state(state: dict[str, Any]) -> dict[str, Any]:
    """A strict `load_state_dict` needs this key from every linear module."""
    modules = [match[1] for key in state if (match := _LINEAR.fullmatch(key))]
    return state | {f"{module}._extra_state": None for module in modules}
