"""The few merged tensors that a name map cannot describe: split, shifted or unused ones."""

import dataclasses

import numpy as np

from jaxmodel.config import AttentionConfig, ModelConfig
from jaxmodel.formats.tensors import Tensors
from jaxmodel.support.errors import notice

_Parts = dict[str, int]
"""The modules that make up one, each with its rows for a head."""


def _up_projections(attention: AttentionConfig) -> dict[str, _Parts]:
    """How MindSpeed's `--mla-mm-split` divides each up projection."""
    assert attention.latent
    rotated = attention.latent.rope_dim
    plain = attention.head_dim - rotated
    return {
        "linear_q_up_proj": {"linear_qk_nope": plain, "linear_qk_rope": rotated},
        "linear_kv_up_proj": {"linear_kv_nope": plain, "linear_v": attention.value_dim},
    }


def _modules(tensors: Tensors, module: str) -> list[str]:
    """The prefix of each `self_attention` that has this module."""
    suffix = f"{module}.weight"
    return [k.removesuffix(suffix) for k in tensors.shapes if k.endswith(f"attention.{suffix}")]


def joined_up_projections(tensors: Tensors, attention: AttentionConfig) -> Tensors:
    """The tensors as without `--mla-mm-split`. Misshapen parts stay, for the name map to refuse."""
    shapes, sources, heads = dict(tensors.shapes), {}, attention.heads
    for whole, parts in _up_projections(attention).items():
        for prefix in _modules(tensors, next(iter(parts))):
            key, keys = f"{prefix}{whole}.weight", [f"{prefix}{part}.weight" for part in parts]
            columns = shapes[keys[0]][-1:]
            wanted = [(heads * rows, *columns) for rows in parts.values()]
            if key not in shapes and [shapes.get(part) for part in keys] == wanted:
                shapes[key], sources[key] = (sum(shapes.pop(k)[0] for k in keys), *columns), keys

    def read(key: str) -> np.ndarray:
        if key not in sources:
            return tensors.read(key)
        by_head = [tensors.read(part).reshape(heads, -1) for part in sources[key]]
        return np.concatenate(by_head, axis=1).reshape(shapes[key])

    return Tensors(tensors.source, shapes, read)


def split_up_projections(tensors: Tensors, attention: AttentionConfig) -> Tensors:
    """The tensors as with `--mla-mm-split`."""
    shapes, sources, heads = dict(tensors.shapes), {}, attention.heads
    for whole, parts in _up_projections(attention).items():
        for prefix in _modules(tensors, whole):
            key, start = f"{prefix}{whole}.weight", 0
            columns = shapes.pop(key)[1]
            for part, rows in parts.items():
                shapes[f"{prefix}{part}.weight"] = (heads * rows, columns)
                sources[f"{prefix}{part}.weight"] = key, slice(start, start + rows)
                start += rows

    def read(key: str) -> np.ndarray:
        if key not in sources:
            return tensors.read(key)
        whole, rows = sources[key]
        return tensors.read(whole).reshape(heads, -1, shapes[key][1])[:, rows].reshape(shapes[key])

    return Tensors(tensors.source, shapes, read)


def shifted_delta_norms(tensors: Tensors, config: ModelConfig, shift: int) -> Tensors:
    """Megatron centres the delta rule's norm like all others, and ours is a plain scale.

    The result is float32 where the tensor's own type would round it.
    """

    def read(key: str) -> np.ndarray:
        array = tensors.read(key)
        if not key.endswith("self_attention.out_norm.weight"):
            return array
        exact = array.astype(np.promote_types(array.dtype, np.float32)) + shift
        narrow = exact.astype(array.dtype)
        return narrow if np.array_equal(narrow, exact) else exact

    return dataclasses.replace(tensors, read=read) if config.norm.zero_centered else tensors


def without_unused_qkv(tensors: Tensors) -> Tensors:
    """Without `--no-enable-linear-qkv`, MindSpeed's gated attention stores a matrix in vain."""
    unused = {
        f"{prefix}linear_qkv.{name}"
        for prefix in _modules(tensors, "q_proj")
        for name in ("weight", "bias")
    }
    if not unused & tensors.shapes.keys():
        return tensors
    notice("the linear_qkv of MindSpeed's gated attention is left out, since nothing reads it")
    return tensors.renamed(lambda key: None if key in unused else key)
