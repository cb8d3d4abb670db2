"""The config of multi-latent attention."""

from jaxmodel.config.base import Config
from jaxmodel.config.fields import AUTO, AutoSize, Positive, Size
from jaxmodel.config.norm import NormConfig
from jaxmodel.support.errors import require


class LatentConfig(Config):
    """Multi-latent attention (arXiv 2405.04434): keys and values come from one narrow vector.

    Attributes:
        kv_rank: The width of that latent. With `rope_dim`, it is all that a cache holds of a token.
        q_rank: If set, the queries come from a latent too.
        rope_dim: How many of the last channels of a query or key head rotate. All key heads share
            them, and take their other `head_dim - rope_dim` channels from the latent.
        value_dim: The width of a value head; `head_dim - rope_dim` by default.
        norm: The norm on each latent.
        kv_scale: A factor on the latent, after its norm. `q_scale` is that of the queries' latent.
    """

    kv_rank: Size = 512
    q_rank: Size | None = None
    rope_dim: Size = 64
    value_dim: AutoSize = AUTO
    norm: NormConfig | None = NormConfig(eps=1e-6)
    kv_scale: Positive = 1.0
    q_scale: Positive = 1.0

    def _validate(self) -> None:
        require(self.q_rank or self.q_scale == 1, "q_scale needs q_rank")
