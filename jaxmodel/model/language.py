"""The language model: embedding, stack and head."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxmodel.config import ModelConfig
from jaxmodel.config.sampling import Sampling
from jaxmodel.config.training import Remat
from jaxmodel.config.tuning import Tuning
from jaxmodel.config.weights import vocabulary_specs, weight_specs
from jaxmodel.formats.stored import Assets
from jaxmodel.layers.auxiliary import Aux
from jaxmodel.layers.cache import Cache, empty_cache
from jaxmodel.layers.calls import Call, Inputs
from jaxmodel.layers.module import Module, checked_tuning, weight_locations
from jaxmodel.layers.named import arrays_of, specs_of
from jaxmodel.layers.parameters import ArraySpec, Initializer, random_array
from jaxmodel.model import generation
from jaxmodel.model.cross_entropy import token_log_probs
from jaxmodel.model.layer import Layer
from jaxmodel.model.mtp import MTPBlock
from jaxmodel.model.stack import Stack
from jaxmodel.model.vocabulary import (
    check_embeddings,
    check_targets,
    check_tokens,
    embed,
    head,
    look_up,
    to_logits,
)
from jaxmodel.sharding import constrain, target_platform
from jaxmodel.sharding.explicit import REPLICATED, typed_rows, typed_specs, with_auto_axes
from jaxmodel.support.errors import InputError, require, require_type

Logits = Literal["all", "last", "none"]


class Output(NamedTuple):
    """What a call of the model returns.

    Attributes:
        logits: In float32. With `logits="last"`, those of each row's last real token alone.
        hidden: The hidden states after the final norm.
        cache: The cache after these tokens, if one was given.
        aux: "loss" is the sum of the routers' weighted losses. Router statistics and, if asked
            for, taps are under names such as "layers.3.moe.load" and "layers.3". With
            multi-token prediction, "mtp_input" is what `Model.draft` takes.
    """

    logits: Float[Array, "batch #seq vocab"] | None
    hidden: Float[Array, "batch seq hidden"]
    cache: Cache | None
    aux: dict[str, Array]


class Model(Module):
    """A language model: `head(stack(embedding[tokens]))`, from (batch, seq) to (batch, seq, vocab).

    It is a pytree: pass it through `jax.jit`, `jax.grad` or `nnx.split`.

    Attributes:
        assets: Its tokenizer's files, which are saved with it.
    """

    def __init__(
        self,
        config: ModelConfig,
        *,
        rngs: nnx.Rngs | None = None,
        mesh: Mesh | None = None,
        dtype: DTypeLike = "float32",
        initializer: Initializer | None = None,
        tuning: Tuning | None = None,
        assets: Assets | None = None,
    ) -> None:
        """Draw float32 weights, already sharded over `mesh`. Calls compute in `dtype`."""
        super().__init__(config, rngs=rngs, mesh=mesh, dtype=dtype, tuning=tuning)
        self.config = config
        self.assets = assets or Assets()
        initializer = self.choose_initializer(rngs, initializer, lambda: weight_specs(config))
        if tuning:
            tuning.check(weight_specs(config))
        shared: dict[str, Any] = {"mesh": self.mesh, "dtype": dtype, "tuning": tuning}
        self.stack = Stack(config, initializer=initializer, **shared)
        self.mtp = nnx.List(
            MTPBlock(config, index=index, initializer=initializer, **shared)
            for index in range(config.mtp.blocks if config.mtp else 0)
        )
        self.add_arrays(vocabulary_specs(config), initializer)

    @property
    def layers(self) -> Sequence[Layer]:
        """See `Stack.layers`."""
        return self.stack.layers

    def cache_specs(self, max_length: int) -> Any:
        return self.stack.cache_specs(max_length)

    def __call__(
        self,
        tokens: Int[ArrayLike, "batch seq"] | None = None,
        *,
        inputs_embeds: Float[ArrayLike, "batch seq hidden"] | None = None,
        mask: Bool[ArrayLike, "batch seq"] | None = None,
        segment_ids: Int[ArrayLike, "batch seq"] | None = None,
        positions: Int[ArrayLike, "batch seq"] | None = None,
        cache: Cache | None = None,
        train: bool = False,
        key: PRNGKeyArray | None = None,
        logits: Logits = "all",
        taps: bool = False,
        remat: Remat = "none",
    ) -> Output:
        """Run the model.

        Args:
            inputs_embeds: In place of tokens, rows such as `embed` gives. `embedding_scale` and
                learned positions still apply.
            mask: True on real tokens. A row gives what it would give without its padding.
            segment_ids: A change of id starts a new document, which sees nothing before it.
            positions: By default they count real tokens, and restart with each document.
            cache: From `init_cache` or an earlier call. Overrunning it raises; under `jit` it
                sets `cache.overflowed` and gives NaN.
            train: Switches on dropout, jitter, Sinkhorn routing and sparsemixer's sampling.
            key: The randomness for dropout and jitter.
            taps: Put every branch's and layer's output into `aux`.
            remat: What the backward pass recomputes of each layer; see `TrainConfig`.
        """
        require((tokens is None) != (inputs_embeds is None), "give either tokens or inputs_embeds")
        inputs = Inputs.of(mask, segment_ids, positions, cache, key)
        if tokens is None:
            x = check_embeddings(inputs_embeds, inputs, self.config)
        else:
            x = check_tokens(tokens, inputs, self.config)
        return self._run(x, inputs, None, train=train, logits=logits, taps=taps, remat=remat)

    def embed(self, tokens: Int[ArrayLike, "batch seq"]) -> Float[Array, "batch seq hidden"]:
        """The tokens' rows of the embedding."""
        unlimited = self.config.replace(learned_positions=False)
        return _embed(self, check_tokens(tokens, Inputs(), unlimited))

    def project(self, hidden: Float[Array, "batch seq hidden"]) -> Float[Array, "batch seq vocab"]:
        """The float32 logits of final hidden states."""
        return _project(self, self._checked(hidden), target_platform(self.mesh))

    def log_probs(
        self, hidden: Float[Array, "batch seq hidden"], targets: Int[ArrayLike, "batch seq"]
    ) -> Float[Array, "batch seq"]:
        """Each target's log-probability, from the `hidden` of a call with `logits="none"`.

        Only one chunk of logits exists at a time, in the backward pass too. A negative target,
        such as -100, gives 0.
        """
        targets = check_targets(targets, self._checked(hidden).shape[:2], self.config)
        return _log_probs(self, hidden, targets, target_platform(self.mesh))

    def _checked(self, hidden: Array) -> Array:
        require_type(hidden, jax.Array | np.ndarray, "hidden must be the .hidden of a call")
        if np.shape(hidden)[2:] != (width := self.config.hidden_size,):
            raise InputError(f"hidden must be (batch, seq, {width}), not {np.shape(hidden)}")
        Inputs().check(*hidden.shape[:2])
        return hidden

    def with_tuning(
        self, tuning: Tuning, *, rngs: nnx.Rngs | None = None, dtype: DTypeLike | None = None
    ) -> "Model":
        """A model for training, with these weights, some frozen, and new adapters from `rngs`.

        What trains is float32. Frozen weights keep their type, unless a `dtype` to compute in is
        given. Arrays that keep their type are shared with this model, so a step that donates the
        one also takes them from the other.
        """
        tuning = checked_tuning(tuning)
        require(
            not self.tuning.lora or self.tuning.lora == tuning.lora,
            "the model has other adapters; use its own lora, or save and load it to merge them",
        )
        specs, arrays, locations = specs_of(self), arrays_of(self), weight_locations(self)
        key = None if rngs is None else rngs.params()

        def array(spec: ArraySpec) -> Array:
            if spec.name not in locations:
                if key is None:
                    raise InputError("new adapters are random, so pass rngs=nnx.Rngs(seed)")
                return random_array(spec, key)
            kept = spec.weight.frozen and dtype is None
            own = locations[spec.name].variable.dtype if kept else spec.dtype
            if spec.name in specs and specs[spec.name].names == spec.names:
                return arrays[spec.name].astype(own)
            # Layers that are tuned differently no longer share an array.
            parts = [locations[name].read().astype(own) for name in spec.names]
            return jax.device_put(jnp.stack(parts) if spec.stacked else parts[0], spec.sharding)

        options: dict[str, Any] = {"mesh": self.mesh, "tuning": tuning, "assets": self.assets}
        return Model(self.config, initializer=array, dtype=dtype or self.dtype, **options)

    def draft(
        self,
        hidden: Float[ArrayLike, "batch seq hidden"],
        tokens: Int[ArrayLike, "batch seq"],
        *,
        depth: int = 1,
        mask: Bool[ArrayLike, "batch seq"] | None = None,
        segment_ids: Int[ArrayLike, "batch seq"] | None = None,
        positions: Int[ArrayLike, "batch seq"] | None = None,
        cache: Cache | None = None,
        logits: Logits = "all",
        taps: bool = False,
    ) -> Output:
        """Run one depth of multi-token prediction. The other options are those of a call.

        Args:
            hidden: `aux["mtp_input"]` of the model's call or, past depth 1, of the depth before.
            tokens: At each position t, token t + depth. The logits are for the token after it.
            cache: This depth's own, from `init_draft_cache`.
        """
        self.config.mtp_block(depth)
        if np.shape(hidden) != (wanted := (*np.shape(tokens), self.config.hidden_size)):
            raise InputError(f"hidden must have the shape {wanted}, not {np.shape(hidden)}")
        inputs = Inputs.of(mask, segment_ids, positions, cache, None)
        tokens = check_tokens(tokens, inputs, self.config)
        return self._run(tokens, inputs, hidden, depth=depth, logits=logits, taps=taps)

    def init_draft_cache(self, batch_size: int, max_length: int) -> Cache:
        """An empty cache for one depth of `draft`."""
        block = self.config.mtp_block(1)
        specs = self.mtp[block].cache_specs(max_length)
        return empty_cache(specs, batch_size, max_length, self.mesh)

    def _run(
        self, tokens: Any, inputs: Inputs, hidden: Any, *, logits: Logits, **options: Any
    ) -> Output:
        if logits not in ("all", "last", "none"):
            raise InputError(f'logits must be "all", "last" or "none", not {logits!r}')
        platform = target_platform(self.mesh)
        return _forward(self, tokens, inputs, hidden, platform=platform, logits=logits, **options)

    def generate(
        self,
        tokens: Int[ArrayLike, "batch seq"],
        *,
        max_new_tokens: int = 32,
        mask: Bool[ArrayLike, "batch seq"] | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float = 1.0,
        seed: int = 0,
        stop_tokens: Sequence[int] = (),
        prefill_chunk: int = 512,
        on_token: Callable[[np.ndarray], None] | None = None,
    ) -> Int[Array, "batch total"]:
        """The prompts followed by new tokens: greedy, or sampled if `temperature` is above 0.

        A `repetition_penalty` above 1 lowers the logits of the tokens that a row already holds.
        Logits that are not finite, as from an overflow in float16, raise `InputError`.

        A row that has produced one of `stop_tokens` repeats it, and generation ends when all rows
        have. Prompts are read `prefill_chunk` tokens at a time, which bounds the memory.
        `on_token` is called with each step's tokens as they come.
        """
        if any(isinstance(x, jax.core.Tracer) for x in (tokens, mask, *jax.tree.leaves(self))):
            raise InputError("generate compiles itself, so call it outside jit, grad and vmap")
        require_type(stop_tokens, Iterable, "stop_tokens must be a list of token ids")
        sampling = Sampling(
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            repetition_penalty=repetition_penalty,
            seed=seed,
            stop_tokens=tuple(stop_tokens),
            prefill_chunk=prefill_chunk,
        )
        return generation.generate(self, tokens, mask, sampling, on_token)


def hidden_states(
    model: Model,
    tokens: Array,
    inputs: Inputs,
    previous: Array | None = None,
    *,
    depth: int = 0,
    **settings: Any,
) -> tuple[Call, Float[Array, "batch seq hidden"], Cache | None, Aux]:
    """The model up to its head, on checked inputs. The settings are those of a `Context`.

    With a `depth`, it is that depth of multi-token prediction, which also reads `previous`.
    """
    config, stack = model.config, model.stack
    call = Call(inputs, tokens.shape, mesh=model.mesh, rope_seq_len=config.rope_seq_len, **settings)
    context = ahead = call.context.fold(len(config.stack) + depth) if depth else call.context
    if depth and config.learned_positions and config.max_length:
        positions = jnp.minimum(context.positions + depth, config.max_length - 1)
        ahead = dataclasses.replace(context, positions=positions)
    x = embed(model.arrays(), call.compact(tokens), config, ahead, model.dtype)
    if previous is not None:
        block = model.mtp[config.mtp_block(depth)]
        x, stack = block.join(x, call.compact(previous), context), block.stack
    output = stack.apply_and_commit(x, context, inputs.cache)
    if context.taps:
        output = output._replace(aux=output.aux | Aux(taps={"embedding": x}))
    return call, *call.finish(output)


@functools.partial(
    jax.jit, static_argnames=("platform", "depth", "train", "logits", "taps", "remat")
)
def _forward(
    model: Model,
    tokens: Array,
    inputs: Inputs,
    previous: Array | None,
    *,
    logits: Logits,
    **settings: Any,
) -> Output:
    def forward(model: Model, *args: Any) -> Output:
        call, hidden, cache, aux = hidden_states(model, *args, **settings)
        if logits == "none":
            return Output(None, hidden, cache, aux.flat())
        wanted = call.last(hidden) if logits == "last" else hidden
        return Output(_logits(model, wanted, settings["platform"]), hidden, cache, aux.flat())

    rows = typed_rows(tokens)
    specs = None if logits == "none" else rows, rows, typed_specs(inputs.cache), REPLICATED
    return with_auto_axes(forward, model.mesh, Output._make(specs))(model, tokens, inputs, previous)


def _logits(model: Model, hidden: Array, platform: str) -> Array:
    weights, hidden = head(model.arrays(), model.dtype), hidden.astype(model.dtype)
    scores = to_logits(weights, hidden, model.config, platform, model.mesh)
    return constrain(scores, model.mesh, ("batch", "seq", "vocab"))


@functools.partial(jax.jit, static_argnames="platform")
def _project(model: Model, hidden: Array, platform: str) -> Array:
    project = functools.partial(_logits, platform=platform)
    return with_auto_axes(project, model.mesh, typed_rows(hidden))(model, hidden)


@functools.partial(jax.jit, static_argnames="platform")
def _log_probs(model: Model, hidden: Array, targets: Array, platform: str) -> Array:
    def log_probs(model: Model, hidden: Array, targets: Array) -> Array:
        weights, hidden = head(model.arrays(), model.dtype), hidden.astype(model.dtype)
        return token_log_probs(weights, hidden, targets, model.config, platform, model.mesh)

    return with_auto_axes(log_probs, model.mesh, typed_rows(hidden))(model, hidden, targets)


@jax.jit
def _embed(model: Model, tokens: Array) -> Array:
    rows = functools.partial(look_up, axis="vocab", mesh=model.mesh, dtype=model.dtype)
    return with_auto_axes(rows, model.mesh, typed_rows(tokens))(model.arrays()["embedding"], tokens)
