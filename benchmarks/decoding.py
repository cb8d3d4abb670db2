"""Prefill and decoding of a small hybrid MoE, in both frameworks, beside transformers."""

import contextlib
import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import transformers
from flax import nnx

import jaxmodel
import torch_bridge
from benchmarks.harness import Row, compare, grid
from jaxmodel.model.weights import to_stored

HYBRID = {
    "hidden_size": 256,
    "vocab_size": 4096,
    "num_hidden_layers": 4,
    "max_position_embeddings": 8192,
    "layer_types": ["mamba", "mamba", "attention", "mamba"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "position_embedding_type": "rope",
    "mamba_n_heads": 8,
    "mamba_d_head": 64,
    "mamba_d_state": 64,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "intermediate_size": 256,
    "shared_intermediate_size": 256,
    "initializer_range": 0.05,  # At the default, greedy decoding soon repeats one token.
}
PROMPT, NEW = 16, 64
PREFILLS = ((1, 1024), (8, 256), (1, 4096))
EXPERT_KERNELS = ("eager", "grouped_mm")


@contextlib.contextmanager
def hybrid_folder() -> Iterator[str]:
    """`HYBRID` with seeded weights, as transformers saves it."""
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.GraniteMoeHybridConfig(**HYBRID)
        transformers.GraniteMoeHybridForCausalLM(config).save_pretrained(folder)
        yield folder


def rows() -> Iterator[Row]:
    with hybrid_folder() as folder:
        model, twin = jaxmodel.load(folder), torch_bridge.load(folder)
        peers = {
            (chunk, kernel): load_peer(
                folder, twin.device, mamba_chunk_size=chunk, experts_implementation=kernel
            )
            for chunk in (16, 64, 256)
            for kernel in EXPERT_KERNELS
        }

    def race(title: str, ours: Any, shape: tuple[int, int], new: int) -> Row:
        tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=shape)
        settings = {
            f"chunk {chunk}, {kernel} experts": functools.partial(peer, tokens, new)
            for (chunk, kernel), peer in peers.items()
            if (chunk == PROMPT) == (shape[1] == PROMPT)
        }
        work = functools.partial(ours.generate, tokens, max_new_tokens=new)
        return compare(f"Hybrid MoE, {title}", work, {"transformers": settings}, tolerance=0)

    for name, ours in (("JAX", model), ("bridge", twin)):
        for batch in (1, 8):
            yield race(f"{name} decoding, batch {batch}", ours, (batch, PROMPT), NEW)
        prefills = (
            race("{} prefill, {} x {} tokens".format(name, *x), ours, x, 1) for x in PREFILLS
        )
        yield from grid(f"Hybrid MoE, {name} prefill", prefills)
    yield from _growth()


def load_peer(source: str, device: torch.device, **options: Any) -> Callable[..., torch.Tensor]:
    """transformers' greedy `generate` in float32, with no stop token, as `(tokens, new, mask)`."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(source, dtype=torch.float32, **options).to(device)
    model.generation_config = transformers.GenerationConfig(do_sample=False)

    @torch.inference_mode()
    def generate(tokens: np.ndarray, new: int, real: np.ndarray | None = None) -> torch.Tensor:
        prompts = torch.from_numpy(tokens).to(device)
        mask = torch.ones_like(prompts) if real is None else torch.tensor(real).long().to(device)
        return model.generate(prompts, attention_mask=mask, max_new_tokens=new).cpu()

    return generate


def _growth() -> Iterator[Row]:
    config = jaxmodel.ModelConfig(pattern="MMMM", hidden_size=256, mamba2={"d_state": 64})
    model = jaxmodel.Model(config, rngs=nnx.Rngs(0))
    for name, ours in (
        ("JAX", model),
        ("bridge", torch_bridge.Model.from_stored(to_stored(model))),
    ):
        growth = statistics.median(
            _step_seconds(ours, 8192) / _step_seconds(ours, 128) for _ in range(7)
        )
        title = f"Mamba2, {name}: time of a decoded token after 8192 tokens, over that after 128"
        yield Row(title, growth, "x")


def _step_seconds(model: Any, context: int) -> float:
    """The median time between two tokens, which leaves out prefill and compilation."""
    clock: list[float] = []
    tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=(1, context))
    model.generate(tokens, max_new_tokens=128, on_token=lambda _: clock.append(time.perf_counter()))
    return float(np.median(np.diff(clock)))
