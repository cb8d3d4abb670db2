"""The base of every kind of branch."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import ClassVar, Generic, TypeVar, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from jaxmodel.config import ModelConfig
from jaxmodel.config.branches import BranchConfig
from jaxmodel.config.tuning import Tuning
from jaxmodel.config.weights import branch_specs
from jaxmodel.layers.context import Context, LayerOutput, State, StateSpec
from jaxmodel.layers.hidden import HiddenModule
from jaxmodel.layers.linear import scaled
from jaxmodel.layers.parameters import Initializer
from jaxmodel.sharding import constrain, mesh_sizes
from jaxmodel.sharding.axes import RESIDUAL
from jaxmodel.support.errors import require

SomeBranch = TypeVar("SomeBranch", bound=BranchConfig)


class Branch(HiddenModule, Generic[SomeBranch]):
    """One branch of a layer, without its norm and residual: (batch, seq, hidden) in and out.

    A kind names its `config_type` and writes `forward`. One that mixes tokens also writes
    `state_specs`.

    Attributes:
        prefixes: What begins the stored names of each layer whose weights it stacks.
    """

    config_type: ClassVar[type[BranchConfig]]
    config: SomeBranch

    def __init__(
        self,
        config: ModelConfig,
        *,
        rngs: nnx.Rngs | None = None,
        mesh: Mesh | None = None,
        dtype: DTypeLike = "float32",
        initializer: Initializer | None = None,
        tuning: Tuning | None = None,
        branch: SomeBranch | None = None,
        prefixes: tuple[str, ...] = ("",),
    ) -> None:
        """Unless a `branch` is given, it is the first of its kind in the model config."""
        super().__init__(config, rngs=rngs, mesh=mesh, dtype=dtype, tuning=tuning)
        self.config = branch or cast(SomeBranch, config.branch(self.config_type))
        self.prefixes, self.prefix = prefixes, prefixes[0]
        sizes, weights = mesh_sizes(self.mesh), branch_specs(config, self.config)
        self.config.check_mesh(sizes)
        initializer = self.choose_initializer(rngs, initializer, lambda: weights)
        self.add_arrays(weights, initializer, prefixes, self.config.axis_rules(sizes))

    @abc.abstractmethod
    def forward(
        self, x: Float[Array, "batch seq hidden"], context: Context, state: State | None
    ) -> LayerOutput:
        """The output and, given a `state`, the update for `commit`. The weights are `arrays()`."""

    def state_specs(self, max_length: int) -> dict[str, StateSpec]:
        """What the branch keeps of earlier tokens, in a cache for `max_length` of them."""
        if self.config.mixes_tokens:
            raise NotImplementedError(
                f"{type(self).__name__} mixes tokens, so it needs state_specs"
            )
        return {}

    def reset_rows(self, state: State, rows: Bool[Array, " batch"]) -> State:
        """The state with some rows starting a new document."""
        return {name: jax.vmap(jnp.where, (0, None, 0))(rows, 0, x) for name, x in state.items()}

    def updated_buffers(self, sums: Mapping[str, Array]) -> dict[str, Array]:
        """Its untrained arrays after an optimiser step, given its `Aux.sums` over that step.

        Where repeated layers stack their arrays, the sums are stacked alike.
        """
        return {}

    def buffers_after(self, sums: Mapping[str, Array]) -> dict[str, Array]:
        first, *others = self.prefixes
        own = {k.removeprefix(first): x for k, x in sums.items() if k.startswith(first)}
        if others:
            for name in (prefix + k for prefix in others for k in own):
                require(name in sums, f"aux lacks {name}; give that of the whole model")
            own = {k: jnp.stack([sums[prefix + k] for prefix in self.prefixes]) for k in own}
        updated, specs = self.updated_buffers(own), dict(self.array_specs)
        return {first + name: x for name, x in updated.items() if not specs[name].weight.frozen}

    def cache_specs(self, max_length: int) -> dict[str, StateSpec]:
        specs = self.state_specs(max_length).items()
        return {name: dataclasses.replace(s, repeats=len(self.prefixes)) for name, s in specs}

    def apply(self, x: Array, context: Context, states: State | None) -> LayerOutput:
        if states and context.past and context.past.restarts is not None:
            states = self.reset_rows(states, context.past.restarts)
        x = constrain(scaled(x.astype(self.dtype), self.config.input_scale), context.mesh, RESIDUAL)
        context = self.with_weight_specs(context)
        with jax.named_scope(self.config.kind):
            y, update, aux = self.forward(x, context, states)
        y = scaled(constrain(y, context.mesh, RESIDUAL), self.config.output_scale)
        return LayerOutput(y, update, aux)
