"""Small models that between them use every option that concerns inference."""

import numpy as np

from jaxmodel.config import ModelConfig
from tests.helpers import random_stored
from torch_bridge import Model

VOCAB = 37
MAMBA2 = {"head_dim": 4, "d_state": 5, "groups": 2, "chunk_size": 4}
MOE = {"experts": 6, "expert": {"width": 10}}

CONFIGS = {
    "hybrid": ModelConfig(
        pattern="ME*-",
        hidden_size=24,
        vocab_size=VOCAB,
        mamba2=MAMBA2,
        attention={"heads": 6, "kv_heads": 2},
        moe=MOE | {"shared": {"width": 14}, "shared_gate": True},
        tied_head=True,
    ),
    "odd": ModelConfig(
        pattern="*M-E*",
        hidden_size=24,
        vocab_size=VOCAB,
        mamba2=MAMBA2
        | {"d_ssm": 32, "d_per_channel": True, "norm": False, "in_bias": True, "out_bias": True}
        | {"d_conv": 3, "dt_limit": (0.02, 0.6), "section_scales": (0.5, 2, 1.5, 0.7, 1.2)},
        attention={"heads": 3, "kv_heads": 1, "qkv_bias": True, "out_bias": True, "key_scale": 0.6}
        | {"qk_norm": {}, "rope": {"width": 4, "interleaved": True}, "scale": 0.3},
        mlp={"activation": "relu2", "gated": False, "bias": True, "output_scale": 0.4},
        moe=MOE
        | {"expert": {"width": 10, "activation": "gelu_tanh", "bias": True, "gate_scale": 1.3}}
        | {"router": {"score": "sigmoid", "expert_bias": True, "groups": 3, "top_groups": 2}},
        norm={"type": "layer", "zero_centered": True},
        learned_positions=True,
        max_length=64,
        head_bias=True,
        embedding_scale=1.7,
        logit_scale=0.6,
        residual_fp32=True,
    ),
    "parallel": ModelConfig(
        layers=[
            {
                "branches": [
                    {"kind": "mamba1", "d_state": 3, "inner_norm_eps": 1e-6, "chunk_size": 4},
                    {"kind": "moe", "router": {"top_k": 1, "score": "sigmoid", "bias": True}} | MOE,
                ]
            },
            {
                "branches": [
                    {"kind": "mamba2", "norm_before_gate": True, "input_scale": 0.8} | MAMBA2,
                    {"kind": "attention", "heads": 2, "rope": None},
                ],
                "shared_norm": True,
            },
        ],
        hidden_size=24,
        vocab_size=VOCAB,
        final_norm=False,
    ),
}


def build(config, **options):
    config = CONFIGS[config] if isinstance(config, str) else config
    return Model.from_stored(random_stored(config), device="cpu", **options)


def random_tokens(*shape, seed=0):
    return np.random.default_rng(seed).integers(VOCAB, size=shape)


def held_bytes(model):
    storages = [x.untyped_storage() for x in model.state_dict().values()]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
