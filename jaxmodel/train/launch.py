"""`train.run`: check the input, lock the folder, build or restore the state, and train."""

import contextlib
import datetime
import os
from collections.abc import Callable

from etils import epath
from flax import nnx
from jax.sharding import Mesh

from jaxmodel.checkpoint.record import Ancestor, Record
from jaxmodel.checkpoint.runs import RunFolder
from jaxmodel.checkpoint.storage import storage_path
from jaxmodel.config import RunConfig, count_parameters
from jaxmodel.data import load_data
from jaxmodel.formats.stored import Assets, StoredModel
from jaxmodel.model import Model
from jaxmodel.ops.rankings import following
from jaxmodel.support.errors import import_extra, require
from jaxmodel.support.files import PathLike, is_remote
from jaxmodel.train import checks, metrics, multihost, resume
from jaxmodel.train.initial_model import InitialModel
from jaxmodel.train.kernels import settle_kernels
from jaxmodel.train.loop import Loop
from jaxmodel.train.run_writer import NOT_SHARED, RunWriter, compilation_cache_in
from jaxmodel.train.start_point import StartPoint, ancestor_of, compare_runs, find_start_point
from jaxmodel.train.state import TrainState, init_state


def run(
    config: RunConfig,
    out: PathLike | None,
    *,
    init: PathLike | StoredModel | InitialModel | None = None,
    load: PathLike | None = None,
    load_optimizer: bool = True,
    load_rng: bool = True,
    save_optimizer: bool = True,
    tensorboard: PathLike | None = None,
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
        init: Any model that loads, a run folder too. Its weights and tokenizer are used. A
            setting that changes its function must not be left at its default in `config.model`.
        load: Another run folder to resume from, at its step. It is only read.
        load_optimizer: False starts Adam's moments at zero when a checkpoint is restored.
        load_rng: False takes the random state from the config's seed.
        save_optimizer: False leaves out the moments, so a checkpoint cannot resume exactly.
        tensorboard: Where events go; `out/tensorboard` by default.
        log_every: Steps between printed lines. The files get every step.
        profile: The first and last step of a trace, written beside the events.
        check_finite: False trains on through a non-finite loss.
        cache_dir: Where tokenized text and large orders are kept.
        samples: End once this many are consumed, whatever the batch size was before. The schedule
            then counts samples too, in batches of the config's size.
        keep_compiled: Keep compiled programs in `out`, as a compilation cache for all hosts.
        on_step: Called with each line of `metrics.jsonl` as a dict, on every process.

    Raises:
        InputError: For bad input, before anything is compiled or overwritten.
        TrainingError: For a non-finite loss or a failed save. Earlier checkpoints are intact.
    """
    initial = init if init is None or isinstance(init, InitialModel) else InitialModel.of(init)
    with contextlib.ExitStack() as stack, multihost.translate_peer_errors():
        checks.check_hosts()
        with multihost.shared_errors():
            mesh = checks.checked_mesh(config)
            folder = None if out is None else RunFolder(out)
            events = _events_folder(folder, tensorboard)
            checks.check_options(config, profile, log_every, has_events=events is not None)
            start_point = find_start_point(
                config, folder, None if load is None else RunFolder(load), initial
            )
        require(len(set(multihost.all_gather(start_point.step))) == 1, NOT_SHARED)
        config, lag = _resolve_schedule(
            config.replace(model=start_point.model or config.model), start_point, samples
        )
        start, started, train = start_point.step, _start_time(start_point), config.train
        first_sample, last = start_point.order.consumed(start), max(train.steps, start)

        with multihost.shared_errors():
            data = load_data(
                config.data,
                seq_len=train.seq_len,
                vocab_size=config.model.vocab_size,
                seed=train.seed,
                train_samples=start_point.order.consumed(last),
                valid_samples=train.eval_steps * train.batch_size,
                assets=start_point.assets,
                cache_dir=cache_dir,
                planned_samples=start_point.order.planned,
                started=started,
                exclude=[path for path in (out, tensorboard) if path and not is_remote(path)],
            )
            if start_point.weights:
                checks.check_tokenizer(config, start_point.assets, data.assets)
            in_place = folder is not None and start_point.folder is folder
            compare_runs(start_point, config, data, in_place=in_place)
            writer = RunWriter(stack, folder, events, optimizer=save_optimizer)
            writer.require_unchanged(start if in_place else None)
        multihost.require_same(data.fingerprint, "data")
        recorded = start_point.record.kernels if start_point.record else None
        if start < last and (kernels := settle_kernels(config, mesh, recorded)):
            stack.enter_context(following(kernels))
            recorded = kernels.to_dict()

        if start_point.folder and start_point.record:
            parts = {"optimizer": load_optimizer, "rng": load_rng}
            state = resume.restore_state(
                start_point.folder, start, config, mesh, data.assets, **parts
            )
            ancestor = start_point.record.ancestor
            if ancestor and not in_place:
                ancestor = ancestor_of(start_point.folder)
        else:
            state, ancestor = _new_state(config, mesh, start_point, initial, data.assets)
        source = start_point.folder or initial
        if start == last:
            multihost.say_once(f"{source} is at step {start} already; raise the steps to train on")
            return state

        stacks = resume.stacks_of(state.model)
        record = Record(
            config,
            data.fingerprint,
            stacks,
            start_point.order,
            started,
            ancestor,
            lag,
            kernels=recorded,
        )
        signals = stack.enter_context(multihost.StopSignals(mesh))
        with writer.writing(record, data.assets, start):
            if folder and keep_compiled:
                stack.enter_context(compilation_cache_in(folder.path / "compiled"))
            multihost.say_once(
                f"training {count_parameters(config.model):,} parameters on {config.mesh}"
                + (f", from step {start} of {source}, at sample {first_sample}" if start else "")
            )
            with metrics.display(start, last, log_every) as show:
                loop = Loop(
                    config,
                    data,
                    first_sample,
                    schedule_lag=lag,
                    signals=signals,
                    callbacks=[writer.log, show, *filter(None, [on_step])],
                    save=writer.save,
                    check_finite=check_finite,
                    profile=profile and (*profile, os.fspath(events or "")),
                )
                state, signal = loop.run(state)
        if folder:
            multihost.say_once(f"saved step {int(state.step)} in {folder}")
    if signal := signal or signals.received:
        multihost.exit_for_signal(signal)
    return state


def _resolve_schedule(
    config: RunConfig, start_point: StartPoint, samples: int | None
) -> tuple[RunConfig, float]:
    """The config with its last step, and the steps by which its schedule is behind the run."""
    if samples is not None:
        consumed, size = start_point.order.consumed(start_point.step), config.train.batch_size
        steps = start_point.step + max(samples - consumed, 0) // size
        config = config.replace(train=config.train.replace(steps=steps))
        return config, start_point.step - consumed / size
    old = start_point.record
    if old and old.config.optimizer.decay_steps == config.optimizer.decay_steps:
        return config, old.schedule_lag
    return config, 0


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


def _new_state(
    config: RunConfig,
    mesh: Mesh | None,
    start_point: StartPoint,
    initial: InitialModel | None,
    assets: Assets,
) -> tuple[TrainState, Ancestor]:
    if initial and start_point.weights:
        with multihost.shared_errors():
            model, ancestor = initial.load(
                start_point.weights, config.model, mesh, config.train.seed
            )
        multihost.require_same(ancestor.digest, f"weights in {initial}")
    else:
        model = Model(config.model, rngs=nnx.Rngs(config.train.seed), mesh=mesh)
        ancestor = Ancestor()
    model.assets = assets
    return init_state(config, model=model, step=start_point.step), ancestor
