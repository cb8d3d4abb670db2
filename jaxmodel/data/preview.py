"""A training example as text, to see what gets loss."""

import itertools
import unicodedata
from collections.abc import Callable, Iterator

import numpy as np

from jaxmodel.data.rows import Example
from jaxmodel.formats.encoder import Encoder
from jaxmodel.formats.stored import Assets

OPEN, CLOSE = "«", "»"
"""What stands around the text that gets loss."""

_CONTEXT_TOKENS = 4
_DIRECTION_MARKS = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}

_Decode = Callable[[list[int], list[int]], str]
"""Given some tokens before them, the text of these tokens."""


def marked_sample(example: Example, assets: Assets) -> str:
    """One row, with `OPEN` and `CLOSE` around what gets loss. Without a tokenizer, it shows ids.

    The text is safe to print: control characters, and the two marks themselves, are escaped.
    """
    decode = _decoder(Encoder(assets)) if assets.get("tokenizer.json") else _as_ids
    real = int(example["mask"].sum()) if "mask" in example else len(example["tokens"])
    lines = [_marked(*document, decode) for document in _documents(example, real)]
    if padding := len(example["tokens"]) - real:
        lines.append(f"({padding} tokens of padding)")
    return "\n".join(lines)


def _documents(example: Example, real: int) -> Iterator[tuple[list[int], list[bool]]]:
    """Each run of tokens in which every target is the next input, and which of them get loss."""
    tokens, targets, weights = (example[key][:real] for key in ("tokens", "targets", "weights"))
    starts = np.flatnonzero(tokens[1:] != targets[:-1]) + 1
    for start, stop in itertools.pairwise([0, *starts, real] if real else []):
        ids = [int(tokens[start]), *targets[start:stop].tolist()]
        yield ids, [False, *(weights[start:stop] > 0).tolist()]


def _marked(ids: list[int], has_loss: list[bool], decode: _Decode) -> str:
    pieces, start = [], 0
    for learnt, run in itertools.groupby(has_loss):
        stop = start + len(list(run))
        text = _printable(decode(ids[max(start - _CONTEXT_TOKENS, 0) : start], ids[start:stop]))
        pieces.append(f"{OPEN}{text}{CLOSE}" if learnt else text)
        start = stop
    return "".join(pieces)


def _as_ids(before: list[int], ids: list[int]) -> str:
    return " " * bool(before) + " ".join(map(str, ids))


def _decoder(encoder: Encoder) -> _Decode:
    def text(ids: list[int]) -> str:
        runs = itertools.groupby(ids, key=lambda i: encoder.backend.id_to_token(i) is not None)
        return "".join(
            encoder.backend.decode(list(run), skip_special_tokens=False)
            if known
            else "".join(f"<id {i}>" for i in run)
            for known, run in runs
        )

    def decode(before: list[int], ids: list[int]) -> str:
        # Some decoders drop the space that a text begins with.
        lead, whole = text(before), text(before + ids)
        return whole[len(lead) :] if whole.startswith(lead) else text(ids)

    return decode


def _printable(text: str) -> str:
    def shown(letter: str) -> str:
        is_control = unicodedata.category(letter) == "Cc" and letter not in "\n\t"
        reorders = unicodedata.bidirectional(letter) in _DIRECTION_MARKS
        return ascii(letter)[1:-1] if is_control or reorders or letter in OPEN + CLOSE else letter

    return "".join(map(shown, text))
