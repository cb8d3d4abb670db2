"""Checks of a run's config and options, made before anything is compiled or written."""

import jax
from jax.sharding import Mesh

from jaxmodel.config import MoEConfig, RunConfig
from jaxmodel.config.presets import BYTE_VOCAB_SIZE
from jaxmodel.config.weights import weight_specs
from jaxmodel.formats.stored import Assets
from jaxmodel.formats.tokenizer import is_bytewise
from jaxmodel.layers.parameters import require_room
from jaxmodel.sharding import make_mesh
from jaxmodel.support.errors import import_extra, notice, require


def check_hosts() -> None:
    require(
        jax.process_count() == 1 or jax.distributed.is_initialized(),
        f"this host is one of {jax.process_count()} in a pod, and they have not connected; run the "
        "command on each with --distributed, or in Python call jax.distributed.initialize() first",
    )


def checked_mesh(config: RunConfig) -> Mesh | None:
    """Check that the config can run here, and return its mesh: None for a single device."""
    check_config(config)
    _check_devices(config)
    mesh = make_mesh(**config.mesh.to_dict()) if config.mesh.devices > 1 else None
    _check_memory(config, mesh)
    return mesh


def check_config(config: RunConfig) -> None:
    """The rules that involve several sections of the config."""
    model, train, mesh = config.model, config.train, config.mesh
    model.check_mesh(mesh)
    require(config.data.paths, "there is no data to train on; give --data, or paths under [data]")
    if model.max_length and train.seq_len > model.max_length:
        beyond = f"seq_len ({train.seq_len}) is beyond the model's max_length ({model.max_length})"
        require(not model.learned_positions, f"{beyond}, and it has no more positions; lower it")
        notice(f"{beyond}, where generation will still stop")
    config.tuning.check(weight_specs(model))
    for size in dict.fromkeys([train.batch_size, *(size for size, _ in train.batch_ramp)]):
        what = "batch_size / accumulation" if size == train.batch_size else f"batch_ramp's {size}"
        rows = size // train.with_batch_size(size).accumulation
        for moe in model.branches(MoEConfig):
            require(
                rows % moe.router.micro_batch == 0,
                f"the router's micro_batch ({moe.router.micro_batch}) must divide the {rows} "
                f"sequences of {what}",
            )
        if rows % mesh.data_shards:
            notice(
                f"dp x fsdp x ep = {mesh.data_shards} does not divide the {rows} sequences of "
                f"{what}, so some devices repeat work"
            )


def _check_devices(config: RunConfig) -> None:
    used, seen = config.mesh.devices, jax.device_count()
    require(
        jax.process_count() == 1 or used == seen,
        f"the mesh {config.mesh} has {used} devices, and the {jax.process_count()} processes "
        f"have {seen}; give a mesh that uses them all",
    )
    if used < seen and jax.default_backend() != "cpu":
        notice(f"the mesh {config.mesh} uses {used} of {seen} devices; --mesh fsdp={seen} uses all")


def _check_memory(config: RunConfig, mesh: Mesh | None) -> None:
    """Refuse a run by a lower bound on its memory. The exact need is known after compiling."""
    model, train = config.model, config.train
    specs = config.tuning.apply(weight_specs(model)).values()
    frozen = 4 if train.dtype == "float32" else 2
    copies = 3 if config.optimizer.name == "muon" else 4
    state = sum(spec.size * (4 * copies if spec.trains else frozen) for spec in specs)
    require_room(state, mesh, "the weights, their gradients and Adam's moments")
    tokens = train.batch_size * train.seq_len
    residuals = tokens // train.accumulation * len(model.stack) * model.hidden_size * 2
    what = f"the activations of a batch of {train.batch_size} x {train.seq_len} tokens"
    require_room(3 * 4 * tokens + residuals, mesh, what)


def check_tokenizer(config: RunConfig, initial: Assets, chosen: Assets) -> None:
    """Refuse to fall back to the byte tokenizer for a trained model with a larger vocabulary."""
    size = config.model.vocab_size
    by_default = is_bytewise(chosen) and not is_bytewise(initial) and config.data.tokenizer is None
    require(
        not by_default or size <= BYTE_VOCAB_SIZE,
        f"the initial model has {size} tokens and no tokenizer, and the data is or would be "
        "bytes; name its tokenizer, or 'bytes'",
    )


def check_options(
    profile: tuple[int, int] | None, log_every: int | None, wandb: object, *, has_events: bool
) -> None:
    require(log_every is None or log_every > 0, f"log_every must be above 0, not {log_every}")
    require(
        has_events or not profile,
        "a profile needs somewhere to go; give a run or TensorBoard folder",
    )
    if wandb is not None:
        import_extra("wandb.sdk", "wandb", "Weights & Biases")


def check_profile(config: RunConfig, profile: tuple[int, int] | None) -> None:
    if profile:
        first, last = profile
        require(
            1 <= first <= last <= config.train.steps,
            f"the profile's steps ({first} to {last}) must lie within 1 to {config.train.steps}",
        )
