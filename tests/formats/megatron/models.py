"""Small models that Megatron's flags can express, and helpers for their checkpoints."""

import numpy as np
import torch

from jaxmodel.config.weights import weight_specs
from jaxmodel.formats.megatron import model_config

_COMMON = """--hidden-size 12 --ffn-hidden-size 20 --num-attention-heads 8 --kv-channels 6
    --group-query-attention --num-query-groups 4 --padded-vocab-size 28 --hidden-dropout 0
    --attention-dropout 0 --max-position-embeddings 16 """
_MODERN = "--normalization RMSNorm --disable-bias-linear --swiglu "

_LATENT = f"""{_COMMON} {_MODERN} --num-layers 2 --position-embedding-type rope --qk-layernorm
    --multi-latent-attention --kv-lora-rank 10 --qk-head-dim 5 --qk-pos-emb-head-dim 4
    --v-head-dim 3 """

FLAGS = {
    "gpt2": _COMMON + "--num-layers 4 --no-bias-gelu-fusion",
    "moe": _COMMON
    + _MODERN
    + """--num-layers 4 --position-embedding-type rope --rotary-percent 0.67 --qk-layernorm
    --add-qkv-bias --untie-embeddings-and-output-weights --num-experts 8 --moe-ffn-hidden-size 4
    --moe-shared-expert-intermediate-size 28 --moe-router-score-function sigmoid
    --moe-router-enable-expert-bias --moe-router-topk-scaling-factor 1.5""",
    "hybrid": _COMMON
    + _MODERN
    + """--spec megatron.core.models.mamba.mamba_layer_specs mamba_stack_spec --num-layers 4
    --hybrid-override-pattern M*-M --mamba-head-dim 3 --mamba-num-groups 4 --mamba-state-dim 5
    --position-embedding-type none""",
    "latent": _LATENT
    + """--q-lora-rank 14 --rotary-scaling-factor 4 --mscale 0.7 --mscale-all-dim 0.7
    --original-max-position-embeddings 16 --mtp-num-layers 2 --num-experts 4 --moe-ffn-hidden-size 4
    --moe-layer-freq [0,1] --untie-embeddings-and-output-weights""",
    "latent-lite": _LATENT + "--rope-type rope --mtp-num-layers 1",
    "delta": _COMMON
    + _MODERN
    + """--num-layers 2 --position-embedding-type rope --attention-output-gate --add-qkv-bias
    --experimental-attention-variant gated_delta_net --linear-attention-freq 2 --qk-layernorm
    --linear-num-key-heads 2 --linear-num-value-heads 6 --linear-key-head-dim 5
    --linear-value-head-dim 3 --linear-conv-kernel-dim 3 --mtp-num-layers 1""",
    "nemotron": _COMMON
    + _MODERN
    + """--hybrid-layer-pattern M*G*/*E/*E --mamba-head-dim 3 --mamba-num-groups 4
    --mamba-state-dim 5 --position-embedding-type none --num-experts 4 --moe-ffn-hidden-size 4
    --moe-latent-size 7 --n-shared-experts 2 --linear-num-key-heads 2 --linear-num-value-heads 2
    --linear-key-head-dim 5 --linear-value-head-dim 3 --window-size 3,0""",
}
MODELS = {name: model_config(flags.split()) for name, flags in FLAGS.items()}


def assert_same_weights(got, want):
    assert weight_specs(got.config).keys() == weight_specs(want.config).keys()
    for name in weight_specs(want.config):
        np.testing.assert_array_equal(got.read(name), want.read(name), name, strict=True)


def edit(folder, change, ranks="*"):
    for path in folder.glob(f"release/mp_rank_{ranks}/*.pt"):
        saved = torch.load(path, weights_only=False)
        change(saved)
        torch.save(saved, path)


def drop_arguments(folder):
    edit(folder, lambda saved: saved.pop("args"))
