"""The global batch size, and the smaller ones that a run begins with."""

import bisect
import itertools

from jaxmodel.formats.megatron.flags import Flags
from jaxmodel.support.errors import require

Ramp = tuple[tuple[int, int], ...]
"""As `TrainConfig.batch_ramp`: each size, and the samples until which it holds."""


def read_batch_sizes(flags: Flags, replicas: int, seq_len: int) -> tuple[int, Ramp]:
    given = flags.given("rampup_batch_size", "step_batch_size_schedule")
    require(len(given) < 2, f"give {' or '.join(given)}, not both")
    micro = flags.micro_batch_size or 1
    if flags.step_batch_size_schedule:
        batch, ramp = _stepped(flags, seq_len)
    else:
        batch = flags.global_batch_size or micro * replicas
        ramp = _linear(flags.rampup_batch_size, batch) if given else ()
    sizes = [("--global-batch-size", batch), *((f"a batch of {given[0]}", n) for n, _ in ramp)]
    for name, size in sizes:
        require(
            size % (micro * replicas) == 0,
            f"{name} ({size}) must be a multiple of --micro-batch-size ({micro}) "
            f"times the data-parallel size ({replicas}); change them, or use fewer devices",
        )
    return batch, ramp


def _linear(values: tuple[int, ...], batch: int) -> Ramp:
    require(
        len(values) == 3 and all(values[:2]),
        "--rampup-batch-size needs the first batch size and its increment, both above 0, and the "
        "samples of the ramp, as in 16 16 100000",
    )
    first, increment, samples = values
    require(
        first < batch and (batch - first) % increment == 0,
        f"--rampup-batch-size cannot get from {first} to --global-batch-size ({batch}) in "
        f"increments of {increment}; change them",
    )
    if not samples:
        return ()
    sizes = range(first, batch, increment)
    length = samples / len(sizes)  # Upstream divides by this float, so its rounding counts.
    ramp: dict[int, int] = {}
    for stage, size in enumerate(sizes):
        end = bisect.bisect_right(range(samples + 1), stage, key=lambda n: int(n / length))
        ramp.setdefault(end, size)
    return tuple((size, end) for end, size in ramp.items())


def _stepped(flags: Flags, seq_len: int) -> tuple[int, Ramp]:
    steps = sorted(itertools.chain(*flags.step_batch_size_schedule))
    starts, sizes = [tokens // seq_len for tokens, _ in steps], [size for _, size in steps]
    require(
        starts[0] == 0 and len(set(starts)) == len(starts),
        "--step-batch-size-schedule must begin at 0 tokens, and its steps must lie at least one "
        f"sample ({seq_len} tokens) apart",
    )
    require(
        sizes[-1] == max(sizes),
        f"--step-batch-size-schedule must end with its largest batch ({max(sizes)}); for a "
        "smaller one later, stop and go on with another --global-batch-size",
    )
    require(
        flags.global_batch_size in (None, sizes[-1]),
        f"--step-batch-size-schedule ends at {sizes[-1]}; remove --global-batch-size",
    )
    return sizes[-1], tuple(zip(sizes, starts[1:], strict=False))
