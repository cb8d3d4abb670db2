"""Small models that between them have every kind of layer and call every fused operator."""

import numpy as np
import torch

from jaxmodel.config import (
    AttentionConfig,
    DeltaConfig,
    LatentConfig,
    LayerConfig,
    Mamba1Config,
    Mamba2Config,
    MLPConfig,
    ModelConfig,
    MoEConfig,
    NormConfig,
    RopeConfig,
    RouterConfig,
)
from jaxmodel.config.rope import YarnScaling
from torch_bridge.ops.backends import Ascend
from torch_bridge.switches import KERNELS

A2 = Ascend(soc=222, version=(2, 13, 0), kernels=frozenset(KERNELS.values()))

SIZES = {"hidden_size": 24, "vocab_size": 61}
MAMBA2 = Mamba2Config(head_dim=8, d_state=5, groups=2, chunk_size=4)
ATTENTION = AttentionConfig(heads=6, kv_heads=2, head_dim=16)
SWITCH = MoEConfig(
    experts=3,
    expert=MLPConfig(width=20, activation="gelu", bias=True),
    router=RouterConfig(top_k=1, score="sigmoid", bias=True),
)

CONFIGS = {
    "hybrid": ModelConfig(
        **SIZES,
        pattern="ME*-",
        mamba2=MAMBA2,
        attention=ATTENTION,
        mlp=MLPConfig(width=40, activation="gelu", gated=False),
        moe=MoEConfig(experts=5, expert=MLPConfig(width=12), shared=MLPConfig(width=20)),
    ),
    "blackmamba": ModelConfig(
        **SIZES,
        layers=(
            LayerConfig(branches=(Mamba1Config(d_state=5, inner_norm_eps=1e-3),)),
            LayerConfig(branches=(Mamba1Config(d_state=3), SWITCH)),
        ),
        final_norm=NormConfig(type="layer"),
        residual_fp32=True,
    ),
    "parallel": ModelConfig(
        **SIZES,
        layers=(
            LayerConfig(
                branches=(
                    MAMBA2.replace(d_ssm=32, norm_before_gate=True),
                    ATTENTION.replace(
                        qk_norm=NormConfig(eps=0.1),
                        scale=0.4,
                        rope=RopeConfig(
                            width=12,
                            interleaved=True,
                            scaling=YarnScaling(factor=8.0, original_length=4),
                        ),
                    ),
                ),
                shared_norm=True,
            ),
            LayerConfig(branches=(MLPConfig(width=40, activation="gelu_tanh"),)),
        ),
        norm=NormConfig(zero_centered=True, eps=0.05),
    ),
    "grouped_router": ModelConfig(
        **SIZES,
        pattern="*E",
        attention=ATTENTION.replace(rope=None),
        moe=MoEConfig(
            experts=6,
            expert=MLPConfig(width=12, activation="relu2", gated=False),
            router=RouterConfig(
                score="sigmoid", expert_bias=True, groups=3, top_groups=2, capacity_factor=1.0
            ),
        ),
        learned_positions=True,
        max_length=64,
    ),
}

MIXERS = ModelConfig(
    **SIZES,
    layers=tuple(
        LayerConfig(branches=(branch,))
        for branch in (
            MAMBA2.replace(d_inner=32, section_scales=(0.5, 2, 1, 1.5, 0.7), dt_limit=(0.01, 0.5)),
            Mamba1Config(d_state=5, inner_norm_eps=1e-3),
            DeltaConfig(heads=4, key_heads=2, key_dim=5, head_dim=3),
        )
    ),
)
"""Calls every Triton kernel."""


def _one_layer(branch):
    return ModelConfig(**SIZES, layers=(LayerConfig(branches=(branch,)),))


_LATENT = LatentConfig(kv_rank=512, rope_dim=64, value_dim=8)
_ROUTER = RouterConfig(top_k=4, score="sigmoid", expert_bias=True, groups=4, top_groups=2)
SPECIAL = {
    "delta_scan": (
        _one_layer(DeltaConfig(heads=2, key_heads=1, key_dim=128, head_dim=128)),
        "bfloat16",
    ),
    "latent_attention": (
        _one_layer(AttentionConfig(heads=2, head_dim=72, latent=_LATENT)),
        "float16",
    ),
    "sigmoid_top_k": (
        _one_layer(MoEConfig(experts=20, expert=MLPConfig(width=4), router=_ROUTER)),
        "float32",
    ),
}
"""A model and a type within the narrow limits of each of these operators' kernels."""

HYBRID_FUSED = {
    *("rms_norm", "add_rms_norm", "rotary", "swiglu", "gelu"),
    *("prefill_attention", "decode_attention", "write_cache"),
    *("gating", "permute", "unpermute", "grouped_matmul"),
}
"""What the hybrid fuses in float16, with padding and without Triton."""

TOKENS = np.random.default_rng(0).integers(0, SIZES["vocab_size"], (3, 14))
SLOTS = np.arange(TOKENS.shape[1])
LAYOUTS = {
    "whole": {},
    "padded": {"mask": np.stack([SLOTS >= 0, SLOTS >= 4, (SLOTS < 3) | (SLOTS > 5)])},
    "packed": {"segment_ids": np.stack([SLOTS // 4, SLOTS // 12, SLOTS // 20])},
}


@torch.no_grad()
def logits(model, layout):
    """The real tokens' logits from one pass, then from two pieces and three steps with a cache."""

    def run(span, cache=None):
        options = {name: value[:, span] for name, value in layout.items()}
        scores = model(TOKENS[:, span], cache=cache, **options).logits.cpu().numpy()
        return scores[options.get("mask", TOKENS[:, span] >= 0)]

    cache = model.init_cache(len(TOKENS), 17)
    spans = (np.s_[:6], np.s_[6:11], np.s_[11:12], np.s_[12:13], np.s_[13:])
    return np.concatenate([run(np.s_[:]), *(run(span, cache) for span in spans)])


def fused_operators(model):
    return {path.operator for path in model.ops.paths() if path.fused}
