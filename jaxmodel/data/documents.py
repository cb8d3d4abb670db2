"""Documents from text files, JSON Lines and folders of them, as people really save them."""

import contextlib
import glob
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxmodel.errors import InputError, notice
from jaxmodel.files import PathLike, is_remote, local_path, sniff_encoding

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_JSON_START = re.compile(r'\s*\{.{0,500}?"(text|messages)"\s*:')
_ROLES = ("system", "user", "assistant", "tool")
# A tokenizer needs about a hundred bytes for each character that it is given at once.
_LONGEST_TEXT = 1 << 20


class Document(NamedTuple):
    """A text or a conversation's messages, and the place that errors name."""

    content: str | list[dict[str, Any]]
    where: str


@contextlib.contextmanager
def _open(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    """The file's bytes, unpacked if it is gzipped."""
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}); copy it again") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None


def _is_text(path: Path) -> bool:
    with _open(path) as file:
        head = file.read(4096)
    return "\0" not in head.decode(sniff_encoding(head[:512]), errors="ignore")


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The files that are not hidden, by name. Links are followed, though not in a circle."""
    if folder.resolve() in above:
        return
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}; check the path") from None
    for path in (folder / name for name in names if not name.startswith(".")):
        if path.is_dir():
            yield from _walk(path, above | {folder.resolve()})
        else:
            yield path


def _folder_files(folder: Path, exclude: Sequence[PathLike]) -> list[Path]:
    files = list(_walk(folder, frozenset(local_path(path).resolve() for path in exclude)))
    for path in files:
        if path.suffix == ".idx" and path.with_suffix(".bin").exists():
            raise InputError(f"{folder} holds token files; name the prefix, {path.with_suffix('')}")
    texts = [path for path in files if path.is_file() and _is_text(path)]
    if not texts:
        raise InputError(f"{folder} holds no text files; name text, JSON Lines or a .bin prefix")
    if skipped := sorted(set(files) - set(texts)):
        notice(f"{folder}: skipped {len(skipped)} file(s) that are not text, such as {skipped[0]}")
    return texts


def label(paths: Sequence[str]) -> str:
    """What messages call several paths together."""
    return paths[0] if len(paths) == 1 else f"{paths[0]} (and {len(paths) - 1} more)"


def find_files(paths: Sequence[str], *, exclude: Sequence[PathLike] = ()) -> list[Path]:
    """The text and JSON Lines files that these files and folders stand for."""
    files = []
    for name in paths:
        path = local_path(name)
        if is_remote(name):
            raise InputError(f"{name} is not a local path; copy or mount the data on each host")
        if not name or not os.path.exists(path):
            near = sorted(glob.glob(f"{glob.escape(str(path))}*.idx")) if name else []
            fix = f"did you mean {near[0].removesuffix('.idx')}?" if near else "check the path"
            raise InputError(f"there is no file, folder or .bin/.idx prefix {name!r}; {fix}")
        if path.is_dir():
            files += _folder_files(path, exclude)
        elif not path.is_file():
            raise InputError(f"{name} is a pipe or a device; save the data to a file")
        elif _is_text(path):
            files.append(path)
        else:
            raise InputError(
                f"{name} is not text: it has zero bytes in it; name text or JSON Lines"
            )
    return files


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _lines(path: Path, *, longest: int = -1) -> Iterator[tuple[int, str]]:
    """Numbered lines as `files.decode_text` would give them, without holding the whole file."""
    with _open(path) as file:
        encoding = sniff_encoding(file.read(512))
        file.seek(0)
        # Decoding runs a block ahead, so a bad byte is let through and found in its own line.
        errors = "surrogateescape" if encoding == "utf-8-sig" else "surrogatepass"
        number = 1
        with contextlib.suppress(UnicodeError), io.TextIOWrapper(file, encoding, errors) as text:
            while _is_unicode(line := text.readline(longest)):
                if not line:
                    return
                yield number, line
                number += line.endswith("\n")
    name = encoding.removesuffix("-sig").upper()
    raise InputError(f"{path}, line {number}: not valid {name}; save the file as UTF-8")


def _text_documents(path: Path) -> Iterator[Document]:
    lines: list[str] = []
    size = 0
    for number, line in _lines(path, longest=_LONGEST_TEXT):
        if number == 1 and _JSON_START.match(line):
            notice(f"{path} looks like JSON Lines, and is read as plain text; name it *.jsonl")
        if size + len(line) > _LONGEST_TEXT:
            yield Document("".join(lines), str(path))
            lines, size = [], 0
        lines.append(line)
        size += len(line)
    yield Document("".join(lines), str(path))


def _messages(value: object, where: str) -> list[dict[str, Any]]:
    if not isinstance(value, list):
        raise InputError(f'{where}: "messages" must be a list')
    for number, message in enumerate(value, 1):
        if not isinstance(message, dict) or not all(
            isinstance(message.get(key), str) for key in ("role", "content")
        ):
            raise InputError(f'{where}: message {number} needs a "role" and a "content", as text')
        role = message["role"]
        if role not in _ROLES:
            if (meant := role.strip().lower()) in _ROLES:
                raise InputError(
                    f"{where}: message {number} has the role {role!r}; write {meant!r}"
                )
            notice(f"a chat has the unknown role {role!r}; only 'assistant' turns are learnt")
        if message.get("weight", 1) != 1:
            notice('the "weight" of a message has no effect; every assistant turn is learnt')
    if not any(message["role"] == "assistant" for message in value):
        raise InputError(f'{where}: no message has the role "assistant", so nothing can be learnt')
    return value


def _json_document(line: str, where: str, key: str) -> Document:
    if line.startswith("["):
        raise InputError(f"{where}: a JSON array; jq -c '.[]' writes one object on each line")
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise InputError(f"{where}: not JSON ({reason}); write one object on each line") from None
    if not isinstance(record, dict):
        raise InputError(f"{where}: not a JSON object; write one object on each line")
    if "\\u" in line and not _is_unicode(json.dumps(record, ensure_ascii=False)):
        raise InputError(f"{where}: holds half of a surrogate pair; repair or remove the line")
    if key == "text" and "messages" in record:
        if record.get("tools"):
            notice('the "tools" of a chat are not passed to its template')
        return Document(_messages(record["messages"], where), where)
    if key not in record:
        raise InputError(
            f'{where}: has neither "{key}" nor "messages", only {list(record)[:8]}; '
            "rename the key, or use jaxmodel tokenize --json-key"
        )
    if not isinstance(record[key], str):
        raise InputError(f'{where}: "{key}" must be a string, not {json.dumps(record[key])[:40]}')
    return Document(record[key], where)


def _json_documents(path: Path, key: str) -> Iterator[Document]:
    for number, line in _lines(path):
        # Files that were joined with `cat` keep their byte-order marks.
        if line := line.lstrip("\ufeff").strip():
            yield _json_document(line, f"{path}, line {number}", key)


def is_json_lines(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(_JSON_SUFFIXES)


def read_documents(path: Path, *, json_key: str = "text") -> Iterator[Document]:
    """One document for each JSON line, or for each text file (and each 2**20 characters of it)."""
    documents = _json_documents(path, json_key) if is_json_lines(path) else _text_documents(path)
    return (document for document in documents if document.content)
