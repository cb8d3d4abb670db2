"""transformers as the candidate: its own modules, tapped by hooks under our names."""

import contextlib
import functools
import inspect
import math
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from jaxmodel.config import (
    AttentionConfig,
    DeltaConfig,
    Mamba2Config,
    MLPConfig,
    ModelConfig,
    MoEConfig,
)
from jaxmodel.config.branches import BranchConfig
from jaxmodel.config.branches.mixer import MixerConfig
from jaxmodel.formats.folders import open_config, write_model
from jaxmodel.formats.stored import StoredModel
from jaxmodel.support.errors import InputError, import_extra
from parity.candidate import Candidate
from parity.findings import WeightDifference
from parity.layouts import PLAIN, Layout
from parity.sides.pytorch import borrowed, device_of, to_trace, with_noise
from parity.taps import Trace, call_slices, concatenate_traces, residual_before

# A decoder layer with a second norm is two of our layers.
_SECOND_NORMS = ("post_attention_layernorm", "pre_ff_layernorm")
_FINAL_NORMS = ("norm", "norm_f", "final_layernorm")
_FEED_FORWARDS = ("mlp", "feed_forward", "block_sparse_moe", "shared_mlp")
# For each child of a decoder layer: the branches that it can be, and the layer's attribute that
# scales its output. A branch that matches no child has no tap, and the report then fails.
_BRANCHES: dict[str, tuple[tuple[type[BranchConfig], ...], str]] = {
    "mixer": ((BranchConfig,), ""),
    "mamba": ((MixerConfig,), "ssm_out_multiplier"),
    "linear_attn": ((DeltaConfig,), ""),
    "self_attn": ((AttentionConfig,), "attn_out_multiplier"),
    **dict.fromkeys(_FEED_FORWARDS, ((MLPConfig, MoEConfig), "")),
}
_CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")  # By release and by family.


def _children(module: nn.Module, names: tuple[str, ...]) -> list[nn.Module]:
    return [child for name, child in module.named_children() if name in names]


def _same_rotary_tables(config: ModelConfig, lengths: Sequence[int]) -> bool:
    return all(
        np.array_equal(first, last)
        for branch in config.distinct_branches
        for rope in branch.ropes
        for first, last in zip(
            *(rope.table(rope.width, n) for n in (min(lengths), max(lengths))), strict=True
        )
    )


def layout_refusal(config: ModelConfig, layout: Layout, shape: tuple[int, ...]) -> str | None:
    """Why no transformers model of this config can be given a layout."""
    if layout.segment_ids is not None:
        if layout.mask is not None:
            return "it finds documents by their positions only in a batch without a mask"
        mixers = (one for one in config.distinct_branches if one.mixes_tokens)
        if kinds := sorted({one.kind for one in mixers if not isinstance(one, AttentionConfig)}):
            return f"its {' and '.join(kinds)} layers in plain PyTorch know no documents"
    positions = layout.positions(shape)
    ends = layout.real(shape) & (np.diff(positions, axis=1, append=0) <= 0)
    if not _same_rotary_tables(config, (positions[ends] + 1).tolist()):
        return "it takes one rotary table for a whole batch, and these lengths need several"
    return None


def accepted_arguments(model: nn.Module) -> tuple[str, ...]:
    """The names that its call takes, with those that a subclass passes on in `**kwargs`."""
    names: list[str] = []
    for owner in type(model).__mro__:
        if "forward" in vars(owner):
            parameters = inspect.signature(vars(owner)["forward"]).parameters
            names += parameters
            if all(one.kind is not one.VAR_KEYWORD for one in parameters.values()):
                break
    return tuple(names)


def padding_notes(config: ModelConfig, failed: set[str]) -> list[str]:
    if "padded" in failed and any(mixer.in_bias for mixer in config.branches(MixerConfig)):
        return [
            "transformers 5.27 masks padding before a Mamba layer's input projection, whose bias "
            "then enters the conv."
        ]
    return []


class Transformers(Candidate):
    """A causal language model of a family that jaxmodel reads. It is left as it was found.

    Args:
        config: Ours, and `own_config` the one that its `config.json` describes.
        missing: The weights that it did not find in its folder.
    """

    name, drafts = "transformers", False

    def __init__(
        self,
        model: Any,
        config: ModelConfig,
        *,
        own_config: ModelConfig,
        origin: str,
        missing: Sequence[str] = (),
    ) -> None:
        self._model, self._config, self._own_config = model, config, own_config
        self._origin, self._missing, self._device = origin, missing, device_of(model)
        self._taps: dict[str, Tensor] = {}
        self._inputs: dict[str, Tensor] = {}
        self._real = torch.ones(0, dtype=torch.bool)
        base, size = model.base_model, tuple(model.get_input_embeddings().weight.shape)
        if size != (config.vocab_size, config.hidden_size):
            raise InputError(
                f"the two models differ in vocab_size or hidden_size "
                f"({(config.vocab_size, config.hidden_size)} and {size}); "
                "compare two copies of one model"
            )
        self._starts = [
            (layer, start)
            for layer in getattr(base, "layers", ())
            for start in (layer, *_children(layer, _SECOND_NORMS))
        ]
        if len(self._starts) != len(config.stack) or len(_children(base, _FINAL_NORMS)) != 1:
            raise InputError(
                f"the {len(self._starts)} residual steps of transformers' {type(base).__name__} do "
                f"not match the {len(config.stack)} layers here; compare with --against torch, or "
                "give parity.compare the live model and taps="
            )
        self._tapped_branches = [
            found
            for index, (layer, _) in enumerate(self._starts)
            for found in self._branches(layer, index)
        ]

    @classmethod
    def load(
        cls, stored: StoredModel, folder: Path | None, *, device: torch.device, dtype: str
    ) -> Self:
        """Without a Hugging Face `folder`, this loads an export of the model."""
        library = import_extra("transformers", "dev", "--against transformers")
        origin = "" if folder else ", exported"
        with contextlib.ExitStack() as stack:
            if folder is None:
                scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
                folder = Path(stack.enter_context(scratch)) / "model"
                write_model(stored, folder, format="hf", drop_mtp=True)
            own_config = open_config(folder)[1]
            model, loading = library.AutoModelForCausalLM.from_pretrained(
                folder,
                dtype=getattr(torch, dtype),
                experts_implementation="eager",  # The default refuses widths that are unaligned.
                trust_remote_code=False,
                output_loading_info=True,
            )
        missing = sorted(loading["missing_keys"])
        return cls(
            model.to(device), stored.config, own_config=own_config, origin=origin, missing=missing
        )

    def describe(self) -> str:
        version = sys.modules["transformers"].__version__
        dtype = str(self._model.dtype).removeprefix("torch.")
        return f"transformers {version} on {self._device}, {dtype}{self._origin}"

    def with_noise(self, size: float, seed: int) -> contextlib.AbstractContextManager[None]:
        return with_noise([child for _, child, _ in self._tapped_branches], size, seed)

    def refusal(self, layout: Layout, shape: tuple[int, ...]) -> str | None:
        return layout_refusal(self._own_config, layout, shape)

    def decodes_like_a_full_pass(self, length: int) -> bool:
        """It chooses the rotary table again in each call, and keeps keys of the earlier ones."""
        prompt = call_slices(length, cached=True)[0].stop
        return _same_rotary_tables(self._own_config, (prompt, length))

    def unloaded_weights(self) -> list[WeightDifference]:
        detail = "transformers did not find it, and drew it at random"
        return [WeightDifference(key, math.inf, 0, detail) for key in self._missing]

    def notes(self, length: int, *, failed: set[str]) -> list[str]:
        notes = []
        limits = {mixer.dt_limit for mixer in self._config.branches(Mamba2Config)}
        if not self.decodes_like_a_full_pass(length):
            notes.append(
                "transformers' decoding is not compared: at this length, it changes the rotary "
                "table between steps."
            )
        elif "cached" in failed and limits - {Mamba2Config.dt_limit}:
            notes.append("transformers 5.27 applies dt_limit in its scan, but not when it decodes.")
        return notes + padding_notes(self._config, failed)

    def _add_hooks(self) -> None:
        (final_norm,) = _children(self._model.base_model, _FINAL_NORMS)
        for index, start in enumerate([*(start for _, start in self._starts), final_norm]):
            hook = functools.partial(self._on_residual, residual_before(index))
            start.register_forward_pre_hook(hook, with_kwargs=True)
        final_norm.register_forward_hook(lambda _, __, y: self._tap_and_replace("final_norm", y))
        for name, child, scale in self._tapped_branches:
            child.register_forward_hook(functools.partial(self._on_branch, name, scale))
            for part in child.modules():
                if type(part).__name__.endswith("Router"):
                    part.register_forward_hook(functools.partial(self._on_router, name))

    def _branches(self, layer: nn.Module, index: int) -> Iterator[tuple[str, nn.Module, float]]:
        for branch in self._config.stack[index].branches:
            for name, child in layer.named_children():
                config_types, factor = _BRANCHES.get(name, ((), ""))
                if isinstance(branch, config_types):
                    factors = ("residual_multiplier", "residual_scale", factor)
                    scale = math.prod(getattr(layer, name, 1.0) for name in factors)
                    yield f"layers.{index}.{branch.kind}", child, scale

    def _tap_and_replace(self, name: str, x: Tensor) -> None:
        """Record `x`, and replace it in place: its layer also holds it as the residual."""
        self._taps[name] = x.clone()
        if name in self._inputs:
            x.copy_(torch.where(self._real.to(x.device), self._inputs[name].to(x), x))

    def _on_residual(self, name: str, _: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        self._tap_and_replace(name, args[0] if args else kwargs["hidden_states"])

    def _on_branch(self, name: str, scale: float, _: nn.Module, args: tuple, output: Any) -> None:
        y = (output[0] if isinstance(output, tuple) else output).float() * scale
        self._taps[name] = self._taps[name] + y if name in self._taps else y  # A shared MLP adds.

    def _on_router(self, name: str, router: nn.Module, args: tuple, output: Any) -> None:
        if not isinstance(output, tuple):
            return
        shape = (*self._taps["embedding"].shape[:2], -1)
        chosen = next(part for part in output if not part.is_floating_point())
        self._taps[f"{name}.experts"] = chosen.reshape(shape)
        if (bias := getattr(router, "e_score_correction_bias", None)) is not None:
            self._taps[f"{name}.scores"] = (output[0].sigmoid() + bias).reshape(shape)

    def _layout_arguments(
        self, layout: Layout, shape: tuple[int, ...], span: slice
    ) -> dict[str, np.ndarray]:
        """Documents begin where positions restart. Without them, Bamba restarts in every call."""
        arrays = {"position_ids": layout.positions(shape)[:, span]}
        if layout.mask is not None:  # It also covers the cached keys, if there are any.
            first = 0 if any(self._config.branches(AttentionConfig)) else span.start
            arrays["attention_mask"] = layout.mask[:, first : span.stop]
        return {name: array.astype(np.int64) for name, array in arrays.items()}

    def run(
        self,
        tokens: np.ndarray,
        *,
        layout: Layout = PLAIN,
        inputs: Trace | None = None,
        cached: bool = False,
    ) -> Trace:
        accepted = accepted_arguments(self._model)
        keyword = next((name for name in _CACHE_ARGUMENTS if name in accepted), None)
        if keyword is None:
            raise InputError(f"{type(self._model).__name__} takes no cache; compare it with taps=")
        names = [*map(residual_before, range(len(self._config.stack) + 1)), "final_norm"]
        cache, traces = None, []
        with borrowed(self._model):  # Which also removes the hooks.
            self._add_hooks()
            for span in call_slices(tokens.shape[1], cached=cached):
                self._taps = {}
                self._inputs = (
                    {n: torch.tensor(inputs[n][:, span]) for n in names} if inputs else {}
                )
                self._real = torch.tensor(layout.real(tokens.shape)[:, span, None])
                ids = torch.tensor(tokens[:, span]).to(self._device, torch.long)
                arrays = self._layout_arguments(layout, tokens.shape, span).items()
                options = {k: torch.tensor(x).to(self._device) for k, x in arrays if k in accepted}
                out = self._model(ids, use_cache=cached, **{keyword: cache}, **options)
                cache = out.get(keyword)
                traces.append(to_trace(self._taps | {"logits": out.logits}))
        return concatenate_traces(traces)
