"""Decoding two models from the hub, in both frameworks, beside transformers.

This downloads 3 GB, and needs about 16 GB of memory.
"""

import functools
import gc
from collections.abc import Iterator

import transformers

import jaxmodel
import torch_bridge
from benchmarks.decoding import load_peer
from benchmarks.harness import Row, compare
from jaxmodel.config import count_parameters
from torch_bridge.device import choose_device

MODELS = {
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Granite 1B MoE": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
PROMPT, NEW = "Once upon", 24


def rows() -> Iterator[Row]:
    transformers.logging.disable_progress_bar()
    for title, source in MODELS.items():
        yield from _rows(title, source)
        gc.collect()


def _rows(title: str, source: str) -> Iterator[Row]:
    tokens = transformers.AutoTokenizer.from_pretrained(source)(PROMPT, return_tensors="np")
    peer = functools.partial(load_peer(source, choose_device().device), tokens.input_ids, NEW)
    for name, load in (("JAX", jaxmodel.load), ("bridge", torch_bridge.load)):
        model = load(source)
        yield compare(
            f"{title}, {name} decoding, batch 1",
            functools.partial(model.generate, tokens.input_ids, max_new_tokens=NEW),
            {"transformers": peer},
            target=1.2,
            bytes_moved=4 * NEW * count_parameters(model.config, active=True),
            tolerance=0,
        )
        del model
        gc.collect()
