"""The bridge's weights: loading them beside transformers, int8 beside float32, and a rank's share.

This downloads 3 GB, and needs about 12 GB of memory.
"""

import functools
import gc
import multiprocessing
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import transformers

import torch_bridge
from benchmarks.harness import Row, compare
from benchmarks.pretrained import MODELS, NEW
from jaxmodel import formats
from jaxmodel.config import ModelConfig
from jaxmodel.config.weights import weight_shapes
from torch_bridge.device import choose_device

TEXT = Path(__file__).parents[1] / "LICENSE"
SCORED, PREFILL = 1024, 512
DENSE_HYBRID = ModelConfig(
    pattern="M-M*-",
    hidden_size=1024,
    vocab_size=32768,
    attention={"heads": 16, "kv_heads": 4},
)


def rows() -> Iterator[Row]:
    transformers.logging.disable_progress_bar()
    yield _share_of_a_rank(2)
    yield _loading("Granite 1B MoE")
    for title, source in MODELS.items():
        yield from _int8(title, source)
        gc.collect()


def _loading(title: str) -> Row:
    """Each side ends with one token's logits, so that nothing can be left unread."""
    source, device = MODELS[title], choose_device().device
    token = torch.tensor([[1]], device=device)

    @torch.no_grad()
    def ours() -> torch.Tensor | None:
        gc.collect()
        return torch_bridge.load(source)(token).logits

    @torch.no_grad()
    def theirs() -> torch.Tensor:
        gc.collect()
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        return model.to(device)(token).logits

    return compare(f"{title}, bridge loading into float32", ours, {"transformers": theirs})


def _int8(title: str, source: str) -> Iterator[Row]:
    floats, int8 = (torch_bridge.load(source, quantize=kind) for kind in (None, "int8"))
    ids = np.array(formats.Tokenizer(floats.assets).encode(TEXT.read_text()))[: SCORED + 1]
    before, after = (torch_bridge.perplexity(model, ids).perplexity for model in (floats, int8))
    yield Row(
        f"{title}, int8 perplexity above float32's {before:.2f}", 100 * (after / before - 1), "%"
    )
    yield Row(f"{title}, int8 size", 100 * _bytes(int8) / _bytes(floats), "% of float32")
    for work, shape, new in (
        ("decoding, batch 1", (1, 1), NEW),
        ("decoding, batch 8", (8, 1), NEW // 4),
        (f"prefill of {PREFILL}", (1, PREFILL), 1),
    ):
        tokens = np.resize(ids, shape)
        ours, peer = (
            functools.partial(model.generate, tokens, max_new_tokens=new)
            for model in (int8, floats)
        )
        # The rounded weights may choose other tokens; the perplexity above is their check.
        yield compare(f"{title}, int8 {work}", ours, {"our float32": peer}, tolerance=None)


def _share_of_a_rank(count: int) -> Row:
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(count) as pool,
    ):
        held = pool.map(functools.partial(_rank_bytes, f"{folder}/store", count), range(count), 1)
    share = 100 * max(held) / _bytes(_dense_hybrid())
    return Row(f"Dense hybrid, held by each of {count} ranks", share, "%")


def _rank_bytes(store: str, count: int, rank: int) -> int:
    dist.init_process_group("gloo", f"file://{store}", world_size=count, rank=rank)
    try:
        return _bytes(_dense_hybrid(dist.group.WORLD))
    finally:
        dist.destroy_process_group()


def _dense_hybrid(group: "dist.ProcessGroup | None" = None) -> torch_bridge.Model:
    shapes = weight_shapes(DENSE_HYBRID)
    stored = formats.StoredModel(DENSE_HYBRID, lambda name: np.zeros(shapes[name], np.float32))
    return torch_bridge.Model.from_stored(stored, device="cpu", group=group)


def _bytes(model: torch_bridge.Model) -> int:
    storages = [weight.untyped_storage() for weight in model.parameters()]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
