"""Gradients and whole training steps beside transformers', and how cost grows with length."""

import statistics
import tempfile
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import torch
import transformers
from flax import nnx

import jaxmodel
from benchmarks.harness import Row, Work, compare, grid, interleaved
from jaxmodel import train
from jaxmodel.config import ModelConfig, OptimizerConfig, RunConfig

VOCAB = 2048
# So small that both models stay where they began, and their losses can be compared at any step.
RATE = 1e-12


def hybrid(hidden: int, pattern: str = "ME*E") -> ModelConfig:
    """A `granitemoehybrid` with 8 experts, of which a token takes 2."""
    return ModelConfig.from_dict(
        {
            "pattern": pattern,
            "hidden_size": hidden,
            "vocab_size": VOCAB,
            "tied_head": True,
            "attention": {"heads": hidden // 64, "kv_heads": hidden // 128},
            "moe": {"expert": {"width": hidden}, "shared": {"width": hidden}},
        }
    )


def mamba2(hidden: int, layers: int, vocab: int) -> ModelConfig:
    """Layers of the published Mamba2 models: 130m at a hidden size of 768, and 370m at 1024."""
    return ModelConfig(
        pattern="M" * layers,
        hidden_size=hidden,
        vocab_size=vocab,
        tied_head=True,
        mamba2={"groups": 1},
    )


def our_work(config: ModelConfig, tokens: np.ndarray, folder: str, update: bool) -> Work:
    """The loss and its gradients or, with `update`, a whole AdamW step."""
    run = RunConfig(model=config, optimizer=OptimizerConfig(lr=RATE))
    state, step = train.init_state(run), train.make_train_step(run)
    jaxmodel.save(state.model, folder, format="hf")
    gradients = jax.jit(jax.grad(jaxmodel.loss, has_aux=True))

    def work() -> jax.Array:
        nonlocal state
        if update:
            state, metrics = jax.block_until_ready(step(state, {"tokens": tokens}))
        else:
            _, metrics = jax.block_until_ready(gradients(state.model, {"tokens": tokens}))
        return metrics["cross_entropy"]

    return work


def their_steps(model: Any, tokens: np.ndarray, update: bool) -> dict[str, Work]:
    """The same at each chunk size and way of running the experts."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = model.to(device).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=RATE, fused=True)
    ids = torch.tensor(tokens, device=device).long()

    def at(chunk: int, experts: str = "") -> Work:
        def work() -> float:
            if experts:
                model.set_experts_implementation(experts)
            for module in model.modules():
                if hasattr(module, "chunk_size"):
                    module.chunk_size = chunk
            loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
            if update:
                torch.nn.utils.clip_grad_norm_(trained, 1.0)
                optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        return work

    if model.config.model_type == "mamba2":
        return {f"chunk {chunk}": at(chunk) for chunk in (64, 128)}
    settings = ((64, "grouped_mm"), (128, "grouped_mm"), (64, "eager"))
    return {f"chunk {chunk}, {experts}": at(chunk, experts) for chunk, experts in settings}


def race(title: str, config: ModelConfig, shape: tuple[int, int], update: bool = False) -> Row:
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=shape, dtype=np.int32)
    load = transformers.AutoModelForCausalLM.from_pretrained
    with tempfile.TemporaryDirectory() as folder:
        return compare(
            f"{title}, hidden {config.hidden_size}, {shape[0]} x {shape[1]} tokens",
            our_work(config, tokens, folder, update),
            {"transformers": their_steps(load(folder), tokens, update)},
            flops=jaxmodel.config.flops_per_token(config, shape[1]) * tokens.size,
        )


def step_rows() -> Iterator[Row]:
    title = "Loss and gradients, Mamba2"
    cases = [(768, 4, 4096, (1, 1024)), (1024, 2, 4096, (4, 256)), (768, 2, 50288, (1, 512))]
    yield from grid(
        title,
        (
            race(
                f"{title}, {layers} layers, vocabulary {vocab}",
                mamba2(hidden, layers, vocab),
                shape,
            )
            for hidden, layers, vocab, shape in cases
        ),
    )
    title, shapes = (
        "Loss and gradients, hybrid MoE",
        [(256, (1, 2048)), (512, (2, 1024)), (768, (8, 128))],
    )
    yield from grid(title, (race(title, hybrid(hidden), shape) for hidden, shape in shapes))
    title, shapes = "AdamW step, hybrid MoE", [(256, (1, 512)), (512, (2, 1024))]
    yield from grid(title, (race(title, hybrid(hidden), shape, True) for hidden, shape in shapes))


def growth_rows() -> Iterator[Row]:
    for name, pattern in (("Mamba2", "MM"), ("Attention", "*")):
        model = jaxmodel.Model(hybrid(256, pattern), rngs=nnx.Rngs(0))
        gradient = jax.jit(jax.grad(lambda model, x: jaxmodel.loss(model, {"tokens": x})[0]))
        inputs = [np.zeros((1, length), np.int32) for length in (2048, 20480)]
        programs = [gradient.lower(model, x).compile() for x in inputs]
        short, long = (program.memory_analysis().temp_size_in_bytes for program in programs)
        yield Row(f"{name} model, 2K to 20K tokens: memory", long / short, "x")
        if name == "Mamba2":
            works = [
                jax.tree_util.Partial(p, model, x) for p, x in zip(programs, inputs, strict=True)
            ]
            short, long = map(statistics.median, interleaved(*works))
            yield Row(f"{name} model, 2K to 20K tokens: time", long / short, "x")


def rows() -> Iterator[Row]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    yield from step_rows()
    yield from growth_rows()
