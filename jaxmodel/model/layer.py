"""One layer: `h + sum(branch(norm(h)))`."""

import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array

from jaxmodel.attention import Attention
from jaxmodel.config import ModelConfig
from jaxmodel.config.weights import layer_specs
from jaxmodel.layers.context import Context, Result, State
from jaxmodel.layers.mlp import MLP
from jaxmodel.layers.module import Branch, HiddenModule
from jaxmodel.layers.norm import norm
from jaxmodel.layers.weights import Slot, Source
from jaxmodel.moe import MoE
from jaxmodel.sharding import constrain
from jaxmodel.sharding.axes import RESIDUAL
from jaxmodel.ssm import Mamba1, Mamba2

_MODULES: dict[str, type[Branch]] = {
    "mamba2": Mamba2,
    "mamba1": Mamba1,
    "attention": Attention,
    "mlp": MLP,
    "moe": MoE,
}


class Layer(HiddenModule):
    """A layer's norms, and its branches as attributes named by their kinds.

    Attributes:
        kind: The kinds of its branches, such as "mamba2" or "mamba1+moe".
    """

    def _build(
        self,
        config: ModelConfig,
        source: Source,
        mesh: Mesh | None,
        dtype: jnp.dtype,
        indices: tuple[int, ...] = (0,),
    ) -> None:
        """With several `indices`, the weights of those equal layers are stacked."""
        super()._build(config, source, mesh, dtype)
        self.config = config.stack[indices[0]]
        self.kind = self.config.name
        self._norm, self._dropout = config.norm, config.dropout
        self._residual = jnp.dtype("float32") if config.residual_fp32 else dtype
        norms = {
            name: Slot.placed([f"layers.{i}.{name}" for i in indices], spec, mesh)
            for name, spec in layer_specs(config, self.config).items()
            if "." not in name
        }
        self._hold(norms, source)
        for branch in self.config.branches:
            prefixes = tuple(f"layers.{i}.{branch.kind}." for i in indices)
            module = _MODULES[branch.kind]._from_source(
                config, source, mesh, dtype, branch=branch, prefixes=prefixes
            )
            setattr(self, branch.kind, module)

    def _branches(self) -> dict[str, Branch]:
        return {branch.kind: getattr(self, branch.kind) for branch in self.config.branches}

    def _empty_states(self, batch_size: int, max_length: int) -> dict[str, State]:
        return {k: b._empty_states(batch_size, max_length) for k, b in self._branches().items()}

    def _apply(self, x: Array, context: Context, states: dict[str, State] | None) -> Result:
        hidden = x = constrain(x.astype(self._residual), context.mesh, RESIDUAL)
        normed = {
            name: norm(self._arrays(), name, x.astype(self.dtype), self._norm)
            for name in dict.fromkeys(self.config.norm_names)
        }
        updates: dict[str, State] = {}
        aux: dict[str, Array] = {}
        for number, (kind, branch) in enumerate(self._branches().items()):
            own = context.fold(number)
            state = states[kind] if states and states[kind] else None
            x = normed[self.config.norm_names[number]]
            y, updates[kind], found = branch._apply(x, own.fold(0), state)
            aux |= {f"{kind}.{name}": value for name, value in found.items()}
            if context.taps:
                aux[kind] = y
            hidden = hidden + own.fold(1).dropout(y, self._dropout)
        return Result(hidden, updates, aux)

    def _commit(
        self, states: dict[str, State], update: dict[str, State], context: Context
    ) -> dict[str, State]:
        return {
            kind: states[kind] and branch._commit(states[kind], update[kind], context)
            for kind, branch in self._branches().items()
        }
