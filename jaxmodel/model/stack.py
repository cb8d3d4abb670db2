"""The stack of layers and its final norm."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxmodel.config import ModelConfig
from jaxmodel.config.mtp import MTP_INPUT
from jaxmodel.config.tuning import Tuning
from jaxmodel.config.weights import final_norm_specs, layer_specs, stack_specs
from jaxmodel.layers.auxiliary import Aux
from jaxmodel.layers.context import Context, LayerOutput
from jaxmodel.layers.hidden import HiddenModule
from jaxmodel.layers.named import share_weights
from jaxmodel.layers.norm import norm
from jaxmodel.layers.parameters import Initializer, abstract
from jaxmodel.layers.remat import recomputed
from jaxmodel.model.groups import LayerGroup, group_layers
from jaxmodel.model.layer import Layer
from jaxmodel.support.errors import InputError


class Stack(HiddenModule):
    """`final_norm(layer_n(... layer_1(h)))`, with `h` of shape (batch, seq, hidden).

    Attention is always causal. Where Megatron's stack takes a square attention mask, this one
    takes `mask` for padding and `segment_ids` for packed documents, both (batch, seq).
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
        prefix: str = "",
    ) -> None:
        """A `prefix` such as "mtp.0." makes it the stack of that multi-token prediction block."""
        super().__init__(config, rngs=rngs, mesh=mesh, dtype=dtype, tuning=tuning)
        self.config, self.prefix = config, prefix
        self._groups = group_layers(list(self._layer_kinds()))
        initializer = self.choose_initializer(rngs, initializer, lambda: stack_specs(config))
        self.blocks = nnx.List(
            nnx.List(
                self.new_layer(indices, initializer)
                for indices in map(group.indices, range(group.period))
            )
            for group in self._groups
        )
        self.add_arrays(final_norm_specs(config), initializer, [prefix])

    def _layer_kinds(self) -> Iterator[Hashable]:
        """Layers share arrays only if they are alike, and tuned alike."""
        config = self.config
        for index, layer in enumerate(config.mtp_stack if self.prefix else config.stack):
            weights = layer_specs(config, layer) if self.tuning else {}
            yield layer, *self.tuning.apply(weights, f"{self.prefix}layers.{index}.").values()

    def new_layer(self, indices: Sequence[int], initializer: Initializer) -> Layer:
        names = tuple(f"{self.prefix}layers.{index}" for index in indices)
        options: dict[str, Any] = {"mesh": self.mesh, "dtype": self.dtype, "tuning": self.tuning}
        return Layer(self.config, initializer=initializer, names=names, **options)

    @property
    def layers(self) -> Sequence[Layer]:
        """Single layers, to call and inspect. A write to one of their weights reaches the stack."""
        return _Layers(self)

    def cache_specs(self, max_length: int) -> list[list[Any]]:
        return [[layer.cache_specs(max_length) for layer in block] for block in self.blocks]

    def apply(self, x: Array, context: Context, states: list[list[Any]] | None) -> LayerOutput:
        x = x.astype(jnp.float32 if self.config.residual_fp32 else self.dtype)
        updates, aux = [], Aux()
        for number, (group, block) in enumerate(zip(self._groups, self.blocks, strict=True)):
            own = states and states[number]
            x, update, found = _apply_group(group, list(block), x, context, own)
            updates.append(update)
            aux |= found
        x = x.astype(self.dtype)
        if self.config.mtp and not self.config.mtp.after_norm:
            aux |= Aux(taps={MTP_INPUT: x})
        if self.config.output_norm:
            x = norm(self.arrays(), "final_norm", x, self.config.output_norm, context)
        if self.config.mtp and self.config.mtp.after_norm:
            aux |= Aux(taps={MTP_INPUT: x})
        return LayerOutput(x, updates, aux | Aux(taps={"final_norm": x} if context.taps else {}))

    def apply_recomputed(self, x: Array, context: Context, states: Any) -> LayerOutput:
        """`apply` recomputes one layer at a time."""
        return self.apply(x, context, states)

    def commit(
        self, states: list[list[Any]], update: list[list[Any]], context: Context
    ) -> list[list[Any]]:
        return [
            [layer.commit(old, new, context) for layer, old, new in zip(*block, strict=True)]
            for block in zip(self.blocks, states, update, strict=True)
        ]


def _apply_group(
    group: LayerGroup, block: list[Layer], x: Array, context: Context, states: Any
) -> LayerOutput:
    def apply_layer(layer: Layer, x: Array, index: Array, state: Any) -> LayerOutput:
        own = context.fold(index)
        if state and group.repeats > 1:
            own = dataclasses.replace(own, repeat=jax.lax.div(index - group.start, group.period))
        return layer.apply(x, own, state)

    apply_one = recomputed(apply_layer, context.remat, in_scan=group.repeats > 1)

    def period(x: Array, repeat: tuple[list[Layer], Any, Any]) -> tuple[Array, tuple[list, list]]:
        layers, first, states = repeat
        updates, found = [], []
        for offset, layer in enumerate(layers):
            x, update, aux = apply_one(layer, x, first + offset, states and states[offset])
            updates.append(update)
            found.append(aux | Aux(taps={"": x} if context.taps else {}))
        return x, (updates, found)

    if group.repeats == 1:
        x, (updates, found) = period(x, (block, group.start, states))
    else:
        x, (updates, found) = _scan_repeats(period, x, group, block, states)
    aux = Aux()
    for offset, stacked in enumerate(found):
        each = _unstack(stacked, group.repeats) if group.repeats > 1 else [stacked]
        for index, one in zip(group.indices(offset), each, strict=True):
            aux |= one.under(f"layers.{index}")
    return LayerOutput(x, updates, aux)


def _scan_repeats(
    period: Callable, x: Array, group: LayerGroup, block: list[Layer], states: Any
) -> tuple[Array, Any]:
    """`lax.scan` over the repeats, which passes the states that are `unsliced` to each whole."""
    specs = states and [layer.cache_specs(1) for layer in block]

    def body(x: Array, repeat: tuple[list[Layer], Array, Any]) -> tuple[Array, Any]:
        layers, first, sliced = repeat
        own = jax.tree.map(lambda spec, a, b: a if spec.unsliced else b, specs, states, sliced)
        return period(x, (layers, first, own))

    scanned = jax.tree.map(lambda spec, x: None if spec.unsliced else x, specs, states)
    return jax.lax.scan(body, x, (block, jnp.array(group.indices(0)), scanned))


def _unstack(aux: Aux, repeats: int) -> list[Aux]:
    leaves, tree = jax.tree.flatten(aux)
    columns = [jnp.unstack(leaf) for leaf in leaves]
    return [jax.tree.unflatten(tree, [column[i] for column in columns]) for i in range(repeats)]


class _Layers(Sequence[Layer]):
    def __init__(self, stack: Stack) -> None:
        self._stack = stack

    def __len__(self) -> int:
        return self._stack._groups[-1].stop

    def __getitem__(self, index: Any) -> Any:
        stack, index = self._stack, range(len(self))[index]
        if isinstance(index, range):
            return [self[i] for i in index]
        layer = stack.new_layer([index], abstract)
        share_weights(layer, stack)
        return layer

    def __setitem__(self, index: Any, layer: Any) -> None:
        raise InputError(
            "a layer cannot be replaced; copy the weights of another into it with "
            f"nnx.update(model.layers[{index}], nnx.state(other))"
        )
