"""The config of the optimiser and its schedule."""

from typing import Annotated, Literal

from jaxmodel.config.base import Config
from jaxmodel.config.fields import NonNegative, Positive, Range, Rate
from jaxmodel.support.errors import require


class OptimizerConfig(Config):
    """AdamW or Muon, with a linear warm-up, a decay and clipping by the global norm.

    Attributes:
        name: "muon" takes the matrices, and leaves all other weights to AdamW.
        decay: "wsd" holds the rate, and lowers it only over the last `final_decay_steps`.
        decay_steps: The step at which the rate reaches `min_lr`; the last step by default.
        final_decay: The shape of the last part of "wsd".
        final_decay_steps: The length of that part; a tenth of `decay_steps` by default.
        clip_norm: 0 switches clipping off.
        muon_steps: Newton-Schulz iterations.
        muon_polynomials: Their coefficients: one set for all, or Megatron's five in turn.
        muon_rms: The root mean square of a matrix's update. At 0.2 it is like AdamW's, so the two
            share a rate. Unset, an update is scaled by sqrt(max(1, outputs / inputs)).
    """

    name: Literal["adamw", "muon"] = "adamw"
    lr: NonNegative = 3e-4
    min_lr: NonNegative = 0.0
    warmup_steps: NonNegative = 0
    warmup_init_lr: NonNegative = 0.0
    decay: Literal["cosine", "linear", "constant", "inverse_sqrt", "wsd"] = "cosine"
    decay_steps: Positive | None = None
    final_decay: Literal["linear", "cosine", "exponential", "minus_sqrt"] = "linear"
    final_decay_steps: Positive | None = None
    beta1: Rate = 0.9
    beta2: Rate = 0.95
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.1
    clip_norm: NonNegative = 1.0
    muon_momentum: Rate = 0.95
    muon_nesterov: bool = True
    muon_steps: Annotated[int, Range(1, 100, "from 1 to 100")] = 5
    muon_polynomials: Literal["simple", "quintic"] = "simple"
    muon_rms: Positive | None = 0.2

    def _validate(self) -> None:
        require(self.min_lr <= self.lr, f"min_lr ({self.min_lr}) must be at most lr ({self.lr})")
