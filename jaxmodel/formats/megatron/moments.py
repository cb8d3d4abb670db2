"""A Megatron checkpoint's optimiser under our names: Adam's moments, and the master weights."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxmodel.config import ModelConfig
from jaxmodel.config.weights import weight_shapes
from jaxmodel.formats.megatron import saved_args
from jaxmodel.formats.megatron.adam_state import MASTER, MOMENTS, Part, rounds_to, saved_count
from jaxmodel.formats.megatron.checkpoint import Checkpoint
from jaxmodel.formats.megatron.keys import HEAD
from jaxmodel.formats.stored import StoredModel, StoredMoments
from jaxmodel.formats.tensors import Tensors
from jaxmodel.support.errors import InputError, require


class SavedOptimizer(NamedTuple):
    """`model` has the float32 weights that training goes on from."""

    model: StoredModel
    moments: StoredMoments


def read_optimizer(checkpoint: Checkpoint, *, steps: int) -> SavedOptimizer | None:
    """None if it was saved without one. `steps` stands in for a count that was not saved."""
    files = checkpoint.files
    if files.optimizer is None:
        return None
    with _asking_to_leave_it_out():
        name = saved_args.as_mapping(files.arguments).get("optimizer", "adam")
        require(name == "adam", f"{files.source} was trained with {name!r}, and only Adam is read")
        masters = _checked_masters(_tensors(checkpoint, MASTER), checkpoint.tensors(files))
        # Moments are only rearranged: the offset of a norm's weight is not in its gradient.
        first, second = (checkpoint.reader(_tensors(checkpoint, part)) for part in MOMENTS)
    count = saved_count(files.optimizer)
    moments = StoredMoments(first, second, steps if count is None else count)
    return SavedOptimizer(checkpoint.model(masters), moments)


@contextlib.contextmanager
def _asking_to_leave_it_out() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(
            f"the optimiser cannot be read: {error}; to go on with Adam's moments at zero, "
            "add --no-load-optim"
        ) from None


def _tensors(checkpoint: Checkpoint, part: Part) -> Tensors:
    tensors = checkpoint.tensors(checkpoint.files.of_optimizer(part))
    if checkpoint.config.tied_head:  # A later stage's copy of the embedding has its state too.
        tensors = tensors.renamed(lambda key: None if key == HEAD else key)

    def read(key: str) -> np.ndarray:
        with _asking_to_leave_it_out():
            return tensors.read(key)

    return dataclasses.replace(tensors, read=read)


def _checked_masters(masters: Tensors, weights: Tensors) -> Tensors:
    """The moments lie as the master weights do, so this also shows that they were found."""

    def read(key: str) -> np.ndarray:
        master = masters.read(key)
        with _asking_to_leave_it_out():
            require(
                rounds_to(master, weights.read(key)),
                f"{masters.source}: the master weight of {key} is not that weight",
            )
        return master

    return dataclasses.replace(masters, read=read)


def fitted(moments: StoredMoments, saved: ModelConfig, wanted: ModelConfig) -> StoredMoments:
    """The moments for a model with other vocabulary rows, or with multi-token prediction added.

    What is new has had no gradient yet, so its moments are zero.
    """
    known, shapes = weight_shapes(saved), weight_shapes(wanted)

    def fit(read: Callable[[str], np.ndarray]) -> Callable[[str], np.ndarray]:
        def read_fitted(name: str) -> np.ndarray:
            shape = shapes[name]
            if name not in known:
                return np.zeros(shape, np.float32)
            moment = read(name)[: shape[0]].astype(np.float32, copy=False)
            if new := shape[0] - len(moment):
                return np.concatenate([moment, np.zeros((new, *shape[1:]), np.float32)])
            return moment

        return read_fitted

    return dataclasses.replace(moments, first=fit(moments.first), second=fit(moments.second))
