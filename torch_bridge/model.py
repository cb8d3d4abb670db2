"""The language model: embedding, layers and head."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Self, cast

import numpy as np
import torch
import torch.distributed as dist
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from jaxmodel.config.sampling import Sampling
from jaxmodel.config.weights import vocabulary_specs
from jaxmodel.formats.stored import StoredModel
from jaxmodel.support.errors import InputError, notice, suggestion
from torch_bridge import generation
from torch_bridge.cache import Cache
from torch_bridge.device import memory_errors, usable_device
from torch_bridge.layers.base import Aux, Hidden, scaled
from torch_bridge.layers.call import Call
from torch_bridge.layers.linear import Linear, as_floats, look_up
from torch_bridge.layers.source import WeightSource
from torch_bridge.layers.stack import MTPBlock, Stack
from torch_bridge.layers.weights import WeightedModule
from torch_bridge.ops import Operators
from torch_bridge.ranks import Ranks
from torch_bridge.step import Decoder
from torch_bridge.switches import PREFILL_CHUNK, QUANTIZATIONS
from torch_bridge.tensors import compute_dtype, to_array, to_tensor

_MEMORY_ADVICE = (
    "use a 16-bit dtype or --quantize int8, or spread the model over more {} with torchrun"
)


class Output(NamedTuple):
    """What a call of the model returns.

    Attributes:
        logits: In float32. With `logits="last"`, those of each row's last real token alone.
        hidden: The hidden states after the final norm.
        cache: The cache that was given, which now holds these tokens too.
        aux: Taps, if asked for, under names such as "layers.3" and "layers.3.moe.experts". A
            router with a capacity always adds its count, such as "layers.3.moe.dropped". With
            multi-token prediction, "mtp_input" is what `Model.draft` takes.
    """

    logits: Float[Tensor, "batch #seq vocab"] | None
    hidden: Hidden
    cache: Cache | None
    aux: Aux


class Model(Stack):
    """A language model for inference. Make one with `torch_bridge.load` or `from_stored`.

    Tokens (batch, seq) pass through the embedding, the layers, the final norm and the head, to
    logits (batch, seq, vocab).

    Parameters have the names and shapes of the JAX model's weights. They start without
    gradients; `requires_grad_()` switches those on. Dropout, jitter and Sinkhorn never apply.

    Attributes:
        quantize: "int8" if it was loaded so, and otherwise None.
    """

    def __init__(self, source: WeightSource) -> None:
        config = source.config
        super().__init__(source.for_vocabulary(), config.stack, vocabulary_specs(config))
        self.assets, self.quantize = source.stored.assets, "int8" if source.int8 else None
        blocks = range(config.mtp.blocks if config.mtp else 0)
        self.mtp = nn.ModuleList(MTPBlock(source.child(f"mtp.{index}")) for index in blocks)
        head = "embedding" if config.tied_head else "head"
        self.head_linear = Linear(self, head, bias_of=["head"])
        for module in self.modules():
            if isinstance(module, WeightedModule):
                module.copy_deferred()
        self.eval()

    @classmethod
    def from_stored(
        cls,
        stored: StoredModel,
        *,
        device: str | torch.device = "auto",
        dtype: str | torch.dtype = "float32",
        quantize: str | None = None,
        plain: str | tuple[str, ...] = (),
        group: "dist.ProcessGroup | None" = None,
    ) -> Self:
        """Read the weights onto a device. The options are those of `torch_bridge.load`."""
        ops, ranks, dtype = Operators(plain=plain), Ranks.of(group), compute_dtype(dtype)
        if quantize is not None and quantize not in QUANTIZATIONS:
            raise InputError(f"quantize must be None or one of {QUANTIZATIONS}, not {quantize!r}")
        source = WeightSource(stored, usable_device(device), dtype, ops, ranks, quantize == "int8")
        if ranks.count > 1 and (whole := source.whole_parts()):
            notice(
                f"{ranks.count} ranks do not divide {'; '.join(whole)}. Each holds all of that, "
                "so another number of ranks may need less memory"
            )
        on_cpu = source.device.type == "cpu"
        advice = _MEMORY_ADVICE.format("hosts" if on_cpu else "devices")
        if on_cpu:
            ranks.require_host_memory(source.total_bytes(), "the weights", advice)
        # HCCL connects at the first collective of each kind, and soon gives up on a late rank. So
        # the ranks connect before they load, and wait for the slowest over that connection.
        ranks.barrier(source.device)
        # The weights outlive a caller's inference mode, and views of them need a version counter.
        with memory_errors(source.device, "the weights", advice), torch.inference_mode(False):
            model = cls(source)
        ranks.barrier(source.device)
        return model

    def to_stored(self) -> StoredModel:
        """The weights as every format takes them, in the types that they have here."""
        if self.ranks.count > 1:
            raise InputError(
                "this rank holds only some experts, heads or widths; load without a group to save"
            )
        if self.quantize:
            raise InputError("no format stores int8 weights; load without quantize to save")
        weights = self.weights()
        return StoredModel(self.config, lambda name: to_array(weights[name]), self.assets)

    def weights(self) -> dict[str, nn.Parameter]:
        """Every parameter by its name in a model folder. Changing one changes the model.

        With a group, they are this rank's parts. In int8, see `float_weight`.
        """
        return dict(self.named_parameters())

    def float_weight(self, name: str) -> Tensor:
        """A float32 copy of one of `weights()`. In int8, that is its values times their scales."""
        path, _, leaf = name.rpartition(".")
        try:
            self.get_parameter(name)
        except AttributeError:
            raise InputError(
                f"the model has no weight {name!r}; {suggestion(name, self.weights())}"
            ) from None
        return as_floats(cast(WeightedModule, self.get_submodule(path)), leaf)

    @property
    def device(self) -> torch.device:
        return self.params["embedding"].device

    def init_cache(self, batch_size: int, max_length: int) -> Cache:
        """An empty cache for `batch_size` rows of at most `max_length` real tokens each."""
        return Cache(self.layer_list, batch_size, max_length, list(self.parameters()))

    def forward(
        self,
        tokens: Int[Tensor | np.ndarray, "batch seq"],
        *,
        mask: Bool[Tensor | np.ndarray, "batch seq"] | None = None,
        segment_ids: Int[Tensor | np.ndarray, "batch seq"] | None = None,
        positions: Int[Tensor | np.ndarray, "batch seq"] | None = None,
        cache: Cache | None = None,
        logits: Literal["all", "last", "none"] = "all",
        taps: bool = False,
    ) -> Output:
        """Run the model.

        Args:
            mask: True on real tokens. A row gives what it would give without its padding.
            segment_ids: A change of id starts a new document, which sees nothing before it.
            positions: By default they count real tokens, and restart with each document.
            cache: From `init_cache`. It is written in place, and overrunning it raises.
            taps: Put every branch's and layer's output into `aux`.
        """
        options = {"segment_ids": segment_ids, "positions": positions, "taps": taps}
        return self._run(tokens, None, 0, mask, cache, logits, **options)

    def draft(
        self,
        hidden: Float[Tensor | np.ndarray, "batch seq hidden"],
        tokens: Int[Tensor | np.ndarray, "batch seq"],
        *,
        depth: int = 1,
        mask: Bool[Tensor | np.ndarray, "batch seq"] | None = None,
        segment_ids: Int[Tensor | np.ndarray, "batch seq"] | None = None,
        positions: Int[Tensor | np.ndarray, "batch seq"] | None = None,
        cache: Cache | None = None,
        logits: Literal["all", "last", "none"] = "all",
        taps: bool = False,
    ) -> Output:
        """Run one depth of multi-token prediction. The other options are those of a call.

        Args:
            hidden: `aux["mtp_input"]` of the model's call or, past depth 1, of the depth before.
            tokens: At each position t, token t + depth. The logits are for the token after it.
            cache: This depth's own, from `init_draft_cache`.
        """
        self._block(depth)
        hidden, tokens = to_tensor(hidden).to(self.device, self.dtype), to_tensor(tokens)
        if hidden.shape != (wanted := (*tokens.shape, self.config.hidden_size)):
            raise InputError(f"hidden must have the shape {wanted}, not {tuple(hidden.shape)}")
        options = {"segment_ids": segment_ids, "positions": positions, "taps": taps}
        return self._run(tokens, hidden, depth, mask, cache, logits, **options)

    def init_draft_cache(self, batch_size: int, max_length: int) -> Cache:
        """An empty cache for one depth of `draft`."""
        return Cache(self._block(1).layer_list, batch_size, max_length, list(self.parameters()))

    def _block(self, depth: int) -> MTPBlock:
        return cast(MTPBlock, self.mtp[self.config.mtp_block(depth)])

    def _run(
        self,
        tokens: Any,
        previous: Hidden | None,
        depth: int,
        mask: Any,
        cache: Cache | None,
        logits: str,
        **options: Any,
    ) -> Output:
        if logits not in ("all", "last", "none"):
            raise InputError(f'logits must be "all", "last" or "none", not {logits!r}')
        tokens, aux = self._checked(to_tensor(tokens), mask), Aux()
        stack = self._block(depth) if depth else self
        call = self._call(stack, tokens, cache, mask, **options)
        x = self._embed(tokens, call, depth)
        if previous is not None:
            x = self._block(depth).join(x, call.compact(previous))
        hidden = stack.run_layers(x, call, cache, aux)
        ordered = call.restore(hidden)
        scores = None
        if logits != "none":
            scores = self.project(call.last(hidden) if logits == "last" else ordered)
        return Output(scores, ordered, cache, call.restore_aux(aux))

    def project(self, hidden: Float[Tensor, "... hidden"]) -> Float[Tensor, "... vocab"]:
        """The float32 logits of final hidden states."""
        return scaled(self.head_linear(hidden), self.config.logit_scale)

    def generate(
        self,
        tokens: Int[Tensor | np.ndarray, "batch seq"],
        *,
        max_new_tokens: int = 32,
        mask: Bool[Tensor | np.ndarray, "batch seq"] | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float = 1.0,
        seed: int = 0,
        stop_tokens: Sequence[int] = (),
        prefill_chunk: int = PREFILL_CHUNK,
        on_token: Callable[[np.ndarray], None] | None = None,
        graph: bool = True,
    ) -> Int[Tensor, "batch total"]:
        """The prompts followed by new tokens: greedy, or sampled if `temperature` is above 0.

        A `repetition_penalty` above 1 lowers the logits of the tokens that a row already holds.
        Logits that are not finite, as from an overflow in float16, raise `InputError`.

        A row that has produced one of `stop_tokens` repeats it, and generation ends when all rows
        have. Prompts are read `prefill_chunk` tokens at a time, which bounds the memory.
        `on_token` is called with each step's tokens as they come. The result is on the device
        of `tokens`. On an NPU or a GPU the decode steps are replayed as a graph, unless `graph`
        is false.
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
        return generation.generate(self, to_tensor(tokens), mask, sampling, on_token, graph=graph)

    def _decoder(self) -> Decoder:
        return Decoder(
            config=self.config,
            device=self.device,
            dtype=self.dtype,
            ranks=self.ranks,
            init_cache=self.init_cache,
            feed=self._feed,
            project=self.project,
            module=self,
        )

    def _feed(
        self, tokens: Tensor, mask: Any, cache: Cache, *, last: bool = True, **options: Any
    ) -> Hidden:
        """Add tokens that are known to be valid to the cache. See `Stack.run_layers`."""
        call = self._call(self, tokens, cache, mask, **options)
        return self.run_layers(self._embed(tokens, call), call, cache, {}, last=last)

    def _call(
        self, stack: Stack, tokens: Tensor, cache: Cache | None, mask: Any, **options: Any
    ) -> Call:
        if cache is not None:
            cache.check_layers(stack.layer_list)
        limit = self.config.max_length if self.config.learned_positions else None
        return Call(
            tokens.shape, self.device, mask=mask, cache=cache, position_limit=limit, **options
        )

    def _checked(self, tokens: Tensor, mask: Any) -> Tensor:
        """Token ids are checked only where they lie on the host, so that nothing waits."""
        if tokens.ndim != 2:
            raise InputError(f"tokens must have the shape (batch, seq), not {tuple(tokens.shape)}")
        if not tokens.numel():
            return tokens
        if tokens.is_floating_point() or tokens.dtype == torch.bool:
            raise InputError(f"tokens must be integers, not {tokens.dtype}")
        tokens = tokens.long()
        if mask is not None and (mask := to_tensor(mask)).shape == tokens.shape:
            tokens = tokens * mask.to(tokens.device).bool()  # Padding may hold any id.
        if tokens.device.type == "cpu":
            for token in map(int, tokens.aminmax()):
                if not 0 <= token < self.config.vocab_size:
                    raise InputError(
                        f"the token {token} is outside the model's vocabulary of "
                        f"{self.config.vocab_size}; use the model's own tokenizer"
                    )
        return tokens

    def _embed(self, tokens: Tensor, call: Call, ahead: int = 0) -> Hidden:
        tokens = call.compact(tokens.to(self.device))
        x = scaled(look_up(self, "embedding", tokens), self.config.embedding_scale)
        if not self.config.learned_positions:
            return x
        last = (
            len(self.params["positions"]) - 1
        )  # Only padding and the last drafts can lie past it.
        return x + look_up(self, "positions", (call.positions + ahead).clamp(0, last))
