"""AdamW as Megatron runs it, and Muon."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from jaxmodel.config import OptimizerConfig, RunConfig
from jaxmodel.layers.parameters import ArraySpec, abstract
from jaxmodel.model import Model
from jaxmodel.sharding.explicit import typed_specs, with_auto_axes
from jaxmodel.support.errors import notice, require, require_type
from jaxmodel.train.masks import Modules, SpecTable, matrix_layout, place_of
from jaxmodel.train.schedule import learning_rate

_POLYNOMIALS = {
    "simple": [(3.4445, -4.775, 2.0315)],
    "quintic": [
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
}

Arrays = dict[str, Array]


def make_optimizer(config: RunConfig, model: Modules | None = None) -> optax.GradientTransformation:
    """The config's clipping, AdamW or Muon, weight decay and schedule, for a loop of your own.

    It takes the models and the trees that `decay_mask` does, and leaves frozen weights as they
    are. By default the model is the config's.
    """
    require_type(config, RunConfig, "make_optimizer takes a RunConfig")
    require(
        not config.train.epochs
        or config.optimizer.decay_steps
        or config.optimizer.decay == "constant",
        "without the data, epochs do not say where the schedule ends; set optimizer.decay_steps",
    )
    if model is None:
        model = Model(config.model, initializer=abstract, tuning=config.tuning)
    require(
        not config.tuning or config.tuning == getattr(model, "tuning", config.tuning),
        "the model lacks the config's lora or train.freeze; use model.with_tuning(config.tuning)",
    )
    table = SpecTable(model)

    def trained(tree: Any) -> tuple[Arrays, optax.GradientTransformationExtraArgs]:
        """The tree's trained arrays by their paths, and the transformation for those."""
        found = {place_of(at): (x, table.find(at, x)) for at, x in jax.tree.leaves_with_path(tree)}
        specs = {place: spec for place, (_, spec) in found.items() if spec.weight.trains}
        return {place: found[place][0] for place in specs}, configured(config.optimizer, specs)

    def init(params: Any) -> optax.OptState:
        arrays, inner = trained(params)
        if any(x.dtype.itemsize < 4 for x in arrays.values()):
            notice('16-bit weights lose small updates; load them with weight_dtype="float32"')
        return inner.init(arrays)

    @jax.jit
    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        require(params is not None, "weight decay needs the weights: update(grads, state, params)")
        own, inner = trained(grads)

        def scheduled(grads: Arrays, state: Any, params: Arrays) -> Any:
            rate = learning_rate(config, state.count)
            return inner.update(grads, state, params, learning_rate=rate)

        run = with_auto_axes(scheduled, None, typed_specs((own, state)))
        updates, state = run(own, state, trained(params)[0])

        def of_leaf(path: jax.tree_util.KeyPath, grad: Array) -> Array:
            return updates.get(place_of(path), jnp.zeros_like(grad))

        return jax.tree.map_with_path(of_leaf, grads), state

    return optax.GradientTransformation(init, update)


def configured(
    config: OptimizerConfig, specs: Mapping[str, ArraySpec]
) -> optax.GradientTransformationExtraArgs:
    """Clipping, Adam or Muon, and weight decay, for a dict of arrays with these specs.

    The state is Adam's, which is what checkpoints hold. A matrix under Muon has its momentum in
    `mu`, and no `nu`. `update` takes the `learning_rate`, so that fresh moments can start in
    mid-schedule.
    """
    clip = optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity()
    adam = optax.scale_by_adam(config.beta1, config.beta2, config.eps)
    muon = {k for k, s in specs.items() if config.name == "muon" and s.weight.role == "matrix"}

    def split(arrays: Arrays) -> tuple[Arrays, Arrays]:
        matrices = {name: x for name, x in arrays.items() if name in muon}
        return matrices, {name: x for name, x in arrays.items() if name not in muon}

    def init(params: Any) -> optax.OptState:
        state: Any = adam.init(params)
        return state._replace(nu=split(state.nu)[1])

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Arrays, Any]:
        matrices, others = split(cast(Arrays, clip.update(grads, optax.EmptyState())[0]))
        momenta, means = split(state.mu)
        updates: Any
        after: Any
        updates, after = adam.update(others, state._replace(mu=means))
        for name, grad in matrices.items():
            updates[name], after.mu[name] = _muon(
                config, specs[name], grad, momenta[name], state.count
            )
        for name in updates:
            if specs[name].weight.decay:
                updates[name] += config.weight_decay * params[name]
        return optax.tree.scale(-extra["learning_rate"], updates), after

    return optax.GradientTransformationExtraArgs(init, update)


def _muon(
    config: OptimizerConfig, spec: ArraySpec, grad: Array, momentum: Array, count: Array
) -> tuple[Array, Array]:
    """The update and the new momentum. Each layer and each expert is a matrix of its own."""
    weight = spec.weight
    polynomials = itertools.cycle(_POLYNOMIALS[config.muon_polynomials])
    muon = optax.contrib.scale_by_muon(
        ns_coeffs=tuple(itertools.islice(polynomials, config.muon_steps)),
        ns_steps=config.muon_steps,
        beta=config.muon_momentum,
        nesterov=config.muon_nesterov,
        weight_dimension_numbers=matrix_layout(spec),
    )
    state: Any = muon.init(grad)
    update, state = muon.update(grad, state._replace(count=count, mu=momentum))
    if config.muon_rms:
        return update * config.muon_rms * math.sqrt(max(weight.fan_in, weight.fan_out)), state.mu
    return update * math.sqrt(max(1, weight.fan_out / weight.fan_in)), state.mu
