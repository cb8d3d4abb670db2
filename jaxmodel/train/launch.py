"""`train.run`: check the input, lock the folder, build or restore the state, and train."""

import contextlib
import dataclasses
import datetime
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax
from etils import epath
from flax import nnx
from jax.sharding import Mesh

from jaxmodel.checkpoint.frozen import FrozenWeights
from jaxmodel.checkpoint.record import Ancestor, Base, Record
from jaxmodel.checkpoint.runs import RunFolder
from jaxmodel.checkpoint.storage import storage_path
from jaxmodel.config import RunConfig
from jaxmodel.formats.run_paths import is_run
from jaxmodel.formats.stored import Assets, StoredModel
from jaxmodel.model import Model
from jaxmodel.model.weights import to_stored
from jaxmodel.ops.rankings import following
from jaxmodel.sharding.mesh import can_reload_programs, target_platform
from jaxmodel.support.errors import import_extra, notice, require, require_type
from jaxmodel.support.files import PathLike
from jaxmodel.train import checks, metrics, multihost, resume
from jaxmodel.train.course import prepare, trained_share
from jaxmodel.train.initial_model import InitialModel, source_names
from jaxmodel.train.kernels import settle_kernels
from jaxmodel.train.loop import Loop
from jaxmodel.train.objective import Loss, as_objective, loss_name
from jaxmodel.train.optimizer_state import as_transformation
from jaxmodel.train.run_writer import NOT_SHARED, RunWriter, compilation_cache_in
from jaxmodel.train.start_point import (
    StartPoint,
    ancestor_of,
    check_loss,
    find_start_point,
)
from jaxmodel.train.state import TrainState, init_state, model_options


def run(
    config: RunConfig,
    out: PathLike | None,
    *,
    init: PathLike | Model | StoredModel | InitialModel | None = None,
    optimizer: optax.GradientTransformation | None = None,
    loss: Loss | None = None,
    load: PathLike | None = None,
    load_step: int | None = None,
    phase: bool = False,
    base: PathLike | None = None,
    load_optimizer: bool = True,
    load_rng: bool = True,
    save_optimizer: bool = True,
    tensorboard: PathLike | None = None,
    wandb: Mapping[str, Any] | None = None,
    log_every: int | None = None,
    profile: tuple[int, int] | None = None,
    check_finite: bool = True,
    cache_dir: PathLike | None = None,
    samples: int | None = None,
    keep_compiled: bool = False,
    on_step: Callable[[metrics.StepRecord], None] | None = None,
) -> TrainState:
    """Train to `config.train.steps` on `config.mesh`, and return the last state.

    A run starts from the first of these that exists: the newest complete checkpoint in `out`, the
    newest in `load`, the weights of `init`, and random weights. SIGTERM, SIGHUP and Ctrl-C take
    effect after a checkpoint. With several processes, each makes the same call.

    Args:
        out: The run folder, local or `gs://`. With None, nothing is saved.
        init: A model, or any that loads, a run folder too. Its weights and tokenizer are used. A
            setting that changes its function must not be left at its default in `config.model`.
        optimizer: Takes the place of `config.optimizer`; see `make_train_step`. Its state is saved.
        loss: Takes the place of `jaxmodel.loss`, and its scalar metrics are logged. Validation
            still measures the cross-entropy.
        load: Another run folder to resume from, at its step. It is only read, and the config may
            differ from its own in the rotary settings.
        load_step: A checkpoint of `load` other than the newest.
        phase: The run is a new phase of `load`, as with `--from`: other data is read from its
            beginning. By default it goes on at the same sample number, as in Megatron.
        base: Where the base model of a run with frozen weights has moved to.
        load_optimizer: False starts Adam's moments at zero when a checkpoint is restored.
        load_rng: False takes the random state from the config's seed.
        save_optimizer: False leaves out the moments, so a checkpoint cannot resume exactly.
        tensorboard: Where events go; `out/tensorboard` by default.
        wandb: Logs to Weights & Biases, with these arguments of `wandb.init`.
        log_every: Steps between printed lines. The files get every step.
        profile: The first and last step of a trace, written beside the events.
        check_finite: False trains on through a non-finite loss.
        cache_dir: Where tokenized text and large orders are kept.
        samples: End once this many are consumed, whatever the batch size was before. The schedule
            then counts samples too, in batches of the config's size.
        keep_compiled: Keep compiled programs in `out`, as a compilation cache for all hosts.
        on_step: Called with each step's line of `metrics.jsonl` as a dict, on every process.

    Raises:
        InputError: For bad input, before anything is compiled or overwritten.
        TrainingError: For a non-finite loss or a failed save. Earlier checkpoints are intact.
    """
    require_type(config, RunConfig, "run takes a RunConfig")
    init = to_stored(init) if isinstance(init, Model) else init
    initial = init if init is None or isinstance(init, InitialModel) else InitialModel.of(init)
    with contextlib.ExitStack() as stack, multihost.translate_peer_errors():
        stack.enter_context(jax.set_mesh(None))  # The config gives the mesh, whatever the caller's.
        checks.check_hosts()
        optimizer = None if optimizer is None else as_transformation(optimizer)
        as_objective(loss)
        with multihost.shared_errors():
            mesh = checks.checked_mesh(config)
            folder = None if out is None else RunFolder(out)
            events = _events_folder(folder, tensorboard)
            checks.check_options(profile, log_every, wandb, has_events=events is not None)
            require(load or not load_step, "load_step needs load, the run to go on from")
            point = find_start_point(
                config, folder, None if load is None else RunFolder(load), initial, load_step
            )
            has_base = point.record and point.record.needs_base
            require(base is None or has_base, "there is no run on a base model; leave out the base")
        require(len(set(multihost.all_gather(point.step))) == 1, NOT_SHARED)
        start, started = point.step, _start_time(point)
        in_place = folder is not None and point.folder is folder

        with multihost.shared_errors():
            course, data = prepare(
                config,
                point,
                in_place=in_place,
                phase=phase,
                samples=samples,
                cache_dir=cache_dir,
                started=started,
                outputs=(out, tensorboard),
            )
            config = course.config
            checks.check_profile(config, profile)
            if load_optimizer:
                resume.require_same_optimizer(point, config, optimizer)
            check_loss(point, loss_name(loss), in_place=in_place)
            saved = resume.optimizer_part(optimizer) if save_optimizer else None
            writer = RunWriter(stack, folder, events, wandb, optimizer=saved)
            writer.require_unchanged(start if in_place else None)
        multihost.require_same(data.fingerprint, "data")
        recorded = point.record.kernels if point.record else None
        if start < course.last and (kernels := settle_kernels(config, mesh, recorded)):
            stack.enter_context(following(kernels))
            recorded = kernels.to_dict()

        if point.folder:
            # The initial model may be named at a new place, since its weights are checked.
            moved = initial.names if initial and not any(map(is_run, initial.names)) else ()
            moved = moved if base is None else source_names(base)
            parts = {"own": optimizer, "optimizer": load_optimizer, "rng": load_rng}
            state, ancestor, frozen = _restored(config, mesh, point, moved, data.assets, parts)
            if ancestor and not in_place:
                ancestor = ancestor_of(point.folder, start)
        else:
            state, ancestor, frozen = _new_state(
                config, mesh, point, initial, data.assets, optimizer
            )
        source = point.folder or initial
        if start == course.last:
            length = "epochs" if config.train.epochs else "steps"
            multihost.say_once(
                f"{source} is at step {start} already; raise the {length} to train on"
            )
            return state

        stacks = resume.stacks_of(state.model)
        record = Record(
            config,
            data.fingerprint,
            stacks,
            course.order,
            started,
            ancestor,
            course.schedule_batch,
            kernels=recorded,
            base=frozen,
            loss=loss_name(loss),
        )
        signals = stack.enter_context(multihost.StopSignals(mesh))
        with writer.writing(record, data.assets, start if in_place else start - 1):
            if frozen and not in_place:
                writer.save_frozen(resume.own_frozen_arrays(state.model, frozen), stacks)
            if mesh and not can_reload_programs(target_platform(mesh), mesh.size):
                stack.enter_context(compilation_cache_in(None))
            elif folder and keep_compiled:
                stack.enter_context(compilation_cache_in(folder.path / "compiled"))
            place = f", from step {start} of {source}, at sample {course.order.consumed(start)}"
            multihost.say_once(
                f"training {trained_share(config)} parameters on {config.mesh}"
                + place * bool(start)
            )
            with metrics.display(start, course.last, log_every) as show:
                loop = Loop(
                    course,
                    data,
                    signals=signals,
                    callbacks=[writer.log, show],
                    on_step=on_step,
                    save=writer.save,
                    check_finite=check_finite,
                    profile=profile and (*profile, os.fspath(events or "")),
                    optimizer=optimizer,
                    loss=loss,
                )
                state, signal = loop.run(state, baseline=not in_place)
        if folder:
            multihost.say_once(f"saved step {int(state.step)} in {folder}")
    if signal := signal or signals.received:
        multihost.exit_for_signal(signal)
    return state


def _events_folder(folder: RunFolder | None, tensorboard: PathLike | None) -> epath.Path | None:
    if tensorboard is None:
        return folder.path / "tensorboard" if folder else None
    import_extra("tensorboard.summary", "plot", "TensorBoard")
    return storage_path(tensorboard)


def _start_time(start_point: StartPoint) -> datetime.datetime:
    """When the run first began, by process 0's clock: chat templates may print the date."""
    started = start_point.record.started if start_point.record else datetime.datetime.now()
    return datetime.datetime.fromisoformat(
        multihost.all_gather_text(started.isoformat("T", "seconds"))[0]
    )


def _restored(
    config: RunConfig,
    mesh: Mesh | None,
    point: StartPoint,
    moved: tuple[str, ...],
    assets: Assets,
    parts: dict[str, Any],
) -> tuple[TrainState, Ancestor | None, Base | None]:
    assert point.folder
    assert point.record
    frozen, base = None, point.record.base
    if base:
        frozen = FrozenWeights(point.folder, point.record, moved)
        base = dataclasses.replace(base, names=frozen.names)
    state = resume.restore_state(
        point.folder, point.step, config, mesh, assets, frozen=frozen, **parts
    )
    return state, point.record.ancestor, base


def _new_state(
    config: RunConfig,
    mesh: Mesh | None,
    point: StartPoint,
    initial: InitialModel | None,
    assets: Assets,
    own: optax.GradientTransformation | None,
) -> tuple[TrainState, Ancestor | None, Base | None]:
    moments: Any = own
    if initial and point.weights:
        with multihost.shared_errors():
            model, ancestor, base = initial.load(point.weights, config, mesh)
            if (stored := initial.moments()) and own:
                notice(f"the moments in {initial} are not read, since optimizer= starts afresh")
            elif stored:
                moments = resume.read_moments(stored, config, model)
        multihost.require_same(ancestor.digest, f"weights in {initial}")
    else:
        if config.lora:
            notice("there is no initial model, so the adapters train on random frozen weights")
        rngs = nnx.Rngs(config.train.seed)
        model = Model(config.model, rngs=rngs, mesh=mesh, **model_options(config))
        ancestor, base = Ancestor(), Base()
    model.assets = assets
    state = init_state(config, model=model, optimizer=moments, step=point.step)
    return state, ancestor, base if config.tuning else None
