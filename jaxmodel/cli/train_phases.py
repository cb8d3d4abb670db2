"""What a phase, begun with `jaxmodel train --from`, takes from the run before it."""

import argparse

from jaxmodel.config import AttentionConfig, RunConfig
from jaxmodel.config.training import read_toml


def inherited(config: RunConfig, args: argparse.Namespace) -> RunConfig:
    """A run's settings, without those that only made sense beside what the phase replaces."""
    tables = {} if args.config is None else read_toml(args.config)
    stated = {key for table in tables.values() if isinstance(table, dict) for key in table}
    changed = stated | {name for name, value in vars(args).items() if value is not None}
    data, train = config.data, config.train
    if "paths" in changed:
        data = data.replace(columns=())
    if "split" in changed:
        data = data.replace(valid_paths=())
    if changed & {"paths", "split", "seq_len", "seed", "batch_size"}:
        train = train.replace(batch_ramp=())
    return config.replace(data=data, train=train)


def with_room(config: RunConfig, before: RunConfig) -> RunConfig:
    """A phase on longer sequences makes that the model's limit, which its exports then state."""
    model, length = config.model, config.train.seq_len
    longer = length > before.train.seq_len or length == before.model.max_length
    attends = any(model.branches(AttentionConfig))
    limited = length > model.max_length if model.max_length else attends
    if not (longer and limited) or model.learned_positions:
        return config
    return config.replace(model=model.replace(max_length=length))
