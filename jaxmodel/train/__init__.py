"""Training: `run` is the whole loop. The other names are its parts, for writing your own."""

from jaxmodel.train.batch import host_rows, shard_batch
from jaxmodel.train.errors import TrainingError
from jaxmodel.train.launch import run
from jaxmodel.train.masks import decay_mask, matrix_layouts, name_mask, trained_mask, weight_roles
from jaxmodel.train.optimizer import make_optimizer
from jaxmodel.train.state import TrainState, abstract_state, init_state
from jaxmodel.train.step import abstract_batch, make_eval_step, make_train_step

__all__ = [
    "TrainState",
    "TrainingError",
    "abstract_batch",
    "abstract_state",
    "decay_mask",
    "host_rows",
    "init_state",
    "make_eval_step",
    "make_optimizer",
    "make_train_step",
    "matrix_layouts",
    "name_mask",
    "run",
    "shard_batch",
    "trained_mask",
    "weight_roles",
]
