"""The language model: embedding, stack and head."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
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
from jaxmodel.config.tuning import Tuning
from jaxmodel.config.weights import vocabulary_specs, weight_specs
from jaxmodel.formats.stored import Assets
from jaxmodel.layers.auxiliary import Aux
from jaxmodel.layers.cache import Cache, empty_cache
from jaxmodel.layers.calls import Call, Inputs
from jaxmodel.layers.module import Module
from jaxmodel.layers.parameters import Initializer
from jaxmodel.model import generation
from jaxmodel.model.layer import Layer
from jaxmodel.model.mtp import MTPBlock
from jaxmodel.model.stack import Stack
from jaxmodel.model.vocabulary import check_tokens, embed, head, to_logits
from jaxmodel.sharding import constrain, target_platform
from jaxmodel.sharding.explicit import call_with_auto_axes
from jaxmodel.support.errors import InputError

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
        super().__init__(config, mesh=mesh, dtype=dtype, tuning=tuning)
        self.config = config
        self.assets = assets or Assets()
        initializer = self.choose_initializer(rngs, initializer, lambda: weight_specs(config))
        if tuning:
            tuning.check(weight_specs(config))
        shared: dict[str, Any] = {"mesh": mesh, "dtype": dtype, "tuning": tuning}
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
        tokens: Int[ArrayLike, "batch seq"],
        *,
        mask: Bool[ArrayLike, "batch seq"] | None = None,
        segment_ids: Int[ArrayLike, "batch seq"] | None = None,
        positions: Int[ArrayLike, "batch seq"] | None = None,
        cache: Cache | None = None,
        train: bool = False,
        key: PRNGKeyArray | None = None,
        logits: Logits = "all",
        taps: bool = False,
    ) -> Output:
        """Run the model.

        Args:
            mask: True on real tokens. A row gives what it would give without its padding.
            segment_ids: A change of id starts a new document, which sees nothing before it.
            positions: By default they count real tokens, and restart with each document.
            cache: From `init_cache` or an earlier call. Overrunning it raises; under `jit` it
                sets `cache.overflowed` and gives NaN.
            train: Switches on dropout, jitter, Sinkhorn routing and the routers' losses.
            key: The randomness for dropout and jitter.
            taps: Put every branch's and layer's output into `aux`.
        """
        inputs = Inputs.of(mask, segment_ids, positions, cache, key)
        return self._run(tokens, inputs, None, depth=0, train=train, logits=logits, taps=taps)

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
        return self._run(tokens, inputs, hidden, depth=depth, train=False, logits=logits, taps=taps)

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
        tokens, platform = check_tokens(tokens, inputs, self.config), target_platform(self.mesh)
        forward = functools.partial(_forward, platform=platform, logits=logits, **options)
        return call_with_auto_axes(forward, self, tokens, inputs, hidden)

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


@functools.partial(jax.jit, static_argnames=("platform", "depth", "train", "logits", "taps"))
def _forward(
    model: Model,
    tokens: Array,
    inputs: Inputs,
    previous: Array | None,
    *,
    platform: str,
    depth: int,
    train: bool,
    logits: Logits,
    taps: bool,
) -> Output:
    call, hidden, cache, aux = hidden_states(
        model, tokens, inputs, previous, depth=depth, platform=platform, train=train, taps=taps
    )
    if logits == "none":
        return Output(None, hidden, cache, aux.flat())
    mesh = model.mesh
    wanted = call.last(hidden) if logits == "last" else hidden
    scores = to_logits(head(model.arrays(), model.dtype), wanted, model.config, platform, mesh)
    return Output(constrain(scores, mesh, ("batch", "seq", "vocab")), hidden, cache, aux.flat())
