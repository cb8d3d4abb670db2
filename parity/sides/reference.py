"""The JAX side: every run that a recording holds."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxmodel.config.base import fields_of
from jaxmodel.config.weights import weight_specs
from jaxmodel.formats.stored import StoredModel
from jaxmodel.layers.branch import Branch
from jaxmodel.model import Model, loss
from jaxmodel.sharding import mesh_sizes, target_platform
from jaxmodel.support.progress import track
from parity.layouts import PLAIN, Layout
from parity.recording import Recording, branch_norms
from parity.sketches import GRADIENT_WIDTH, ROUNDINGS, sketch, weight_sketches
from parity.taps import Trace, call_slices, call_with_taps, concatenate_traces, empty_caches

SCANS = ("associative", "sequential")
"""Each gets a run of its own, if a branch's config lists it among its `implementations`."""


def can_run_as_is(model: Model, stored: StoredModel, dtype: str, mesh: Mesh | None) -> bool:
    """Whether a live model already has the type, the mesh and the rotary tables to run with."""
    same_tables = model.config.rope_seq_len == stored.config.rope_seq_len
    return same_tables and model.dtype == dtype and model.mesh == mesh


def _to_host(tap: jax.Array) -> np.ndarray:
    return np.asarray(tap, np.int32 if jnp.issubdtype(tap.dtype, jnp.integer) else np.float32)


def _trace(
    model: Model, tokens: np.ndarray, layout: Layout = PLAIN, *, cached: bool = False
) -> Trace:
    caches = empty_caches(model, tokens, cached=cached)
    traces = []
    for span in call_slices(tokens.shape[1], cached=cached):
        taps, caches = call_with_taps(
            model, model.__call__, tokens[:, span], caches, **layout.arguments(span)
        )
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
        for name, gradient in _gradient(model, tokens).weights().items()
        if specs[name].trainable
    }


def _norm_weights(stored: StoredModel) -> dict[str, np.ndarray]:
    specs, norms = weight_specs(stored.config), branch_norms(stored.config).values()
    names = (f"{norm}_{part}" for norm in norms for part in ("scale", "bias"))
    return {name: stored.read(name).astype(np.float32) for name in names if name in specs}


def record_runs(
    model: Model,
    stored: StoredModel,
    tokens: np.ndarray,
    layouts: Sequence[Layout],
    *,
    grads: bool,
    own_rope_length: bool,
    for_port: bool,
) -> Recording:
    """`stored` holds the model's weights from before they were cast to its type.

    `for_port` leaves out what a port is not compared with: JAX's other paths, and the weights.
    """
    runs = {"full": _trace(model, tokens)}
    if not for_port:
        runs["decoding"] = _trace(model, tokens, cached=True)
        offered = {name for b in stored.config.distinct_branches for name in b.implementations()}
        for scan in track([scan for scan in SCANS if scan in offered], "scans"):
            runs[scan] = _trace(_with_scan(model, scan, tokens.shape[1]), tokens)
            del runs[scan]["logits"]  # They are large, and no scan comes after the norm.
    runs |= {layout.name: _trace(model, tokens, layout) for layout in layouts}

    mesh = model.mesh
    where = target_platform(mesh) + (f" ({mesh_sizes(mesh)})" if mesh else "")
    return Recording(
        config=stored.config,
        dtype=model.dtype.name,
        description=f"JAX {jax.__version__} on {where}, {model.dtype.name}",
        tokens=tokens,
        runs=runs,
        weights={} if for_port else weight_sketches(stored),
        gradients=_gradient_sketches(model, tokens) if grads else {},
        rounded_weights={} if for_port else {x: weight_sketches(stored, x) for x in ROUNDINGS},
        assets=stored.assets,
        own_rope_length=own_rope_length,
        layouts=tuple(layouts),
        norms=_norm_weights(stored),
    )
