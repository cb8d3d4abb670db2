"""Which kernels a model asks for, found by tracing it."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxmodel.config import ModelConfig
from jaxmodel.layers.parameters import abstract
from jaxmodel.model import Model, loss
from jaxmodel.ops.rankings import Request, following, on_accelerator


def training_requests(model: Model, batch: Any) -> dict[Request, str | None]:
    """Each request for "auto", with a notice where a setting rules out the fast kernel."""
    with following() as scope:
        jax.eval_shape(loss, model, batch, jax.random.key(0))
    return scope.requests


def model_requests(config: ModelConfig, dtype: str) -> list[Request]:
    """Those of training on one device, with and without packing, and of a prompt on a cache."""
    model = Model(config, dtype=dtype, initializer=abstract)
    tokens = jax.ShapeDtypeStruct((1, min(256, config.max_length or 256)), jnp.int32)
    found = training_requests(model, {"tokens": tokens})
    found |= training_requests(model, {"tokens": tokens, "segment_ids": tokens})
    with following() as scope:
        jax.eval_shape(lambda m, x: m(x, cache=m.init_cache(*x.shape)), model, tokens)
    exchange = [Request("expert exchange", dtype)]
    return list(dict.fromkeys([*found, *scope.requests, *exchange]))


def every_kind() -> ModelConfig:
    """A layer of each kind with kernels: at a published model's widths, or small on a CPU."""
    hidden = 4096 if on_accelerator() else 256
    branches = [
        {"kind": "mamba2", "groups": 8 if on_accelerator() else 2},
        {"kind": "mamba1"},
        {"kind": "attention", "heads": hidden // 128, "kv_heads": max(hidden // 512, 1)},
        {"kind": "attention", "heads": hidden // 128, "window": 128, "latent": {}},
        {"kind": "delta", "heads": hidden // 128, "key_heads": hidden // 256},
        {"kind": "moe", "expert": {"width": hidden}},
    ]
    layers = [{"branches": [branch]} for branch in branches]
    return ModelConfig.from_dict({"hidden_size": hidden, "layers": layers})
