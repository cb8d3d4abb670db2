"""The types of value that a flag takes."""

import ast
import dataclasses
import re
from collections.abc import Callable
from typing import Any

from jaxmodel.config.fields import MAX_LAYERS, MAX_SIZE


@dataclasses.dataclass(frozen=True)
class ValueType:
    """`read` parses one argument or raises `ValueError`. `wording` describes the valid values.

    With `many`, a flag takes one or more arguments, and its value is a tuple.
    """

    wording: str
    read: Callable[[str], Any]
    many: bool = False


def _within(read: Callable[[str], Any], low: float, high: float, wording: str) -> ValueType:
    def checked(word: str) -> Any:
        value = read(word)
        if not low <= value <= high:
            raise ValueError(word)
        return value

    return ValueType(wording, checked)


def _listed(item: ValueType, wording: str) -> ValueType:
    return ValueType(wording, lambda word: tuple(item.read(part) for part in word.split(",")))


def choice(*options: str) -> ValueType:
    wording = f"one of {', '.join(options)}" if options[1:] else options[0]
    return ValueType(wording, lambda word: options[options.index(word)])


def _split(word: str) -> tuple[float, ...]:
    shares = tuple(AMOUNT.read(part) for part in re.split(r"[,/]", word))
    if len(shares) > 3 or not shares[0]:
        raise ValueError(word)
    return shares + (0.0,) * (3 - len(shares))


def _layer_frequency(word: str) -> int | list[int]:
    """A number, or a list expression. Upstream passes this to `eval`; here it is only parsed."""
    if "[" not in word:
        return INTEGER.read(word)

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int(number)) if number <= MAX_LAYERS:
                return number
            case ast.List(elts=items) if all(value(item) in (0, 1) for item in items):
                return [value(item) for item in items]
            case ast.BinOp(op=ast.Add() | ast.Mult()):
                left, right = value(node.left), value(node.right)
                result = left + right if isinstance(node.op, ast.Add) else left * right
                if (result if isinstance(result, int) else len(result)) <= MAX_LAYERS:
                    return result
        raise ValueError(word)

    try:
        return list(value(ast.parse(word.strip(), mode="eval").body))
    except (SyntaxError, TypeError, RecursionError, MemoryError):
        raise ValueError(word) from None


def _window(word: str) -> tuple[int, int]:
    before, after = (int(part) for part in word.strip("()").split(","))
    if not -1 <= before < 2**31 - 1 or after:
        raise ValueError(word)
    return before, after


def _batch_steps(word: str) -> tuple[tuple[int, int], ...]:
    """Pairs such as 2.4B:320, of tokens and of the batch size from then on."""

    def amount(text: str) -> int:
        unit = 1000 ** ("KMBT".find(text[-1:].upper() or "?") + 1)
        return int(AMOUNT.read(text[:-1] if unit > 1 else text) * unit)

    pairs = [entry.split(":") for entry in word.replace(",", " ").split()]
    steps = tuple((amount(tokens), SIZE.read(str(amount(size)))) for tokens, size in pairs)
    if not steps:
        raise ValueError(word)
    return steps


TEXT = ValueType("a word", str)
WORDS = ValueType("one or more words", str, many=True)
SIZE = _within(int, 1, MAX_SIZE, f"a whole number from 1 to {MAX_SIZE}")
LENGTH = _within(int, 1, 2**31 - 1, "a whole number from 1 to 2147483647")
COUNT = _within(int, 0, 2**53, "a whole number, 0 or more")
INTEGER = _within(int, -MAX_SIZE, MAX_SIZE, "a whole number")
NUMBER = _within(float, -1e30, 1e30, "a finite number")
AMOUNT = _within(float, 0, 1e30, "a number, 0 or more")
POSITIVE = _within(float, 1e-300, 1e30, "a number above 0")
SHARE = _within(float, 0, 1, "a number from 0 to 1")
RATE = _within(float, 0, 1 - 2**-53, "a number from 0 to below 1")
COUNTS = _listed(COUNT, "whole numbers joined by commas")
STEPS = ValueType("one or more steps, counted from 1", LENGTH.read, many=True)
RAMP = ValueType("the first batch size, its increment and the samples", COUNT.read, many=True)
BATCH_STEPS = ValueType("pairs of tokens and batch size, as in 0:16 2.4B:320", _batch_steps, True)
FACTORS = _listed(POSITIVE, "numbers above 0 joined by commas")
SPLIT = ValueType("up to three shares such as 969,30,1, the first above 0", _split)
WINDOW = ValueType("the tokens before a query and 0 after it, such as 127,0", _window)
LAYER_FREQUENCY = ValueType("a whole number, or a list such as [0]*3+[1]*5", _layer_frequency)
