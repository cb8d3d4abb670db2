"""A stack of layers with its final norm: the model's own, or a multi-token prediction block's."""

from collections.abc import Sequence
from typing import cast

from torch import nn

from jaxmodel.config import LayerConfig
from jaxmodel.config.mtp import MTP_INPUT
from jaxmodel.config.specs import Specs
from jaxmodel.config.weights import final_norm_specs, mtp_input_specs
from torch_bridge.cache import Cache
from torch_bridge.layers.base import Aux, Hidden
from torch_bridge.layers.call import Call
from torch_bridge.layers.layer import Layer
from torch_bridge.layers.linear import Linear
from torch_bridge.layers.norm import Norm
from torch_bridge.layers.source import WeightSource
from torch_bridge.layers.weights import WeightedModule


class Stack(WeightedModule):
    """Holds `layers`, the final norm, and the weights of `specs` for a subclass."""

    def __init__(self, source: WeightSource, layers: Sequence[LayerConfig], specs: Specs) -> None:
        super().__init__(source, specs | final_norm_specs(source.config))
        config = self.config = source.config
        self.layers = nn.ModuleList(
            Layer(source.child(f"layers.{index}"), layer) for index, layer in enumerate(layers)
        )
        self.final_norm = config.output_norm and Norm(self, "final_norm", config.output_norm)

    @property
    def layer_list(self) -> list[Layer]:
        return cast("list[Layer]", list(self.layers))

    def run_layers(
        self, residual: Hidden, call: Call, cache: Cache | None, aux: Aux, *, last: bool = False
    ) -> Hidden:
        """The final hidden states, real tokens first; with `last`, only that of the last one."""
        if call.taps:
            aux["embedding"] = residual
        if self.config.residual_fp32:
            residual = residual.float()
        update, layers, last_mixing = None, self.layer_list, None
        if last and call.seq > 1:  # The layers after `last_mixing` need only the last token.
            mixing = (i for i, layer in enumerate(layers) if layer.mixes_tokens)
            last_mixing = max(mixing, default=0)
        for index, layer in enumerate(layers):
            layer_aux: Aux = {}
            states = cache.states[index] if cache else None
            residual, update = layer.run_branches(residual, update, call, states, layer_aux)
            if layer_aux:
                aux |= {f"layers.{index}.{name}": value for name, value in layer_aux.items()}
            if call.taps:
                aux[f"layers.{index}"] = residual + update
            if index == last_mixing:
                residual, update = call.last(residual), call.last(update)
        assert update is not None  # There is at least one layer.
        if self.final_norm:
            hidden, total = self.final_norm.add_and_normalize(update, residual)
        else:
            hidden = total = (residual + update).to(self.dtype)
        if call.taps and self.final_norm:
            aux["final_norm"] = hidden
        if self.config.mtp:
            aux[MTP_INPUT] = hidden if self.config.mtp.after_norm else total.to(self.dtype)
        return hidden


class MTPBlock(Stack):
    """One block of multi-token prediction; see `Model.draft`."""

    def __init__(self, source: WeightSource) -> None:
        config = source.config
        super().__init__(source, config.mtp_stack, mtp_input_specs(config))
        self._norms = [Norm(self, f"{name}_norm", config.norm) for name in ("embedding", "hidden")]
        self.embedding_linear = Linear(self, "embedding_proj")
        self.hidden_linear = Linear(self, "hidden_proj")

    def join(self, embedded: Hidden, hidden: Hidden) -> Hidden:
        """The input of its layers."""
        first, second = self._norms
        return self.embedding_linear(first(embedded)) + self.hidden_linear(second(hidden))
