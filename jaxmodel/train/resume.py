"""Where a run's first state comes from, and the state as the arrays of a checkpoint."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import optax
from jax.sharding import Mesh, SingleDeviceSharding

from jaxmodel.checkpoint.runs import Record, RunFolder
from jaxmodel.checkpoint.runs_arrays import restore, saved_parts
from jaxmodel.checkpoint.storage import accessing
from jaxmodel.config import RunConfig
from jaxmodel.errors import InputError, notice
from jaxmodel.formats.megatron.writer import TRACKER
from jaxmodel.formats.stored import Assets
from jaxmodel.model import Model
from jaxmodel.train.state import TrainState, abstract_state, arrays_of, init_state, slots_of

# These choose a kernel or a place on the mesh, and leave the function as it is.
_SAME_MODEL = ("placement", "implementation", "chunk_size")
_DATA_ORDER = ("train.batch_size", "train.seq_len", "train.seed", "data.split", "data.eod_id")
_OWN_FILES = ("checkpoints", "tokenizer", "metrics.jsonl", "loss.png", "expert_load.png")
# A folder is read as a run once it has a record, which would hide the model in it.
_MODEL_FILES = ("config.json", TRACKER)


@dataclasses.dataclass(frozen=True)
class Origin:
    """The checkpoint that a run goes on from, and which parts of it are wanted."""

    folder: RunFolder
    step: int
    optimizer: bool = True
    rng: bool = True


def record_of(config: RunConfig, fingerprint: str) -> Record:
    slots = slots_of(abstract_state(config).model)
    return Record(config, fingerprint, {k: s.names for k, s in slots.items() if s.stacked})


def require_usable(folder: RunFolder) -> None:
    """Refuse a folder in which a new run would overwrite, or hide, what is not its own."""
    with accessing(folder):
        if folder.path.exists() and not folder.path.is_dir():
            raise InputError(f"{folder} is a file; name a folder")
        if folder.has_record():
            return
        for name in (*_OWN_FILES, *_MODEL_FILES):
            if (folder.path / name).exists():
                raise InputError(
                    f"{folder} holds {name} and is no run folder; name a new folder to save to"
                )


def changes(old: RunConfig, new: RunConfig) -> dict[str, str]:
    """What differs, in words, by the field's dotted name."""
    return {
        name: f"{name} was {before!r} and is now {after!r}"
        for name, before, after in _differences("", old.to_dict(), new.to_dict())
    }


def _differences(name: str, old: Any, new: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        for key in old:
            yield from _differences(f"{name}.{key}".lstrip("."), old[key], new[key])
    elif name.endswith(("layers", "branches")) and old and new and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _differences(f"{name}[{index}]", *pair)
    elif old != new:
        yield name, _short(old), _short(new)


def _short(value: Any) -> Any:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return f"a list of {len(value)}"
    return value.get("kind", "set") if isinstance(value, dict) else value


def require_same_model(folder: RunFolder, config: RunConfig) -> None:
    for name, change in changes(folder.read_record().config, config).items():
        if name.startswith("model.") and not name.endswith(_SAME_MODEL):
            raise InputError(
                f"{folder} holds a run of another model: {change}; "
                "go on with the old config, or name a new folder"
            )


def compare_runs(folder: RunFolder, new: Record, *, in_place: bool) -> None:
    """Say what has changed. In place, refuse what would lose the position in the data."""
    old = folder.read_record()
    found = changes(old.config, new.config)
    reordering = [found.pop(name) for name in _DATA_ORDER if name in found]
    if old.data != new.data:
        reordering.append("the data or its tokenizer has changed")
    if reordering and in_place:
        raise InputError(
            f"cannot resume {folder} where it was in its data: {reordering[0]}; "
            f"undo that, or start a new run from its weights with --init {folder}"
        )
    if reordering or found:
        notice(f"since {folder} was saved, {'; '.join([*reordering, *found.values()])}")


def checkpoint_arrays(state: TrainState, *, optimizer: bool = True) -> dict[str, Any]:
    arrays = {"weights": arrays_of(state.model), "key": state.key}
    return arrays | ({"optimizer": state.optimizer._asdict()} if optimizer else {})


def restore_state(
    origin: Origin, config: RunConfig, mesh: Mesh | None, assets: Assets
) -> TrainState:
    """The state of a checkpoint on this mesh, whatever mesh it was saved from."""
    checkpoint = origin.folder.checkpoint(origin.step)
    has_moments = "optimizer" in saved_parts(checkpoint)
    if origin.optimizer and not has_moments:
        notice(f"{origin.folder} was saved without its optimiser, so Adam's moments start at zero")
    target = checkpoint_arrays(
        abstract_state(config, mesh=mesh), optimizer=origin.optimizer and has_moments
    )
    if mesh is None:
        here = SingleDeviceSharding(jax.local_devices()[0])
        target = jax.tree.map(lambda x: x.update(sharding=here), target)
    arrays = restore(checkpoint, target)
    model = Model._from_source(
        config.model, lambda slot: arrays["weights"][slot.names[0]], mesh, "float32", assets=assets
    )
    moments = optax.ScaleByAdamState(**arrays["optimizer"]) if "optimizer" in arrays else None
    state = init_state(config, model=model, step=origin.step, optimizer=moments)
    return state._replace(key=arrays["key"]) if origin.rng else state
