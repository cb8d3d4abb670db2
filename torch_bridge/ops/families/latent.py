"""One token's attention to cached latents, which are too wide for the ordinary decoding kernel."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from torch_bridge.ops import attention
from torch_bridge.ops.families.attention import AttentionOperators
from torch_bridge.ops.limits import HALVES, Version, first_broken
from torch_bridge.ops.operator import Operator

_RANK, _ROPE_WIDTH, _PAGE = 512, 64, 128


class LatentOperators(AttentionOperators):
    def latent_attention(
        self,
        q: Float[Tensor, "batch 1 heads rank+rope"],
        latents: Float[Tensor, "batch slots 1 rank+rope"],
        *,
        rank: int,
        scale: float,
        length: int,
        visible: Bool[Tensor, "batch 1 length"] | None = None,
    ) -> Float[Tensor, "batch 1 heads rank"]:
        """`attention` whose keys are the latents, and whose values are their first channels."""

        def on_the_whole_cache(
            q: Tensor, filled: Tensor, rank: int, scale: float, visible: Tensor | None
        ) -> Tensor:
            y = self.attention(q, latents, latents, scale=scale, length=length, visible=visible)
            return y[..., :rank]

        args = q, latents[:, :length], rank, scale, visible
        return self._run(LATENT_ATTENTION, *args, instead=on_the_whole_cache)


def _plain(q: Tensor, latents: Tensor, rank: int, scale: float, visible: Tensor | None) -> Tensor:
    return attention.attention(q, latents, latents, scale, latents.shape[1], visible)[..., :rank]


def _fused(q: Tensor, latents: Tensor, rank: int, scale: float, visible: None) -> Tensor:
    """The kernel reads only pages, with the rotated channels apart, so the latents are copied."""
    batch, length = latents.shape[:2]
    latent_pages, rope_pages = (
        F.pad(part, (0, 0, 0, -length % _PAGE)).reshape(-1, _PAGE, part.shape[2]).contiguous()
        for part in latents[:, :, 0].tensor_split([rank], -1)
    )
    pages = torch.arange(len(latent_pages), dtype=torch.int32, device=q.device)
    return torch.ops.npu.npu_fused_infer_attention_score_v2(
        q[..., :rank].contiguous(),
        latent_pages,
        latent_pages,
        query_rope=q[..., rank:].contiguous(),
        key_rope=rope_pages,
        actual_seq_kvlen=[length] * batch,
        block_table=pages.view(batch, -1),
        block_size=_PAGE,
        num_query_heads=q.shape[2],
        num_key_value_heads=1,
        softmax_scale=scale,
        input_layout="BSND",
    )[0]


def _limits(
    version: Version, q: Tensor, latents: Tensor, rank: int, scale: float, visible: Tensor | None
) -> str | None:
    return first_broken(
        (version >= (2, 13), "torch_npu is older than 2.13"),
        (q.dtype in HALVES, "the kernel takes only bfloat16 and float16"),
        ((rank, q.shape[3] - rank) == (_RANK, _ROPE_WIDTH), "the latent is not 512 + 64 wide"),
        (q.shape[2] in (1, 2, 4, 8, 16, 32, 64, 128), "the heads are not a power of 2 up to 128"),
        (visible is None, "the kernel takes no mask"),
        (latents.shape[1] <= 262_144, "more than 262144 keys"),
        (len(q) <= 65_536, "the batch has more than 65536 rows"),
    )


LATENT_ATTENTION = Operator("latent_attention", _plain, _fused, _limits, unproven=True)
