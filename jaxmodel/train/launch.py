"""A whole run: check the input, claim the folder, find the first state, and loop."""

import contextlib
import dataclasses
import os
from collections.abc import Callable

from etils import epath
from flax import nnx
from jax.sharding import Mesh

from jaxmodel.checkpoint.runs import RunFolder
from jaxmodel.checkpoint.sources import open_source
from jaxmodel.checkpoint.storage import storage_path
from jaxmodel.config import RunConfig, count_parameters
from jaxmodel.config._base import require
from jaxmodel.data import Data, load_data
from jaxmodel.errors import import_extra, notice
from jaxmodel.files import PathLike
from jaxmodel.formats.stored import Assets, StoredModel
from jaxmodel.model import Model
from jaxmodel.model.weights import from_stored
from jaxmodel.train import checks, hosts, resume
from jaxmodel.train.loop import Loop
from jaxmodel.train.output import NOT_SHARED, Output
from jaxmodel.train.report import Record, display
from jaxmodel.train.state import TrainState, init_state


def run(
    config: RunConfig,
    out: PathLike | None,
    *,
    init: PathLike | StoredModel | None = None,
    load: PathLike | None = None,
    load_optimizer: bool = True,
    load_rng: bool = True,
    save_optimizer: bool = True,
    tensorboard: PathLike | None = None,
    log_every: int | None = None,
    profile: tuple[int, int] | None = None,
    check_finite: bool = True,
    cache_dir: PathLike | None = None,
    on_step: Callable[[Record], None] | None = None,
) -> TrainState:
    """Train to `config.train.steps` on `config.mesh`, and return the last state.

    A run starts from the first of these that exists: the newest whole checkpoint in `out`, the
    newest in `load`, the weights of `init`, and random weights. SIGTERM and Ctrl-C take effect
    after a checkpoint. With several processes, each makes the same call.

    Args:
        out: The run folder, local or `gs://`. With None, nothing is saved.
        init: Any model that loads, a run folder too. Only its weights and tokenizer are used.
        load: Another run folder to go on from, at its step. It is only read.
        load_optimizer: False starts Adam's moments at zero when a checkpoint is restored.
        load_rng: False takes the random state from the config's seed.
        save_optimizer: False leaves out the moments, so a checkpoint cannot resume exactly.
        tensorboard: Where events go; `out/tensorboard` by default.
        log_every: Steps between printed lines. The files get every step.
        profile: The first and last step of a trace, written beside the events.
        check_finite: False trains on through a non-finite loss.
        cache_dir: Where tokenized text is kept.
        on_step: Called with each line of `metrics.jsonl` as a dict, on every process.

    Raises:
        InputError: For bad input, before anything is compiled or overwritten.
        TrainingError: For a non-finite loss or a failed write. Earlier checkpoints are intact.
    """
    with contextlib.ExitStack() as stack:
        with hosts.together():
            mesh = checks.checked_mesh(config)
            folder = None if out is None else RunFolder(out)
            events = _events_folder(folder, tensorboard)
            checks.check_options(config, profile, log_every, has_events=events is not None)
            initial, data = _open_inputs(config, folder, load, init, cache_dir)
            output = Output(stack, folder, events, optimizer=save_optimizer)

        record = resume.record_of(config, data.fingerprint)
        with hosts.together():
            origin = _origin(folder, load, record, optimizer=load_optimizer, rng=load_rng)
        start = origin.step if origin else 0
        require(len(set(hosts.gather(start))) == 1, NOT_SHARED)
        if origin:
            state = resume.restore_state(origin, config, mesh, data.assets)
        else:
            state = _first_state(config, mesh, initial, data.assets)
        if origin and start >= config.train.steps:
            hosts.tell(f"{origin.folder} is at step {start} already; raise the steps to train on")
            return state

        with output.writing(record, data.assets, start):
            hosts.tell(
                f"training {count_parameters(config.model):,} parameters on {config.mesh}"
                + (f", from step {start} of {origin.folder}" if origin else "")
            )
            with display(start, config.train.steps, log_every) as show:
                loop = Loop(
                    config,
                    data,
                    watchers=[output.log, show, *filter(None, [on_step])],
                    save=output.save,
                    check_finite=check_finite,
                    profile=profile and (*profile, os.fspath(events or "")),
                )
                state, signal = loop.run(state)
        if folder:
            hosts.tell(f"saved step {int(state.step)} in {folder}")
    if signal:
        hosts.act_on(signal)
    return state


def _events_folder(folder: RunFolder | None, tensorboard: PathLike | None) -> epath.Path | None:
    if tensorboard is None:
        return folder.path / "tensorboard" if folder else None
    import_extra("tensorboardX", "plot", "TensorBoard")
    return storage_path(tensorboard)


def _open_inputs(
    config: RunConfig,
    folder: RunFolder | None,
    load: PathLike | None,
    init: PathLike | StoredModel | None,
    cache_dir: PathLike | None,
) -> tuple[StoredModel | None, Data]:
    """The initial model, unless a checkpoint takes its place, and the data. Nothing is written."""
    if folder:
        resume.require_usable(folder)
    initial = None
    if source := _with_checkpoint(folder, load):
        resume.require_same_model(source, config)
        assets = source.read_assets()
    else:
        initial = _open_initial(init, config)
        assets = initial.assets if initial else Assets()
    train = config.train
    return initial, load_data(
        config.data,
        seq_len=train.seq_len,
        vocab_size=config.model.vocab_size,
        seed=train.seed,
        train_samples=train.steps * train.batch_size,
        valid_samples=train.eval_steps * train.batch_size,
        assets=assets,
        cache_dir=cache_dir,
    )


def _with_checkpoint(folder: RunFolder | None, load: PathLike | None) -> RunFolder | None:
    """The folder that the run goes on from, if any has a whole checkpoint."""
    candidates = (folder, None if load is None else RunFolder(load))
    return next((f for f in candidates if f and f.has_checkpoint()), None)


def _origin(
    folder: RunFolder | None, load: PathLike | None, record: resume.Record, **parts: bool
) -> resume.Origin | None:
    source = _with_checkpoint(folder, load)
    if folder and folder.has_record() and source is not folder and not folder.latest_step():
        notice(f"the earlier run in {folder} left no checkpoint, so this one replaces it")
    if source is None:
        if load is not None:
            notice(f"{load} holds no checkpoint to go on from, so the run starts at step 0")
        return None
    resume.require_same_model(source, record.config)
    resume.compare_runs(source, record, in_place=source is folder)
    return resume.Origin(source, source.latest_step() or 0, **parts)


def _open_initial(init: PathLike | StoredModel | None, config: RunConfig) -> StoredModel | None:
    if init is None:
        return None
    stored = init if isinstance(init, StoredModel) else open_source(init)
    name = "the initial model" if init is stored else init
    checks.check_initial_model(config.model, stored.config, name)
    return dataclasses.replace(stored, config=config.model)


def _first_state(
    config: RunConfig, mesh: Mesh | None, initial: StoredModel | None, assets: Assets
) -> TrainState:
    if initial:
        model = from_stored(initial, dtype="float32", mesh=mesh)
    else:
        model = Model(config.model, rngs=nnx.Rngs(config.train.seed), mesh=mesh)
    model.assets = assets
    return init_state(config, model=model)
