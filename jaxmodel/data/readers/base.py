"""What all readers share: what they yield, and access to a file's contents."""

import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxmodel.data.chat.conversations import Conversation
from jaxmodel.support.errors import InputError
from jaxmodel.support.files import decode_chunks

_CHUNK_BYTES = 1 << 18
_ZSTD_CHUNK_BYTES = 1 << 12  # Small, since all that it expands to is in memory at once.
_ZSTD_WINDOW = 1 << 31  # What `zstd --long=31` needs. Only the file's own window is allocated.
_ZSTD_MAGIC = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # The second is pzstd's.


class Document(NamedTuple):
    """A text or a conversation. `where` is its file and line, for error messages."""

    content: str | Conversation
    where: str


class Located(NamedTuple):
    """A record's values by column, and its file and line or row."""

    record: dict[str, Any]
    where: str


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[io.BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}); copy it again") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None


def is_zstd(path: Path) -> bool:
    with _opened(path) as file:
        return _ZSTD_MAGIC.match(file.read(4)) is not None


def byte_chunks(path: Path, size: int = _CHUNK_BYTES) -> Iterator[bytes]:
    """The file's bytes, unpacked if gzip or Zstandard packed them, `size` or fewer at a time."""
    with _opened(path) as file:
        magic = file.peek(4)[:4]
        if _ZSTD_MAGIC.match(magic):
            for data in _zstd_chunks(file, path):
                yield from (data[at : at + size] for at in range(0, len(data), size))
        else:
            stream = gzip.GzipFile(fileobj=file) if magic[:2] == b"\x1f\x8b" else file
            yield from iter(lambda: stream.read(size), b"")


def _zstd_chunks(file: io.BufferedReader, path: Path) -> Iterator[bytes]:
    """Frame by frame, since the library's own reader takes a file that is cut short for whole."""
    import zstandard

    library = zstandard.ZstdDecompressor(max_window_size=_ZSTD_WINDOW)
    try:
        data = b""
        while data := data or file.read(_ZSTD_CHUNK_BYTES):
            frame = library.decompressobj()
            yield frame.decompress(data)
            while not frame.eof:
                if not (data := file.read(_ZSTD_CHUNK_BYTES)):
                    raise zstandard.ZstdError("it ends early")
                yield frame.decompress(data)
            data = frame.unused_data
    except zstandard.ZstdError as error:
        raise InputError(f"{path} is a damaged Zstandard file ({error}); copy it again") from None


def text_chunks(path: Path) -> Iterator[str]:
    """The file's text, a bounded piece at a time."""
    return decode_chunks(byte_chunks(path), path)


def text_lines(path: Path) -> Iterator[str]:
    """The file's lines, without their ends."""
    pieces: list[str] = []
    for chunk in text_chunks(path):
        *line_ends, rest = chunk.split("\n")
        for end in line_ends:
            yield "".join([*pieces, end])
            pieces = []
        pieces.append(rest)
    yield "".join(pieces)
