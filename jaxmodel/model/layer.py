"""One layer: `h + sum(branch(norm(h)))`."""

import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxmodel.config import ModelConfig
from jaxmodel.config.tuning import Tuning
from jaxmodel.config.weights import layer_specs
from jaxmodel.layers.auxiliary import Aux
from jaxmodel.layers.branch import Branch
from jaxmodel.layers.context import Context, LayerOutput, State, StateSpec
from jaxmodel.layers.hidden import HiddenModule
from jaxmodel.layers.norm import norm
from jaxmodel.layers.parameters import Initializer
from jaxmodel.model.kinds import MODULES
from jaxmodel.sharding import constrain
from jaxmodel.sharding.axes import RESIDUAL


class Layer(HiddenModule):
    """`h + sum(dropout(output_scale * branch(input_scale * norm(h))))`.

    `h` is (batch, seq, hidden). The layer holds the norms, and has its branches as attributes named
    by their kinds.

    Attributes:
        kind: The kinds of its branches, such as "mamba2" or "mamba1+moe".
    """

    def __init__(
        self,
        config: ModelConfig,
        *,
        rngs: nnx.Rngs | None = None,
        mesh: Mesh | None = None,
        dtype: DTypeLike = "float32",
        initializer: Initializer | None = None,
        tuning: Tuning | None = None,
        names: tuple[str, ...] = ("layers.0",),
    ) -> None:
        """`names` are keys of `config.named_layers()`. Equal layers stack their weights."""
        super().__init__(config, rngs=rngs, mesh=mesh, dtype=dtype, tuning=tuning)
        self.config = config.named_layers()[names[0]]
        self.kind, self.prefix = self.config.name, f"{names[0]}."
        self._norm, self._dropout = config.norm, config.dropout
        self._residual = jnp.dtype("float32") if config.residual_fp32 else self.dtype
        weights = layer_specs(config, self.config)
        initializer = self.choose_initializer(rngs, initializer, lambda: weights)
        norms = {name: weight for name, weight in weights.items() if "." not in name}
        self.add_arrays(norms, initializer, [f"{layer}." for layer in names])
        for branch in self.config.branches:
            module = MODULES[branch.kind](
                config,
                mesh=self.mesh,
                dtype=dtype,
                initializer=initializer,
                tuning=tuning,
                branch=branch,
                prefixes=tuple(f"{layer}.{branch.kind}." for layer in names),
            )
            setattr(self, branch.kind, module)

    def _branches(self) -> dict[str, Branch]:
        return {branch.kind: getattr(self, branch.kind) for branch in self.config.branches}

    def cache_specs(self, max_length: int) -> dict[str, dict[str, StateSpec]]:
        return {kind: branch.cache_specs(max_length) for kind, branch in self._branches().items()}

    def apply(self, x: Array, context: Context, states: dict[str, State] | None) -> LayerOutput:
        hidden = x = constrain(x.astype(self._residual), context.mesh, RESIDUAL)
        normed = {
            name: norm(self.arrays(), name, x.astype(self.dtype), self._norm, context)
            for name in dict.fromkeys(self.config.norm_names)
        }
        updates: dict[str, State] = {}
        aux = Aux()
        for number, (kind, branch) in enumerate(self._branches().items()):
            own = context.fold(number)
            state = states[kind] if states and states[kind] else None
            x = normed[self.config.norm_names[number]]
            y, updates[kind], found = branch.apply(x, own.fold(0), state)
            aux |= found.under(kind) | Aux(taps={kind: y} if context.taps else {})
            hidden = hidden + own.fold(1).dropout(y, self._dropout)
        return LayerOutput(hidden, updates, aux)

    def commit(
        self, states: dict[str, State], update: dict[str, State], context: Context
    ) -> dict[str, State]:
        return {
            kind: states[kind] and branch.commit(states[kind], update[kind], context)
            for kind, branch in self._branches().items()
        }
