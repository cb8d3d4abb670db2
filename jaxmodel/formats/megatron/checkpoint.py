"""Megatron and MindSpeed checkpoints: `torch` and `torch_dist` are read, and `torch` is written."""

import dataclasses
import functools
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np

from jaxmodel.config import AttentionConfig, ModelConfig, MoEConfig
from jaxmodel.formats import pickles
from jaxmodel.formats.adapting import resized
from jaxmodel.formats.assets import read_assets
from jaxmodel.formats.destination import MEGATRON_TRACKER
from jaxmodel.formats.megatron import names, rank_files, rewrites, saved_args, torch_dist
from jaxmodel.formats.megatron.experts import Form, Placement
from jaxmodel.formats.megatron.flags import Flags
from jaxmodel.formats.megatron.keys import (
    EMBEDDING,
    HEAD,
    mtp_blocks,
)
from jaxmodel.formats.megatron.model import branches_of, read_model
from jaxmodel.formats.megatron.rank_files import RankFiles
from jaxmodel.formats.megatron.stacks import MAMBA_SPECS, Trainer, is_gpt_stack, mamba_trainer
from jaxmodel.formats.megatron.torch_dist import METADATA, DistributedFiles
from jaxmodel.formats.megatron.writer import PADDING_ROWS, Layout, write_ranks
from jaxmodel.formats.namemap import Read, without_tied_head
from jaxmodel.formats.stored import StoredModel
from jaxmodel.formats.tensors import Tensors
from jaxmodel.support.errors import InputError, notice, require, suggestion
from jaxmodel.support.files import PathLike, local_path, read_text

_TRAIN_STATE = "train_state.pt"
_CACHED_TENSORS = 3  # A mixer's sections are read in turn from its projection and its conv.

Files = RankFiles | DistributedFiles


@dataclasses.dataclass(frozen=True)
class Progress:
    """How far training had got. A field is None where the checkpoint does not say.

    Attributes:
        samples: The samples consumed.
        planned_samples: The number of samples that its data order was built for.
        batch_size: The global batch.
    """

    step: int
    samples: int | None
    planned_samples: int | None
    batch_size: int | None


def detect(folder: Path) -> bool:
    """Whether this is a trainer's `--save` folder, or one iteration in it."""
    markers = (folder / MEGATRON_TRACKER, folder / METADATA)
    return any(mark.is_file() for mark in markers) or any(folder.glob("mp_rank_*"))


def iteration_folder(folder: Path, step: int) -> Path:
    """The iteration that `--ckpt-step` names."""
    iteration = folder / f"iter_{step:07}"
    require(iteration.is_dir(), f"{folder} has no {iteration.name}; change or remove --ckpt-step")
    return iteration


def progress(folder: PathLike) -> Progress | None:
    """The progress saved in a `--save` folder or one iteration of it. None for a conversion."""
    iteration = _iteration(local_path(folder))
    if iteration.name == "release":
        return None
    reader = torch_dist if (iteration / METADATA).exists() else rank_files
    common = reader.common_state(iteration)
    values = saved_args.as_mapping(common.get("args")) | {"step": common.get("iteration")}
    # Newer trainers count in a file of their own, and do not update the arguments' counts.
    if (iteration / _TRAIN_STATE).exists():
        values |= saved_args.as_mapping(pickles.load(iteration / _TRAIN_STATE))

    def count(key: str) -> int | None:
        value = values.get(key)
        value = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
        require(
            value is None or (isinstance(value, int) and value >= 0),
            f"{iteration}: the saved {key} is not a valid count; restore the checkpoint",
        )
        return value

    step, samples = count("step"), count("consumed_train_samples")
    # Converters call their output iteration 1, with no count of samples or a count of 0.
    if not step or count("release") or samples == 0 or (step == 1 and samples is None):
        return None
    batch_size = count("global_batch_size") or None
    planned = count("train_samples") or (count("train_iters") or 0) * (batch_size or 0)
    return Progress(step, samples, planned or None, batch_size)


class Checkpoint:
    """One iteration's files and the model in them, with the way from their tensors to ours."""

    def __init__(
        self,
        folder: Path,
        files: Files,
        config: ModelConfig,
        *,
        paired: bool,
        placement: Callable[[], Placement],
    ) -> None:
        self.files, self.config = files, config
        self._folder, self._placement = folder, functools.cache(placement)
        self._arguments = saved_args.as_mapping(files.arguments)
        self._weights, tp, expert_shards = files.tensors(config, self._placement)
        mindspeed = names.has_mindspeeds_modules(files.keys)
        self._names = names.name_map(config, names.Naming(paired, mindspeed, tp, expert_shards))

    def tensors(self, files: Files) -> Tensors:
        """The merged tensors of `self.files`, or of a part of their optimiser."""
        if files is self.files:
            return self._weights
        return files.tensors(self.config, self._placement)[0]

    def reader(self, tensors: Tensors) -> Read:
        """Merged tensors under our names. Their values are only rearranged."""
        for attention in branches_of(self.config, AttentionConfig)[:1]:
            if attention.latent:
                tensors = rewrites.joined_up_projections(tensors, attention)
        tensors = rewrites.without_unused_qkv(tensors)
        cached = functools.lru_cache(_CACHED_TENSORS)(tensors.read)
        return self._names.reader(dataclasses.replace(tensors, read=cached))

    def model(self, weights: Tensors | None = None) -> StoredModel:
        """The model with its own weights, or with these."""
        config, tensors = self.config, weights or self._weights
        if config.tied_head and config.mtp and saved_args.has_model_flags(self._arguments):
            # Beside multi-token prediction's copy of the embedding, upstream never reads this one.
            tensors = tensors.renamed(lambda key: None if key == HEAD else key)
        if config.tied_head:  # The last pipeline stage keeps a copy of the embedding.
            fix = "add --untie-embeddings-and-output-weights to --megatron-flags"
            tensors = without_tied_head(tensors, EMBEDDING, HEAD, fix)
        read = self.reader(rewrites.shifted_delta_norms(tensors, config, +1))
        stored = StoredModel(config, read, read_assets(self._folder))
        padding, rows = self._arguments.get(PADDING_ROWS, 0), config.vocab_size
        padded = isinstance(padding, int) and 0 < padding < rows
        return resized(stored, rows - padding) if padded else stored


def read(
    folder: Path,
    *,
    megatron_flags: str | Sequence[str] = (),
    trainer: Trainer | None = None,
    expert_placement: Placement | None = None,
) -> StoredModel:
    """Open a checkpoint of any layout. The options supply what its files do not record.

    Args:
        megatron_flags: The launch script's flags. They add to and override saved arguments.
        trainer: Who trained a Mamba stack, if no `--spec` says so. MindSpeed clamps dt.
        expert_placement: What grouped expert shards hold, if no saved argument says so.
    """
    return open_checkpoint(folder, megatron_flags, trainer, expert_placement).model()


def open_checkpoint(
    folder: Path,
    megatron_flags: str | Sequence[str] = (),
    trainer: Trainer | None = None,
    expert_placement: Placement | None = None,
) -> Checkpoint:
    """See `read`."""
    for name, value, known in (
        ("trainer", trainer, get_args(Trainer)),
        ("expert_placement", expert_placement, get_args(Placement)),
    ):
        if value not in (None, *known):
            raise InputError(f"{name} cannot be {value!r}; {suggestion(str(value), known)}")
    argv = _split_flags(megatron_flags)
    given = Flags(argv)
    iteration = _iteration(folder)
    files = (DistributedFiles if (iteration / METADATA).exists() else RankFiles)(iteration)
    arguments = saved_args.as_mapping(files.arguments)
    rows = files.vocab_size()
    described = saved_args.has_model_flags(arguments)
    problem = (
        "a converter's arguments, which leave the model open" if arguments else "no saved arguments"
    )
    require(
        described or argv,
        f"{folder} holds {problem}; give the launch script's flags with "
        'jaxmodel convert --megatron-flags="..." (megatron_flags= in Python)',
    )
    try:
        if described:
            argv = saved_args.saved_argv(arguments, overridden=given) + argv
        # MindSpeed's fused norm depends on the tp of the checkpoint, not on a new one.
        if files.tp:
            argv += ["--tensor-model-parallel-size", str(files.tp)]
        argv += _spec_flags(Flags(argv), files.keys, trainer)
        flags = Flags(argv + _mtp_flags(Flags(argv), files.keys))
        # How the files were laid out should not tie the model to a placement on a mesh.
        config = read_model(flags, vocab_size=rows).with_branches(MoEConfig, placement="auto")
    except InputError as error:
        raise InputError(f"{folder}: {error}") from None

    mindspeed = names.has_mindspeeds_modules(files.keys)
    config = _with_stored_mtp(config, files.keys, after_norm=flags.mtp_after_norm or not mindspeed)
    placement = functools.partial(_placement, folder, expert_placement, given, arguments)
    return Checkpoint(folder, files, config, paired=is_gpt_stack(flags), placement=placement)


def write(
    stored: StoredModel,
    folder: Path,
    *,
    tp: int = 1,
    pp: int = 1,
    ep: int = 1,
    virtual_stages: int = 1,
    expert_form: Form | None = None,
    tp_extend_ep: bool = False,
    for_trainer: Trainer | None = None,
    mla_mm_split: bool = False,
) -> None:
    """Write the `torch` format for these tensor, pipeline and expert sizes.

    Args:
        expert_form: "sequential", or with `tp_extend_ep` "grouped", by default.
        for_trainer: Whose key names to use. By default it is Megatron, unless the model or the
            layout needs MindSpeed.
        mla_mm_split: Split the up projections of latent attention, as that flag of MindSpeed does.
    """
    layout = Layout(
        tp=tp,
        pp=pp,
        ep=ep,
        virtual_stages=virtual_stages,
        expert_form=expert_form,
        tp_extend_ep=tp_extend_ep,
        for_trainer=for_trainer,
        mla_mm_split=mla_mm_split,
    )
    write_ranks(stored, folder, layout)


def _split_flags(flags: str | Sequence[str]) -> list[str]:
    if not isinstance(flags, str):
        return list(flags)
    try:
        return shlex.split(re.sub(r"\\[\r\n]", " ", flags))
    except ValueError as error:
        raise InputError(f"cannot split --megatron-flags into words: {error}") from None


def _iteration(folder: Path) -> Path:
    """The folder that the tracker file names, or the folder itself if it has none."""
    tracker = folder / MEGATRON_TRACKER
    if not tracker.exists():
        return folder
    text = read_text(tracker).strip()
    require(
        re.fullmatch(r"release|[0-9]{1,12}", text),
        f"{tracker} must hold an iteration number or 'release', not {text[:40]!r}",
    )
    iteration = folder / (text if text == "release" else f"iter_{int(text):07}")
    require(iteration.is_dir(), f"{tracker} names {iteration}, which is missing")
    return iteration


def _spec_flags(flags: Flags, keys: Sequence[str], trainer: Trainer | None) -> list[str]:
    """The `--spec` to add for a Mamba stack."""
    hybrid = any(".mixer." in key for key in keys)
    stated = mamba_trainer(flags) or (flags.hybrid_layer_pattern and "megatron")
    if not hybrid or (stated and trainer in (None, stated)):
        return []
    if trainer is None:
        raise InputError(
            "the files do not say who trained these Mamba layers, and MindSpeed clamps their "
            "step; give jaxmodel convert --trainer megatron or --trainer mindspeed "
            "(trainer= in Python)"
        )
    if stated:
        notice(f"--trainer {trainer} overrides the --spec, which is {stated}'s")
    return ["--spec", *MAMBA_SPECS[trainer]]


def _mtp_flags(flags: Flags, keys: Sequence[str]) -> list[str]:
    """The flag to add for blocks of multi-token prediction that the flags leave out."""
    blocks = mtp_blocks(keys)
    unnamed = blocks and is_gpt_stack(flags) and not flags.mtp_num_layers
    return ["--mtp-num-layers", str(blocks)] if unnamed else []


def _with_stored_mtp(config: ModelConfig, keys: Sequence[str], *, after_norm: bool) -> ModelConfig:
    """The keys show whether there are such blocks, and whose they are, better than any flag."""
    if not config.mtp:
        return config
    if any(key.startswith("mtp.") for key in keys):
        return config.replace(mtp=config.mtp.replace(after_norm=after_norm))
    notice("the checkpoint holds no weights of multi-token prediction, so it opens without them")
    return config.replace(mtp=None)


def _placement(
    folder: Path, option: Placement | None, given: Flags, arguments: Mapping[str, Any]
) -> Placement:
    """The experts' placement: from the option, else the saved arguments, else the flags."""
    claims: dict[str, Placement] = {"--expert-placement": option} if option else {}
    # Megatron itself saves only the second key, and has only the one placement.
    if arguments.keys() & {"moe_tp_extend_ep", "expert_tensor_parallel_size"}:
        extended = arguments.get("moe_tp_extend_ep")
        claims["the saved arguments"] = "tp_extend_ep" if extended else "cut"
    if given.moe_tp_extend_ep or (given.moe_grouped_gemm and given.tensor_model_parallel_size > 1):
        claims["the flags"] = "tp_extend_ep" if given.moe_tp_extend_ep else "cut"
    if claims:
        (source, chosen), *others = claims.items()
        for other, claim in others:
            if claim != chosen:
                notice(f"the experts are read as {chosen} ({source}), not as {claim} ({other})")
        return chosen
    raise InputError(
        f"{folder} has grouped experts, whose shards look the same with and without "
        "--moe-tp-extend-ep; give jaxmodel convert --expert-placement cut or tp_extend_ep "
        "(expert_placement= in Python)"
    )
