"""transformers as the candidate: its own modules, tapped by hooks under our names."""

import contextlib
import functools
import inspect
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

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
from parity.findings import WeightDifference
from parity.sides.pytorch import to_trace, with_noise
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


class Transformers:
    """A `Candidate`. Without a Hugging Face `folder`, it runs an export of the model."""

    name, drafts = "transformers", False

    def __init__(
        self, stored: StoredModel, folder: Path | None, *, device: torch.device, dtype: str
    ) -> None:
        library = import_extra("transformers", "dev", "--against transformers")
        self._description = f"transformers {library.__version__} on {device}, {dtype}"
        with contextlib.ExitStack() as stack:
            if folder is None:
                scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
                folder = Path(stack.enter_context(scratch)) / "model"
                write_model(stored, folder, format="hf", drop_mtp=True)
                self._description += ", exported"
            self._folder_config = open_config(folder)[1]
            self._model, self._loading = library.AutoModelForCausalLM.from_pretrained(
                folder,
                dtype=getattr(torch, dtype),
                experts_implementation="eager",  # The default refuses widths that are unaligned.
                trust_remote_code=False,
                output_loading_info=True,
            )
        self._model.to(device).eval()
        self._config, self._device = stored.config, device
        self._taps: dict[str, Tensor] = {}
        self._inputs: dict[str, Tensor] = {}
        self._tapped_branches: list[nn.Module] = []
        self._add_hooks(stored.config)

    def describe(self) -> str:
        return self._description

    def gradients(self, tokens: np.ndarray) -> dict[str, np.ndarray]:
        return {}

    def with_noise(self, size: float, seed: int) -> contextlib.AbstractContextManager[None]:
        return with_noise(self._tapped_branches, size, seed)

    def decodes_like_a_full_pass(self, length: int) -> bool:
        """It chooses the rotary table again in each call, and keeps keys of the earlier ones."""
        prompt = call_slices(length, cached=True)[0].stop
        return all(
            np.array_equal(first, last)
            for branch in self._folder_config.distinct_branches
            for rope in branch.ropes
            for first, last in zip(
                *(rope.table(rope.width, n) for n in (prompt, length)), strict=True
            )
        )

    def unloaded_weights(self) -> list[WeightDifference]:
        detail = "transformers did not find it, and drew it at random"
        return [
            WeightDifference(key, math.inf, 0, detail)
            for key in sorted(self._loading["missing_keys"])
        ]

    def notes(self, length: int, *, cache_fails: bool) -> list[str]:
        if not self.decodes_like_a_full_pass(length):
            return [
                "transformers' decoding is not compared: at this length, it changes the rotary "
                "table between steps."
            ]
        limits = {mixer.dt_limit for mixer in self._config.branches(Mamba2Config)}
        if cache_fails and limits - {Mamba2Config.dt_limit}:
            return ["transformers 5.27 applies dt_limit in its scan, but not when it decodes."]
        return []

    def _add_hooks(self, config: ModelConfig) -> None:
        base = self._model.base_model
        starts = [
            (layer, start)
            for layer in base.layers
            for start in (layer, *_children(layer, _SECOND_NORMS))
        ]
        if len(starts) != len(config.stack):
            raise InputError(
                f"the {len(starts)} residual steps of transformers' {type(base).__name__} do not "
                f"match the {len(config.stack)} layers here; compare with --against torch"
            )
        (final_norm,) = _children(base, _FINAL_NORMS)
        for index, start in enumerate([*(start for _, start in starts), final_norm]):
            hook = functools.partial(self._on_residual, residual_before(index))
            start.register_forward_pre_hook(hook, with_kwargs=True)
        final_norm.register_forward_hook(lambda _, __, y: self._tap_and_replace("final_norm", y))
        for index, (layer, _) in enumerate(starts):
            for name, child, scale in self._branches(layer, index):
                self._tapped_branches.append(child)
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
            x.copy_(self._inputs[name])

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

    @torch.no_grad()
    def run(
        self, tokens: np.ndarray, *, inputs: Trace | None = None, cached: bool = False
    ) -> Trace:
        accepted = inspect.signature(self._model.forward).parameters
        keyword = next(name for name in _CACHE_ARGUMENTS if name in accepted)
        names = [*map(residual_before, range(len(self._config.stack) + 1)), "final_norm"]
        cache, traces = None, []
        for span in call_slices(tokens.shape[1], cached=cached):
            self._taps = {}
            self._inputs = {n: torch.tensor(inputs[n][:, span]) for n in names} if inputs else {}
            ids = torch.tensor(tokens[:, span]).to(self._device, torch.long)
            options: dict[str, object] = {keyword: cache}
            if "position_ids" in accepted:  # Left alone, Bamba restarts them in every call.
                positions = torch.arange(span.start, span.stop, device=self._device)
                options["position_ids"] = positions.expand_as(ids)
            out = self._model(ids, use_cache=cached, **options)
            cache = out.get(keyword)
            traces.append(to_trace(self._taps | {"logits": out.logits}))
        return concatenate_traces(traces)
