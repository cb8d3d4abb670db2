"""The tensors of multi-token prediction, which transformers' own models never load."""

from collections.abc import Iterator

import numpy as np

from jaxmodel.config import ModelConfig
from jaxmodel.formats.hf.family import HEAD, TensorNames
from jaxmodel.formats.tensors import Tensors
from jaxmodel.support.errors import notice


def holds_mtp(tensors: Tensors, names: TensorNames, config: ModelConfig) -> bool:
    """Whether there is any tensor where this family keeps those blocks."""
    if not names.mtp:
        return False
    start = "mtp." if names.mtp.root else f"{names.root}layers.{len(config.stack) // 2}."
    return any(key.startswith(start) for key in tensors.shapes)


def _copies(names: TensorNames, config: ModelConfig) -> Iterator[tuple[str, str]]:
    """Each key that repeats the embedding or the head, with the key of the original."""
    if config.mtp and names.mtp and names.mtp.copies:
        originals = names.embedding_key, names.embedding_key if config.tied_head else HEAD
        for index in range(config.mtp.blocks):
            keys = (f"{names.mtp_blocks(config, index)[0]}{x}.weight" for x in names.mtp.copies)
            yield from zip(keys, originals, strict=True)


def without_copies(tensors: Tensors, names: TensorNames, config: ModelConfig) -> Tensors:
    copies = {key: other for key, other in _copies(names, config) if key in tensors.shapes}
    for key, other in copies.items():
        if other in tensors.shapes and not np.array_equal(tensors.read(key), tensors.read(other)):
            notice(f"{key} differs from {other}, which takes its place, as in transformers")
    return tensors.renamed(lambda key: None if key in copies else key)


def with_copies(tensors: Tensors, names: TensorNames, config: ModelConfig) -> Tensors:
    """The tensors with those repeats, which vLLM loads."""
    copies = dict(_copies(names, config))
    shapes = {**tensors.shapes, **{key: tensors.shapes[other] for key, other in copies.items()}}
    return Tensors(tensors.source, shapes, lambda key: tensors.read(copies.get(key, key)))
