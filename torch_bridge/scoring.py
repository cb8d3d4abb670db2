"""Reading a file's documents, and cutting them into windows for perplexity. Needs no PyTorch."""

import collections
import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxmodel.config import ModelConfig
from jaxmodel.data.documents import holds_records, read_documents
from jaxmodel.support.errors import InputError
from jaxmodel.support.files import local_path

DEFAULT_WINDOW = 2048


class Window(NamedTuple):
    """`ids` are the inputs and the last target. The first `seen` targets are already scored."""

    ids: np.ndarray
    seen: int


def window_sizes(config: ModelConfig, window: int | None, stride: int | None) -> tuple[int, int]:
    """The window and the stride, checked and with their defaults."""
    limit = config.max_length
    window = min(DEFAULT_WINDOW, limit or DEFAULT_WINDOW) if window is None else window
    stride = window if stride is None else stride
    if not 0 < stride <= window:
        raise InputError(f"stride ({stride}) must be from 1 to the window ({window})")
    if limit and window > limit:
        raise InputError(f"the window ({window}) must be at most the model's limit of {limit}")
    return window, stride


def window_batches(
    documents: Iterable[np.ndarray], window: int, stride: int, batch_size: int
) -> Iterator[list[Window]]:
    """Batches of windows of equal length: rotary tables may depend on it, and none is padded."""
    waiting: dict[int, list[Window]] = collections.defaultdict(list)
    for ids in documents:
        for start in range(0, max(len(ids) - 1 - window, 0) + stride, stride):
            part = ids[start : start + window + 1]
            waiting[len(part)].append(Window(part, window - stride if start else 0))
            if len(waiting[len(part)]) == batch_size:
                yield waiting.pop(len(part))
    yield from waiting.values()


@contextlib.contextmanager
def _as_file(name: str) -> Iterator[Path]:
    """The path, or a copy of a pipe, which can be read only once."""
    path = local_path(name)
    if not os.path.exists(path) or path.is_file() or path.is_dir():
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="jaxmodel-") as folder:
        copy = Path(folder) / path.name
        try:
            with path.open("rb") as source, copy.open("wb") as target:
                shutil.copyfileobj(source, target)
        except OSError as error:
            raise InputError(f"cannot read {name}: {error.strerror}; check the path") from None
        yield copy


def read_texts(name: str) -> Iterator[str]:
    """A text file whole, or the "text" of each record of JSON or a table."""
    with _as_file(name) as path:
        texts = (_text(*document) for document in read_documents(path))
        yield from texts if holds_records(path) else ["".join(texts)]


def _text(content: object, where: str) -> str:
    if not isinstance(content, str):
        raise InputError(f'{where}: perplexity scores text, not a chat; give each line a "text"')
    return content
