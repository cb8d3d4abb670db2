"""The JAX side: every run that a recording holds."""

import dataclasses

import jax
import numpy as np
from jax.sharding import Mesh

from jaxmodel.config import Mamba1Config, Mamba2Config, ModelConfig
from jaxmodel.config.ssm import MixerConfig
from jaxmodel.config.weights import weight_specs
from jaxmodel.console import track
from jaxmodel.formats.stored import StoredModel
from jaxmodel.model import Model, loss
from jaxmodel.model.weights import from_stored, named_weights
from jaxmodel.sharding import mesh_sizes, target_platform
from parity.recording import Recording
from parity.sketches import GRADIENT_WIDTH, sketch, weight_sketches
from parity.taps import Trace, joined, pieces, routers, trace_names


def _trace(model: Model, tokens: np.ndarray, *, cached: bool = False) -> Trace:
    cache = model.init_cache(*tokens.shape) if cached else None
    traces = []
    for piece in pieces(tokens.shape[1], cached=cached):
        out = model(tokens[:, piece], cache=cache, taps=True)
        cache, taps = out.cache, out.aux | {"logits": out.logits}
        traces.append(
            {
                name: np.asarray(taps[name], np.int32 if name.endswith("experts") else np.float32)
                for name in trace_names(model.config)
            }
        )
    return joined(traces)


def _with_scan(config: ModelConfig, implementation: str, length: int) -> ModelConfig:
    """Chunks so short that the input spans several, or the two scans would not differ."""
    chunk_size = 2 ** max(length.bit_length() - 3, 0)
    for kind in (Mamba2Config, Mamba1Config):
        config = config.with_branches(kind, implementation=implementation, chunk_size=chunk_size)
    return config


@jax.jit
@jax.grad
def _gradient(model: Model, tokens: np.ndarray) -> jax.Array:
    return loss(model, {"tokens": tokens}, train=False)[1]["cross_entropy"]


def _gradient_sketches(model: Model, tokens: np.ndarray) -> dict[str, np.ndarray]:
    specs = weight_specs(model.config)
    return {
        name: sketch(np.asarray(gradient), GRADIENT_WIDTH)
        for name, gradient in named_weights(_gradient(model, tokens)).items()
        if specs[name].trainable
    }


def record_runs(
    stored: StoredModel, tokens: np.ndarray, *, dtype: str, mesh: Mesh | None, grads: bool
) -> Recording:
    config = stored.config
    model = from_stored(stored, dtype=dtype, mesh=mesh)
    runs = {"full": _trace(model, tokens)}
    # A capacity depends on the length of the call, so there decoding is another function.
    if not any(moe.router.capacity_factor for moe in routers(config).values()):
        runs["decoding"] = _trace(model, tokens, cached=True)
    gradients = _gradient_sketches(model, tokens) if grads else {}
    del model  # One copy of the weights at a time.

    scans = ["associative", "sequential"] if any(config.branches(MixerConfig)) else []
    for scan in track(scans, "scans"):
        variant = dataclasses.replace(stored, config=_with_scan(config, scan, tokens.shape[1]))
        runs[scan] = _trace(from_stored(variant, dtype=dtype, mesh=mesh), tokens)
        del runs[scan]["logits"]  # They are most of a recording, and no scan comes after the norm.

    where = target_platform(mesh) + (f" ({mesh_sizes(mesh)})" if mesh else "")
    description = f"JAX {jax.__version__} on {where}, {dtype}"
    return Recording(config, dtype, description, tokens, runs, weight_sketches(stored), gradients)
