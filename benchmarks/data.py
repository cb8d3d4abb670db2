"""Start-up time, memory and rate of the input pipeline, on sparse token files."""

import struct
import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import Row
from jaxmodel.config.data import DataConfig
from jaxmodel.data import batches, load_data
from jaxmodel.data.blend import Blend

SEQ_LEN, BATCH = 2048, 64


def sparse_pair(prefix: Path, tokens: int) -> str:
    """Documents of 500 tokens on average. The `.bin` is one hole, so it takes no disk."""
    lengths = np.random.default_rng(0).integers(1, 1000, tokens // 500).astype("<i8")
    count = len(lengths)
    with open(f"{prefix}.idx", "wb") as index:
        index.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, count, count + 1))
        index.write(lengths.astype("<i4").data)
        index.write((2 * (np.cumsum(lengths) - lengths)).data)
        index.write(np.arange(count + 1, dtype="<i8").data)
    with open(f"{prefix}.bin", "wb") as data:
        data.truncate(2 * int(lengths.sum()))
    return str(prefix)


def start(paths: tuple[str, ...], tokens: int) -> Iterator[dict[str, np.ndarray]]:
    """Order one epoch's worth of samples, and wait for the first batch."""
    data = load_data(
        DataConfig(paths=paths, eod_id=1),
        seq_len=SEQ_LEN,
        vocab_size=50000,
        train_samples=tokens // SEQ_LEN,
        valid_samples=8 * BATCH,
    )
    stream = batches(data.train, batch_size=BATCH)
    next(stream)
    return stream


def measure(title: str, paths: tuple[str, ...], tokens: int) -> Iterator[Row]:
    began = time.perf_counter()
    stream = start(paths, tokens)
    started = time.perf_counter()
    read = sum(next(stream)["tokens"].size for _ in range(50))
    rate = read / (time.perf_counter() - started)
    del stream
    # Mapped pages belong to the system's file cache, so only allocations are counted.
    tracemalloc.start()
    start(paths, tokens)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    yield Row(f"{title}: time to the first batch", started - began, "s")
    yield Row(f"{title}: peak allocated memory", peak / 1e6, "MB")
    yield Row(f"{title}: reading", rate / 1e6, "M tokens/s")


def blend_start() -> Row:
    weights = np.geomspace(1, 4e4, 100).tolist()  # The least share is 2.5e-6.
    times = []
    for position in np.linspace(10**8, 5 * 10**8 - 1, 9).astype(int).tolist():
        began = time.perf_counter()
        Blend(weights, 5 * 10**8)[position]
        times.append(time.perf_counter() - began)
    title = "A blend of 100 uneven sources, 500 million samples: slowest of 9 starts"
    return Row(title, max(times), "s")


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        small = sparse_pair(Path(folder, "small"), 10**8)
        large = sparse_pair(Path(folder, "large"), 10**9)
        yield from measure("100 million tokens", (small,), 10**8)
        yield from measure("1 billion tokens", (large,), 10**9)
        blend = tuple(word for weight in range(1, 11) for word in (str(weight), small))
        yield from measure("1 billion tokens, blended from 10 files", blend, 10**9)
    yield blend_start()
