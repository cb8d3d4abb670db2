"""Where a run starts (a checkpoint, a model or random weights), and whether it may resume."""

import contextlib
import dataclasses
import hashlib
import json
import os
import warnings
from collections.abc import Callable

from jaxmodel.checkpoint.record import Ancestor, Order, Record
from jaxmodel.checkpoint.runs import FROZEN, RunFolder
from jaxmodel.checkpoint.storage import accessing
from jaxmodel.config import ModelConfig, RunConfig
from jaxmodel.config.compare import differences
from jaxmodel.config.overlay import stated_keys
from jaxmodel.config.weights import weight_shapes, weight_specs
from jaxmodel.data import Data
from jaxmodel.data.blend import parse_blend
from jaxmodel.data.sources import open_data
from jaxmodel.formats.destination import MEGATRON_RUN, MODEL_MARKERS
from jaxmodel.formats.folders import is_run
from jaxmodel.formats.stored import Assets, StoredModel
from jaxmodel.model.groups import group_layers
from jaxmodel.support.errors import InputError, Notice, notice, require
from jaxmodel.support.files import local_path
from jaxmodel.train.changes import format_model_change, model_changes, run_changes
from jaxmodel.train.errors import CannotResume
from jaxmodel.train.initial_model import InitialModel, source_names

_DATA_ORDER_FIELDS = ("train.seq_len", "train.seed", "data.split", "data.eod_id")
# The same flags or keys gave these another value when run folders had version 1.
_REINTERPRETED = ("rope_length", "norm_group_size")
_PHASE_SETTINGS = ("attention.rope.", "rope_length")
_RUN_FILES = ("checkpoints", FROZEN, "tokenizer", "metrics.jsonl", "loss.png", "expert_load.png")
# A folder is read as a run once it has a run.json, which would hide the model in it.


@dataclasses.dataclass(frozen=True)
class StartPoint:
    """Where a run starts. Only configs and tokenizer files have been read, and no weights.

    Attributes:
        order: The data order, with this run's batch size from `step` on.
        folder: When resuming, the run that has the checkpoint of `step`.
        record: That run's `run.json`.
        model: That run's model config, if it is kept in place of the requested one.
        weights: When not resuming, the initial model, if there is one.
    """

    step: int
    order: Order
    assets: Assets = dataclasses.field(default_factory=Assets)
    folder: RunFolder | None = None
    record: Record | None = None
    model: ModelConfig | None = None
    weights: StoredModel | None = None


def find_start_point(
    config: RunConfig,
    out: RunFolder | None,
    load: RunFolder | None,
    initial: InitialModel | None,
    load_step: int | None = None,
) -> StartPoint:
    """The first that exists of: a checkpoint in `out`, one in `load`, and `initial`."""
    if out:
        _require_usable(out)
    if out and (step := _latest_step(out)):
        start_point = _resumed(config, out, step, in_place=True)
        if load and load.path == out.path:
            require(
                load_step in (None, step),
                f"going back to step {load_step} would replace the later checkpoints in {out}; "
                "save to a new folder",
            )
        if load and load.path != out.path and load.has_checkpoint():
            ancestor = start_point.record.ancestor if start_point.record else None
            began = ancestor.step if ancestor else None
            require(
                None in (began, load_step) or began == load_step,
                f"the run in {out} began at step {began}, not at {load_step}; "
                "save the new run in another folder",
            )
            names = source_names(load.name)
            _require_ancestor(start_point, names, lambda: ancestor_of(load, began).digest)
        elif initial and str(out.path) not in initial.names:
            _require_ancestor(start_point, initial.names, initial.digest)
        return start_point
    if out and out.has_record():
        notice(f"the earlier run in {out} left no checkpoint, so this one replaces it")
    if load and (step := load.chosen_step(load_step) if load_step else _latest_step(load)):
        return _resumed(config, load, step, in_place=False)
    if load:
        notice(f"{load} holds no checkpoint to go on from, so the run starts at step 0")
    if initial is None:
        return StartPoint(0, Order.fresh(config))
    weights = initial.open()
    initial.check(weights.config, config.model)
    step, order = initial.progress() or (0, Order.fresh(config))
    order = order.resumed(step, config.train)
    return StartPoint(step, order, weights.assets, weights=weights)


def ancestor_of(run: RunFolder, step: int | None) -> Ancestor:
    """The identity of this run, as recorded by a run that resumes it in another folder."""
    record = run.read_record()
    # Fields at their default are left out, so that adding a field does not change the digest.
    keys = json.dumps(stated_keys(record.config.model), sort_keys=True)
    identity = f"{record.data} {record.order.planned} {keys} {step}"
    digest = hashlib.sha256(identity.encode()).hexdigest()[:32]
    model = record.ancestor.model if record.ancestor else None
    return Ancestor(names=source_names(run.name), digest=digest, model=model, step=step)


def _require_usable(folder: RunFolder) -> None:
    """Refuse a folder in which a new run would overwrite or hide other files."""
    with accessing(folder):
        if folder.path.exists() and not folder.path.is_dir():
            raise InputError(f"{folder} is a file; name a folder")
        if folder.has_record() or not folder.path.exists():
            return
        for name in sorted(child.name for child in folder.path.iterdir()):
            if name in (*_RUN_FILES, *MODEL_MARKERS) or MEGATRON_RUN.fullmatch(name):
                raise InputError(
                    f"{folder} holds {name} and is not a run folder; name a new folder to save to"
                )


def _latest_step(folder: RunFolder) -> int | None:
    if not folder.has_record():
        return None
    folder.require_known_status()
    return folder.latest_step()


def _resumed(config: RunConfig, folder: RunFolder, step: int, *, in_place: bool) -> StartPoint:
    record = folder.read_record()
    old, new = record.config.model, config.model
    order = record.order.resumed(step, config.train)
    start_point = StartPoint(step, order, folder.read_assets(), folder, record)
    _require_same_tuning(folder, record.config, config)
    found = differences(old, new)
    if found and not record.ancestor and all(d.setting.endswith(_REINTERPRETED) for d in found):
        kept = ", ".join(f"{d.setting} = {d.ours}" for d in found)
        notice(f"{folder} keeps the model that it was trained as, with {kept}")
        return dataclasses.replace(start_point, model=old)
    if found and all(d.setting.startswith(_PHASE_SETTINGS) for d in found):
        require(
            not in_place,
            f"cannot resume {folder}: {format_model_change(found[0])}; undo that, or go on with "
            f"it in another folder, with --from {folder} (--load in a launch script)",
        )
        found = []
    causes = list(map(format_model_change, found))
    regrouped = group_layers(old.stack) != group_layers(new.stack)
    if regrouped or weight_shapes(old) != weight_shapes(new):
        causes += model_changes(old, new)
    if causes:
        raise CannotResume(folder, f"it is a run of another model: {causes[0]}")
    return start_point


def _require_same_tuning(folder: RunFolder, old: RunConfig, new: RunConfig) -> None:
    specs = weight_specs(old.model)
    if old.tuning.apply(specs) != new.tuning.apply(specs):
        changes = run_changes(old, new)
        cause = next(changes[k] for k in changes if k.startswith(("lora", "train.freeze")))
        raise CannotResume(folder, f"it trains other weights: {cause}")


def _require_ancestor(
    start_point: StartPoint, names: tuple[str, ...], digest: Callable[[], str]
) -> None:
    """On resuming, refuse an `init` or `load` other than the one that the run started from."""
    assert start_point.record
    ancestor, name = start_point.record.ancestor, names[0] if names else "the initial model"
    if ancestor is None:
        notice(f"{start_point.folder} goes on from its checkpoint, so {name} is not read")
    elif set(names) & set(ancestor.names):
        if not _has_changed(names[-1], start_point.record.started.timestamp(), ancestor, digest):
            return
        if not is_run(name):  # A source run may train on, which must not block runs begun from it.
            raise InputError(
                f"{name} is no longer the model that the run in {start_point.folder} started from; "
                f"save the new run in another folder, or leave out {name} to go on with this one"
            )
        notice(
            f"{name} has changed, and is not read: {start_point.folder} goes on from its checkpoint"
        )
    elif not ancestor.digest or ancestor.digest != digest():
        first = next(iter(ancestor.names), "another model" if ancestor.digest else "random weights")
        raise InputError(
            f"{start_point.folder} holds a run that started from {first}, not from {name}; "
            f"save the new run in another folder, or leave out {name} to go on with this one"
        )


def _has_changed(path: str, since: float, ancestor: Ancestor, digest: Callable[[], str]) -> bool:
    """Weights are read only if the folder was modified. A missing model counts as unchanged."""
    with contextlib.suppress(OSError, InputError):
        entries = [path, *(os.path.join(path, name) for name in os.listdir(path))]
        if any(os.stat(entry).st_ctime >= since for entry in entries):
            return digest() != ancestor.digest
    return False


def check_loss(start_point: StartPoint, loss: str | None, *, in_place: bool) -> None:
    """`loss` names the user's own, if one is given. Leaving it out must not change a run."""
    if not start_point.record:
        return
    before, now = (name or "jaxmodel.loss" for name in (start_point.record.loss, loss))
    if before != now:
        require(
            loss or not in_place,
            f"cannot resume {start_point.folder}: it was trained with loss={before}; give "
            "train.run that again, or loss=jaxmodel.loss to change over",
        )
        notice(f"since {start_point.folder} was saved, the loss was {before} and is now {now}")


def reorders_data(old: Record, config: RunConfig, fingerprint: str) -> bool:
    changed = run_changes(old.config, config).keys() & set(_DATA_ORDER_FIELDS)
    return bool(changed) or old.data != fingerprint


def compare_runs(start_point: StartPoint, config: RunConfig, data: Data, *, in_place: bool) -> None:
    """Report changes since the checkpoint. In the same folder, refuse any that reorder the data."""
    old, folder = start_point.record, start_point.folder
    if old is None:
        return
    found = run_changes(old.config, config)
    reordering = [found.pop(name) for name in _DATA_ORDER_FIELDS if name in found]
    if old.data != data.fingerprint:
        if old.model_v1 and (corrections := _corrections(old, config, data)):
            reordering = [change for change in reordering if not change.startswith("data.")]
            notice(
                f"{folder} keeps its weights, moments and step, and goes on with corrected data: "
                + "; ".join(corrections)
                + ". So a change of your own to the data would go unnoticed this once"
            )
        else:
            reordering.append("the data or its tokenizer has changed")
    adam = config.optimizer
    if old.model_v1 and adam.decay == "inverse_sqrt" and adam.warmup_steps < 1:
        notice(
            f"{folder} goes on at Megatron's inverse square root rate, which is lower than the one "
            "it had; a warm-up of one step keeps that"
        )
    if reordering and in_place:
        raise CannotResume(
            folder, f"{reordering[0]}, so its place in the data would be lost", phase=True
        )
    if changes := [
        *reordering,
        *model_changes(old.model_v1 or old.config.model, config.model),
        *found.values(),
    ]:
        sample = start_point.order.consumed(start_point.step)
        place = f", so it goes on at sample {sample} of another order" if reordering else ""
        notice(f"since {folder} was saved, {'; '.join(changes)}{place}")


def _corrections(old: Record, config: RunConfig, data: Data) -> tuple[str, ...]:
    """The fixes to data loading that explain why a version 1 run now gets other samples."""
    before = old.config.data
    if before == config.data:
        return data.corrections
    names = [*parse_blend(before.paths)[0], *parse_blend(before.valid_paths)[0]]
    if not all(local_path(name).exists() or local_path(f"{name}.idx").exists() for name in names):
        return ()
    try:
        with warnings.catch_warnings(action="ignore", category=Notice):
            open_data(before, data.assets, config.model.vocab_size, validate=False, cache_dir=None)
    except InputError as error:
        return (f"its earlier data is refused now ({error})",)
    return ()
