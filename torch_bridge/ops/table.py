"""The operators that a model calls, gathered from their families."""

import inspect

from torch_bridge.ops.families.cache import CacheOperators
from torch_bridge.ops.families.delta import DeltaOperators
from torch_bridge.ops.families.experts import ExpertOperators
from torch_bridge.ops.families.int8 import Int8Operators
from torch_bridge.ops.families.latent import LatentOperators
from torch_bridge.ops.families.mixers import MixerOperators
from torch_bridge.ops.families.routing import RoutingOperators
from torch_bridge.ops.operator import Operator


class Operators(
    DeltaOperators,
    LatentOperators,
    CacheOperators,
    ExpertOperators,
    Int8Operators,
    MixerOperators,
    RoutingOperators,
):
    """One model's operators. `Operators(plain="rotary")` keeps one off the fused path."""


FUSABLE = {
    operator.name: operator
    for family in Operators.__mro__
    for operator in vars(inspect.getmodule(family)).values()
    if isinstance(operator, Operator)
}
"""Each operator with two paths, by name."""
