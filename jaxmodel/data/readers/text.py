"""Plain text: one document for each file."""

from collections.abc import Iterator
from pathlib import Path

from jaxmodel.data.readers.base import Document, text_chunks

_MAX_CHARACTERS = 1 << 20


def read(path: Path) -> Iterator[Document]:
    """A long file is cut at the last line end within each 2**20 characters."""
    text = ""
    for chunk in text_chunks(path):
        text += chunk
        while len(text) > _MAX_CHARACTERS:
            end = text.rfind("\n", 0, _MAX_CHARACTERS) + 1 or _MAX_CHARACTERS
            yield Document(text[:end], str(path))
            text = text[end:]
    yield Document(text, str(path))
