"""The base of every kind of branch."""

import abc
from typing import Generic

from jaxtyping import Bool, Float
from torch import Tensor

from jaxmodel.config.weights import branch_specs
from torch_bridge.cache import State
from torch_bridge.layers.call import Call
from torch_bridge.layers.source import SomeBranch, WeightSource
from torch_bridge.layers.weights import WeightedModule

Hidden = Float[Tensor, "batch seq hidden"]
Aux = dict[str, Tensor]


class Branch(WeightedModule, abc.ABC, Generic[SomeBranch]):
    """One branch of a layer, without its norm, its constant scales and the residual.

    A kind writes `forward` and, if it mixes tokens, `empty_state`. Its parameters are those that
    its config declares. It multiplies by matrices through `Linear(self, name)`, and finds the
    other weights in `params`. Over several ranks, `config` has the sizes of this rank's part.
    """

    def __init__(self, source: WeightSource, config: SomeBranch) -> None:
        super().__init__(source, branch_specs(source.config, config))
        self.config = config
        self.hidden_size = source.config.hidden_size

    @abc.abstractmethod
    def forward(self, x: Hidden, call: Call, state: State | None, aux: Aux) -> Hidden:
        """The branch's output.

        Args:
            call: The padding, documents and positions. Each row's real tokens come first.
            state: Its part of the cache, if the call has one. It is updated in place.
            aux: Takes further results, each a scalar or (batch, seq, ...). The model returns
                "dropped" as "layers.3.moe.dropped".
        """

    def empty_state(self, batch_size: int, max_length: int) -> State:
        """What the branch keeps of earlier tokens, in a new cache for `max_length` of them."""
        return {}

    def reset_rows(self, state: State, rows: Bool[Tensor, " batch"]) -> None:
        """Clear the state of rows that start a new document. It is called before `forward`."""
        for tensor in state.values():
            tensor.masked_fill_(rows.view(-1, *[1] * (tensor.ndim - 1)), 0)


def scaled(x: Tensor, factor: float) -> Tensor:
    """`x * factor`, with no kernel launch if the factor is 1."""
    return x if factor == 1 else x * factor
