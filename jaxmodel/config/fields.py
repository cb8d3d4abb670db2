"""The annotations of config fields: which values each takes, and what changing it does."""

import dataclasses
import enum
import math
from collections.abc import Mapping
from typing import Annotated, TypeVar

AUTO = -1
"""A size that follows from the other sizes."""

MAX_SIZE = 2**24
MAX_LAYERS = 4096
LARGEST = 1e300


@dataclasses.dataclass(frozen=True)
class Range:
    """The values that a number may take, both ends included."""

    low: float
    high: float
    wording: str
    auto: bool = False


Size = Annotated[int, Range(1, MAX_SIZE, f"from 1 to {MAX_SIZE}")]
AutoSize = Annotated[int, Range(1, MAX_SIZE, f"from 1 to {MAX_SIZE}", auto=True)]
Length = Annotated[int, Range(1, 2**31 - 1, "from 1 to 2147483647")]
Count = Annotated[int, Range(0, 2**63 - 1, "0 or more")]
Positive = Annotated[float, Range(math.ulp(0), LARGEST, "above 0 and finite")]
NonNegative = Annotated[float, Range(0, LARGEST, "0 or more, and finite")]
Bound = Annotated[float, Range(0, math.inf, "0 or more")]
Rate = Annotated[float, Range(0, math.nextafter(1, 0), "at least 0 and below 1")]


@dataclasses.dataclass(frozen=True, eq=False)
class OneOf:
    """The field takes any config in this table, by its kind. The table may still grow."""

    kinds: Mapping[str, type]


class Effect(enum.Enum):
    """What changing a field changes. A field that states no effect changes the function."""

    FUNCTION = "the logits that the same weights give"
    TRAINING = "only how the model is trained"
    SPEED = "only speed, memory and rounding"
    INDIRECT = "what follows from it, which is compared in its place"
    LAYERS = "which layers there are; they are compared one by one"


class Rewrite(enum.Enum):
    """How an export can change a field and keep the function, by writing other weights."""

    SWITCH_ON = "zeros stand in for the part"
    SWITCH_OFF = "the weights are written out in full"
    EITHER_WAY = "the weights are reordered or rescaled"


_Value = TypeVar("_Value")
ForTraining = Annotated[_Value, Effect.TRAINING]
ForSpeed = Annotated[_Value, Effect.SPEED]
Indirect = Annotated[_Value, Effect.INDIRECT]
ForLayers = Annotated[_Value, Effect.LAYERS]
Bias = Annotated[bool, Rewrite.SWITCH_ON]


def or_auto(size: int, derived: int) -> int:
    """`size`, or `derived` where it was left to follow from the other sizes."""
    return derived if size == AUTO else size
