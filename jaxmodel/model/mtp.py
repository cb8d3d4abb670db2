"""One block of multi-token prediction."""

from typing import Any

from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxmodel.config import ModelConfig
from jaxmodel.config.tuning import Tuning
from jaxmodel.config.weights import mtp_input_specs
from jaxmodel.layers.context import Context
from jaxmodel.layers.linear import linear
from jaxmodel.layers.module import Module
from jaxmodel.layers.norm import norm
from jaxmodel.layers.parameters import Initializer
from jaxmodel.model.stack import Stack

Hidden = Float[Array, "batch seq hidden"]


class MTPBlock(Module):
    """`stack(norm(embedded) @ embedding_proj + norm(hidden) @ hidden_proj)`; see `Model.draft`."""

    def __init__(
        self,
        config: ModelConfig,
        *,
        index: int,
        mesh: Mesh | None,
        dtype: DTypeLike,
        initializer: Initializer,
        tuning: Tuning | None,
    ) -> None:
        super().__init__(config, rngs=None, mesh=mesh, dtype=dtype, tuning=tuning)
        self._norm, prefix = config.norm, f"mtp.{index}."
        self.stack = Stack(
            config, mesh=mesh, dtype=dtype, initializer=initializer, tuning=tuning, prefix=prefix
        )
        self.add_arrays(mtp_input_specs(config), initializer, [prefix])

    def cache_specs(self, max_length: int) -> Any:
        return self.stack.cache_specs(max_length)

    def join(self, embedded: Hidden, hidden: Hidden, context: Context) -> Hidden:
        """The input of its stack."""
        weights, context = self.arrays(), self.with_weight_specs(context)
        first, second = (
            linear(
                weights,
                f"{name}_proj",
                norm(weights, f"{name}_norm", x, self._norm, context),
                context,
            )
            for name, x in (("embedding", embedded), ("hidden", hidden.astype(self.dtype)))
        )
        return first + second
