"""The JAX side: every run that a recording holds."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxmodel.config.base import fields_of
from jaxmodel.config.weights import weight_specs
from jaxmodel.formats.stored import StoredModel
from jaxmodel.layers.branch import Branch
from jaxmodel.layers.named import named_weights
from jaxmodel.model import Model, loss
from jaxmodel.sharding import mesh_sizes, target_platform
from jaxmodel.sharding.explicit import as_auto
from jaxmodel.support.progress import track
from parity.recording import Recording
from parity.sketches import GRADIENT_WIDTH, ROUNDINGS, sketch, weight_sketches
from parity.taps import Trace, call_slices, call_with_taps, concatenate_traces, empty_caches

SCANS = ("associative", "sequential")
"""Each gets a run of its own, if a branch's config lists it among its `implementations`."""


def can_run_as_is(model: Model, stored: StoredModel, dtype: str, mesh: Mesh | None) -> bool:
    """Whether a live model already has the type, the mesh and the rotary tables to run with."""
    same_tables = model.config.rope_seq_len == stored.config.rope_seq_len
    return same_tables and model.dtype == dtype and model.mesh == as_auto(mesh)


def _to_host(tap: jax.Array) -> np.ndarray:
    return np.asarray(tap, np.int32 if jnp.issubdtype(tap.dtype, jnp.integer) else np.float32)


def _trace(model: Model, tokens: np.ndarray, *, cached: bool = False) -> Trace:
    caches = empty_caches(model, tokens, cached=cached)
    traces = []
    for span in call_slices(tokens.shape[1], cached=cached):
        taps, caches = call_with_taps(model, model.__call__, tokens[:, span], caches)
        traces.append({name: _to_host(tap) for name, tap in taps.items()})
    return concatenate_traces(traces)


def _with_scan(model: Model, implementation: str, length: int) -> Model:
    """A copy that shares the weights, with chunks so short that the input spans several."""
    chunk_size = 2 ** max(length.bit_length() - 3, 0)
    copy = jax.tree.map(lambda weight: weight, model)
    for _, module in nnx.iter_modules(copy):
        if isinstance(module, Branch) and implementation in module.config.implementations():
            module.config = module.config.replace(implementation=implementation)
            if "chunk_size" in fields_of(type(module.config)):
                module.config = module.config.replace(chunk_size=chunk_size)
    return copy


@jax.jit
@jax.grad
def _gradient(model: Model, tokens: np.ndarray) -> jax.Array:
    if type(model).__call__ is Model.__call__:  # The training loss bypasses `__call__`.
        return loss(model, {"tokens": tokens}, train=False)[1]["cross_entropy"]
    scores = jax.nn.log_softmax(jnp.asarray(model(tokens).logits)[:, :-1])
    return -jnp.take_along_axis(scores, tokens[:, 1:, None], axis=-1).mean()


def _gradient_sketches(model: Model, tokens: np.ndarray) -> dict[str, np.ndarray]:
    specs = weight_specs(model.config)
    return {
        name: sketch(np.asarray(gradient), GRADIENT_WIDTH)
        for name, gradient in named_weights(_gradient(model, tokens)).items()
        if specs[name].trainable
    }


def record_runs(
    model: Model, stored: StoredModel, tokens: np.ndarray, *, grads: bool, own_rope_length: bool
) -> Recording:
    """`stored` holds the model's weights from before they were cast to its type."""
    runs = {"full": _trace(model, tokens), "decoding": _trace(model, tokens, cached=True)}
    offered = {name for b in stored.config.distinct_branches for name in b.implementations()}
    for scan in track([scan for scan in SCANS if scan in offered], "scans"):
        runs[scan] = _trace(_with_scan(model, scan, tokens.shape[1]), tokens)
        del runs[scan]["logits"]  # They are most of a recording, and no scan comes after the norm.

    mesh = model.mesh
    where = target_platform(mesh) + (f" ({mesh_sizes(mesh)})" if mesh else "")
    return Recording(
        config=stored.config,
        dtype=model.dtype.name,
        description=f"JAX {jax.__version__} on {where}, {model.dtype.name}",
        tokens=tokens,
        runs=runs,
        weights=weight_sketches(stored),
        gradients=_gradient_sketches(model, tokens) if grads else {},
        rounded_weights={dtype: weight_sketches(stored, dtype) for dtype in ROUNDINGS},
        assets=stored.assets,
        own_rope_length=own_rope_length,
    )
