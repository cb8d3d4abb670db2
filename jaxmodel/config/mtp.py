"""The config of multi-token prediction."""

from typing import Any

from jaxmodel.config.base import Config
from jaxmodel.config.fields import ForTraining, NonNegative, Size
from jaxmodel.config.patterns import parse_pattern
from jaxmodel.support.errors import require

MTP_INPUT = "mtp_input"
"""The key in a call's `aux` of the hidden states that the next depth reads."""

_MAX_DEPTH = 64


class MTPConfig(Config):
    """Multi-token prediction (arXiv 2412.19437): blocks after the stack that look further ahead.

    Depth j, from 1, predicts token t + j + 1 from token t + j and from the hidden state of the
    depth before it, through the model's own embedding and head. It never changes the logits.

    Attributes:
        pattern: The layers of one depth. Each is like the model's last layer of that kind. By
            default they are attention and the model's last MLP or experts, or its last mixer if it
            has no attention.
        shared: One block serves every depth.
        loss_weight: Of the mean, over the depths, of each depth's mean cross-entropy.
        detach: That loss trains only these blocks, and not the stack, embedding or head.
        after_norm: A depth reads the hidden state after the final norm before it, as in Megatron
            and transformers. By default MindSpeed reads it before that norm.
    """

    depth: Size = 1
    pattern: str = ""
    shared: bool = False
    loss_weight: ForTraining[NonNegative] = 0.1
    detach: ForTraining[bool] = False
    after_norm: ForTraining[bool] = True

    def _validate(self) -> None:
        if self.pattern:
            parse_pattern(self.pattern)
        require(self.depth <= _MAX_DEPTH, f"depth must be at most {_MAX_DEPTH}, not {self.depth}")

    @property
    def blocks(self) -> int:
        """How many blocks have weights."""
        return 1 if self.shared else self.depth

    def function_fields(self) -> dict[str, Any]:
        """Those that say which weights there are."""
        return {"depth": self.blocks, "pattern": parse_pattern(self.pattern)}
