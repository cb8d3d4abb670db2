"""A LoRA step beside our own full step, and beside PEFT's on the same matrices."""

import statistics
import tempfile
from collections.abc import Iterator

import jax
import numpy as np
import peft
import torch
import transformers

import jaxmodel
from benchmarks.harness import Row, Work, compare, grid, interleaved
from benchmarks.training import RATE, hybrid, their_steps
from jaxmodel import train
from jaxmodel.config import LoraConfig, ModelConfig, OptimizerConfig, RunConfig

RANK = 16
# Every projection but the routers, which is what ours adapts by default.
MODULES = ["in_proj", "out_proj", "q_proj", "k_proj", "v_proj", "o_proj"]
MODULES += ["shared_mlp.input_linear", "shared_mlp.output_linear"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def our_step(run: RunConfig, tokens: np.ndarray, folder: str | None = None) -> Work:
    state, step = train.init_state(run), train.make_train_step(run)
    if folder:
        jaxmodel.save(state.model, folder, format="hf")

    def work() -> jax.Array:
        nonlocal state
        state, metrics = jax.block_until_ready(step(state, {"tokens": tokens}))
        return metrics["cross_entropy"]

    return work


def their_model(folder: str) -> torch.nn.Module:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    config = peft.LoraConfig(r=RANK, target_modules=MODULES, target_parameters=EXPERTS)
    return peft.get_peft_model(model, config)


def race(config: ModelConfig, shape: tuple[int, int], shares: list[Row]) -> Row:
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=shape, dtype=np.int32)
    full = RunConfig(model=config, optimizer=OptimizerConfig(lr=RATE))
    what = f"hidden {config.hidden_size}, {shape[0]} x {shape[1]} tokens"
    with tempfile.TemporaryDirectory() as folder:
        ours = our_step(full.replace(lora=LoraConfig(rank=RANK)), tokens, folder)
        lora, whole = map(statistics.median, interleaved(ours, our_step(full, tokens)))
        shares.append(Row(f"LoRA step over a full step, {what}", lora / whole, "x"))
        theirs = their_steps(their_model(folder), tokens, update=True)
        return compare(f"LoRA step, hybrid MoE, {what}", ours, {"PEFT": theirs})


def rows() -> Iterator[Row]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    shares: list[Row] = []
    shapes = [(512, (2, 1024)), (768, (4, 256)), (1024, (1, 512))]
    races = (race(hybrid(hidden), shape, shares) for hidden, shape in shapes)
    yield from grid("LoRA step, hybrid MoE", races)
    yield from shares
