"""One layer: `h + sum(branch(norm(h)))`."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from jaxmodel.config import LayerConfig
from jaxmodel.config.branches import BranchConfig
from jaxmodel.config.weights import layer_specs
from jaxmodel.support.errors import InputError
from torch_bridge.cache import Cache, State
from torch_bridge.layers.base import Aux, Branch, Hidden, scaled
from torch_bridge.layers.call import Call
from torch_bridge.layers.kinds import MODULES
from torch_bridge.layers.norm import Norm
from torch_bridge.layers.source import WeightSource
from torch_bridge.layers.weights import WeightedModule
from torch_bridge.tensors import to_tensor


class Result(NamedTuple):
    """Hidden states, the cache (if one was given), and taps."""

    hidden: Hidden
    cache: Cache | None
    aux: Aux


class Layer(WeightedModule):
    """`h + sum(output_scale * branch(input_scale * norm(h)))`: (batch, seq, hidden) in and out.

    It holds the norms' weights, and its branches as attributes named by their kinds.

    Attributes:
        kind: The kinds of its branches, such as "mamba2" or "mamba1+moe".
    """

    def __init__(self, source: WeightSource, config: LayerConfig) -> None:
        model = source.config
        specs = layer_specs(model, config)
        super().__init__(source, {name: spec for name, spec in specs.items() if "." not in name})
        self.config, self.kind = config, config.name
        self._residual_dtype = torch.float32 if model.residual_fp32 else source.dtype
        norms = {name: Norm(self, name, model.norm) for name in config.norm_names}
        self._norm = norms["norm"]
        self._norms: dict[str, Norm] = {}
        for name, branch in zip(config.norm_names, config.branches, strict=True):
            self.add_module(branch.kind, _build(*source.for_branch(branch)))
            self._norms[branch.kind] = norms[name]

    @property
    def _branches(self) -> dict[str, Branch]:
        return cast("dict[str, Branch]", self._modules)

    @property
    def mixes_tokens(self) -> bool:
        """Whether, on a cache, one token's output can depend on another token."""
        return any(branch.mixes_tokens for branch in self.config.branches)

    def init_cache(self, batch_size: int, max_length: int) -> Cache:
        """An empty cache for this layer alone."""
        return Cache([self], batch_size, max_length, list(self.parameters()))

    def empty_states(self, batch_size: int, max_length: int) -> dict[str, State]:
        return {kind: b.empty_state(batch_size, max_length) for kind, b in self._branches.items()}

    def forward(self, x: Hidden, **options: Any) -> Hidden:
        """The hidden states of `run`."""
        return self.run(x, **options).hidden

    def run(self, x: Hidden, *, cache: Cache | None = None, **options: Any) -> Result:
        """`(hidden, cache, aux)`. The options are `mask`, `segment_ids`, `positions` and `taps`."""
        scale = self.params["norm_scale"]
        x = to_tensor(x).to(scale.device, self._residual_dtype)
        if x.ndim != 3 or x.shape[-1] != len(scale):
            raise InputError(f"x must be (batch, seq, {len(scale)}), not {tuple(x.shape)}")
        if cache is not None:
            cache.check_layers([self])
        states = cache.states[0] if cache else None
        call = Call(x.shape, x.device, cache=cache, **options)
        aux: Aux = {}
        residual, update = self.run_branches(call.compact(x), None, call, states, aux)
        return Result(call.restore(residual + update), cache, call.restore_aux(aux))

    def run_branches(
        self,
        residual: Hidden,
        update: Hidden | None,
        call: Call,
        states: dict[str, State] | None,
        aux: Aux,
    ) -> tuple[Hidden, Hidden]:
        """The layer, with its input and its output both given as `residual + update`.

        The sum is left to the next norm, since an NPU adds and normalises in one kernel.
        """
        normed, residual = self._norm.add_and_normalize(update, residual)
        outputs: list[Tensor] = []
        for kind, norm in self._norms.items():
            branch = self._branches[kind]
            x = normed if norm is self._norm else norm.add_and_normalize(None, residual)[0]
            x = scaled(x, branch.config.input_scale)
            state = states[kind] if states else None
            branch_aux: Aux = {}
            if state and call.restarts is not None:
                branch.reset_rows(state, call.restarts)
            outputs.append(scaled(branch(x, call, state, branch_aux), branch.config.output_scale))
            for name, value in branch_aux.items():
                aux[f"{kind}.{name}"] = value
            if call.taps:
                aux[kind] = outputs[-1]
        return sum(outputs[:-1], residual), outputs[-1]


def _build(source: WeightSource, config: BranchConfig) -> Branch:
    if config.kind not in MODULES:
        raise InputError(
            f"the bridge has no module for {config.kind!r} branches; "
            "add one to torch_bridge.layers.kinds.MODULES"
        )
    branch = MODULES[config.kind](source, config)
    # A mismatch goes unnoticed without a cache, and gives wrong tokens in generation.
    if bool(branch.empty_state(1, 1)) != config.mixes_tokens:
        raise TypeError(
            f"{type(config).__name__}.mixes_tokens is {config.mixes_tokens}, so "
            f"{type(branch).__name__}.empty_state must give {'a' if config.mixes_tokens else 'no'} "
            "state"
        )
    return branch
