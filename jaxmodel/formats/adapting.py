"""Converting weights to another config that computes the same function."""

import dataclasses
import math

import numpy as np

from jaxmodel.config import AttentionConfig, ModelConfig, NormConfig
from jaxmodel.config.branches import BranchConfig
from jaxmodel.config.weights import vocabulary_specs, weight_specs
from jaxmodel.formats.stored import StoredModel
from jaxmodel.support.errors import notice

_TO_LATENT = ("_down", "_down_bias")


def adapted(stored: StoredModel, target: ModelConfig) -> StoredModel:
    """The same function under `target`, which must have no `obstacles`.

    Biases and a shared MLP that the model lacks are zero, a tied head is copied, a zero-centred
    scale gets its 1, rotary pairs move to the target's layout, and a latent is scaled to suit the
    epsilon of its norm.
    """
    config, specs, target_specs = stored.config, weight_specs(stored.config), weight_specs(target)

    def read(name: str) -> np.ndarray:
        if name == "head" and config.tied_head:
            return stored.read("embedding")
        if name not in specs:
            spec, like = target_specs[name], next(reversed(specs))
            return np.zeros(spec.shape, np.float32 if spec.float32 else stored.read(like).dtype)
        weight = stored.read(name)
        norm, wanted = _norm_of(config, name), _norm_of(target, name)
        centred = norm and wanted and norm.zero_centered and not wanted.zero_centered
        if name.endswith("_scale") and centred:
            weight = weight.astype(np.float32) + 1
        ours, theirs = _branch_of(config, name), _branch_of(target, name)
        if isinstance(ours, AttentionConfig) and isinstance(theirs, AttentionConfig):
            rotated = ("q_proj", "k_rope") if ours.latent else ("q_", "k_")
            if name.rpartition(".")[2].startswith(rotated) and ours != theirs:
                weight = weight.take(_channel_order(ours, theirs, weight.shape[-1]), axis=-1)
            if norm and wanted and norm.eps != wanted.eps and name.endswith(_TO_LATENT):
                weight = weight.astype(np.float32) * math.sqrt(wanted.eps / norm.eps)
        return weight

    return StoredModel(target, read, stored.assets)


def resized(stored: StoredModel, size: int) -> StoredModel:
    """The model with its vocabulary padded, or truncated, to `size`.

    A new row is the mean of the others, so its logit is never the largest and its probability is
    at most an even share. A row of zeros would win wherever the real logits are all negative.
    """
    padding = size - stored.config.vocab_size
    if not padding:
        return stored
    if padding > 0:
        notice(
            f"the {stored.config.vocab_size} tokens are padded to {size} with copies of the mean "
            "row, which take part in upstream's softmax"
        )
    specs = vocabulary_specs(stored.config)
    by_token = {name for name, spec in specs.items() if spec.axes[0] == "vocab"}

    def read(name: str) -> np.ndarray:
        weight = stored.read(name)
        if name not in by_token:
            return weight
        if padding < 0:
            return weight[:size]
        mean = weight.mean(0, dtype=np.float64, keepdims=True).astype(weight.dtype)
        return np.concatenate([weight, mean.repeat(padding, 0)])

    return dataclasses.replace(stored, config=stored.config.replace(vocab_size=size), read=read)


def _branch_of(config: ModelConfig, name: str) -> BranchConfig | None:
    layers = config.mtp_stack if name.startswith("mtp.") else config.stack
    match name.split("."):
        case [*_, "layers", index, kind, _]:
            return next(b for b in layers[int(index)].branches if b.kind == kind)
    return None


def _norm_of(config: ModelConfig, name: str) -> NormConfig | None:
    branch = _branch_of(config, name)
    if isinstance(branch, AttentionConfig):
        return branch.latent.norm if branch.latent else branch.qk_norm
    return None if branch else config.output_norm if "final_norm" in name else config.norm


def _channel_order(ours: AttentionConfig, theirs: AttentionConfig, channels: int) -> np.ndarray:
    order = np.arange(channels)
    if ours.rope and theirs.rope and ours.rope.interleaved != theirs.rope.interleaved:
        pairs = (-1, 2) if ours.rope.interleaved else (2, -1)
        rotated = order[-ours.latent.rope_dim if ours.latent else 0 :][: ours.rope.width]
        rotated[:] = rotated.reshape(pairs).T.flatten()
    return order
