"""The base of the modules that map hidden states to hidden states."""

import abc
import functools
from typing import Any

import jax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxmodel.config import ModelConfig
from jaxmodel.config.training import Remat
from jaxmodel.layers.cache import Cache, require_match
from jaxmodel.layers.calls import Call, Inputs
from jaxmodel.layers.context import Context, LayerOutput, Result
from jaxmodel.layers.module import Module
from jaxmodel.layers.remat import recomputed
from jaxmodel.sharding import target_platform
from jaxmodel.sharding.explicit import REPLICATED, typed_specs, with_auto_axes
from jaxmodel.support.errors import InputError


class HiddenModule(Module):
    """A module that maps hidden states to hidden states."""

    def __init__(self, config: ModelConfig, **options: Any) -> None:
        super().__init__(config, **options)
        self.hidden_size = config.hidden_size
        self.rope_seq_len = config.rope_seq_len

    @abc.abstractmethod
    def apply(self, x: Array, context: Context, states: Any) -> LayerOutput:
        """One pass that reads the cache's `states`, and leaves the writing to `commit`."""

    def commit(self, states: Any, update: Any, context: Context) -> Any:
        """The states after an update. Most updates are simply the new states."""
        return update

    def apply_recomputed(self, x: Array, context: Context, states: Any) -> LayerOutput:
        """`apply`, of which the backward pass recomputes what `context.remat` says."""

        def apply(module: HiddenModule, x: Array, states: Any) -> LayerOutput:
            return module.apply(x, context, states)

        return recomputed(apply, context.remat)(self, x, states)

    def apply_and_commit(self, x: Array, context: Context, cache: Cache | None) -> LayerOutput:
        if cache:
            require_match(cache, self.cache_specs(cache.max_length))
        states = cache.states if cache else None
        hidden, update, aux = self.apply_recomputed(x, context, states)
        return LayerOutput(hidden, states and self.commit(states, update, context), aux)

    def __call__(
        self, x: Float[Array, "batch seq hidden"], **options: Any
    ) -> Float[Array, "batch seq hidden"]:
        """The hidden states of `run`, which also returns the cache and the router losses."""
        if options.get("cache") is not None:
            raise InputError("a plain call would drop the new cache; use .run(x, cache=cache)")
        return self.run(x, **options).hidden

    def run(
        self,
        x: Float[Array, "batch seq hidden"],
        *,
        mask: Bool[Array, "batch seq"] | None = None,
        segment_ids: Int[Array, "batch seq"] | None = None,
        positions: Int[Array, "batch seq"] | None = None,
        cache: Cache | None = None,
        train: bool = False,
        key: PRNGKeyArray | None = None,
        taps: bool = False,
        remat: Remat = "none",
    ) -> Result:
        """Returns `(hidden, cache, aux)`. The options are those of `Model.__call__`."""
        if x.ndim != 3 or x.shape[-1] != self.hidden_size:
            raise InputError(f"x must be (batch, seq, {self.hidden_size}), not {x.shape}")
        inputs = Inputs.of(mask, segment_ids, positions, cache, key)
        inputs.check(*x.shape[:2])
        platform = target_platform(self.mesh)
        return _run(self, x, inputs, platform=platform, train=train, taps=taps, remat=remat)


@functools.partial(jax.jit, static_argnames=("platform", "train", "taps", "remat"))
def _run(module: HiddenModule, x: Array, inputs: Inputs, **settings: Any) -> Result:
    def run(module: HiddenModule, x: Array, inputs: Inputs) -> Result:
        call = Call(inputs, x.shape, rope_seq_len=module.rope_seq_len, mesh=module.mesh, **settings)
        output = module.apply_and_commit(call.compact(x), call.context, inputs.cache)
        hidden, cache, aux = call.finish(output)
        return Result(hidden, cache, aux.flat())

    outputs = Result._make((typed_specs(x), typed_specs(inputs.cache), REPLICATED))
    return with_auto_axes(run, module.mesh, outputs)(module, x, inputs)
