"""Reading compiled HLO text: which instructions run, and how often in one call."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_HEADER = re.compile(r"^(ENTRY )?%(\S+) \(.*\{$", re.M)
_START = re.compile(r"^  (?:ROOT )?%", re.M)
_INSTRUCTION = re.compile(r"(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)", re.S)
_ARRAY = re.compile(r"\b(pred|[a-z]+[0-9]+)\w*\[([0-9,]*)\]")
_CALLS = re.compile(r"\b(?:calls|body|to_apply|(?:true|false)_computation)=%([\w.-]+)")
# The dispatch runs these only when routing is skewed.
_EXTRA_ROUNDS = "extra_rounds/while"


class Shape(NamedTuple):
    dtype: str
    dims: tuple[int, ...]

    @property
    def bytes(self) -> int:
        bits = re.search(r"[0-9]+", self.dtype)
        return math.prod(self.dims) * (int(bits[0]) if bits else 8) // 8


@dataclasses.dataclass
class Instruction:
    """`results` has one shape, or those of a tuple. `rest` is the text after the operands."""

    name: str
    opcode: str
    results: list[Shape]
    operands: list["Instruction"]
    argument: str
    rest: str
    computation: str

    def attribute(self, pattern: str) -> str:
        """The first group of a pattern in `rest`, or nothing."""
        found = re.search(pattern, self.rest)
        return found[1] if found else ""

    @property
    def origin(self) -> str:
        """The JAX operation that it came from, with its named scopes."""
        return self.attribute(r'op_name="([^"]*)"')


def executed(text: str) -> Iterator[tuple[Instruction, int]]:
    """Each instruction, with how many times one call runs it at balanced routing.

    The compiler's own cost analysis counts a loop's body once, whatever its trips.
    """
    headers = list(_HEADER.finditer(text))
    ends = [header.start() for header in headers[1:]] + [len(text)]
    bodies = {h[2]: text[h.end() : end] for h, end in zip(headers, ends, strict=True)}

    def walk(name: str, count: int) -> Iterator[tuple[Instruction, int]]:
        for instruction in _parse(name, bodies[name]):
            yield instruction, count
            times = count
            if instruction.opcode == "while":
                parts = (instruction.attribute(rf"{p}=%([\w.-]+)") for p in ("condition", "body"))
                times *= _trips(instruction, *(_parse(part, bodies[part])[-1] for part in parts))
            callees = _CALLS.findall(instruction.rest)
            callees += re.findall(r"%([\w.-]+)", instruction.attribute(r"computations=\{(.*?)\}"))
            for callee in callees if times else ():
                yield from walk(callee, times)

    return walk(next(header[2] for header in headers if header[1]), 1)


def _parse(computation: str, body: str) -> list[Instruction]:
    found: dict[str, Instruction] = {}
    for text in _START.split(body)[1:]:
        if match := _INSTRUCTION.match(text):
            name, types, opcode, argument, rest = match.groups()
            results = [
                Shape(dtype, tuple(int(size) for size in dims.split(",") if size))
                for dtype, dims in _ARRAY.findall(types)
            ]
            operands = [found[n] for n in re.findall(r"%([\w.-]+)", argument) if n in found]
            found[name] = Instruction(name, opcode, results, operands, argument, rest, computation)
    return list(found.values())


def _trips(loop: Instruction, test: Instruction, results: Instruction) -> int:
    """A counter runs up to a constant. A loop whose length is data counts once."""
    if loop.origin.endswith(_EXTRA_ROUNDS):
        return 0
    if known := loop.attribute(r'"known_trip_count":\{"n":"([0-9]+)"'):
        return int(known)
    if test.opcode != "compare" or "direction=LT" not in test.rest:
        return 1
    counter, bound = test.operands
    place = counter.attribute(r"index=([0-9]+)")
    if bound.opcode != "constant" or not place:
        return 1
    # The compiler's own loops, which overlap a matmul with its gather, step by two.
    first, step = (_constant_part(x.operands[int(place)]) for x in (loop.operands[0], results))
    return -(-(int(bound.argument) - first) // max(step, 1))


def _constant_part(value: Instruction) -> int:
    """The constants in a sum."""
    if value.opcode in ("add", "copy"):
        return sum(map(_constant_part, value.operands))
    return int(value.argument) if value.opcode == "constant" else 0
