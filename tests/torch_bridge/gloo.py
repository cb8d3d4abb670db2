"""Gloo ranks as threads of this process, and a model that has every way of being cut."""

import concurrent.futures
import datetime
import os
from unittest import mock

import torch.distributed as dist

from jaxmodel.config import ModelConfig
from tests.model.options import LATENT, LAYER_NORM, MIXER

MAMBA2 = {"d_inner": 24, "head_dim": 3, "d_state": 5, "chunk_size": 4}
MLP = {"width": 20, "bias": True}
BRANCHES = {
    "mamba2": [
        MAMBA2 | {"groups": 4} | MIXER,
        MAMBA2 | {"groups": 2, "d_inner": 36, "d_ssm": 24, "d_per_channel": True, "in_bias": True},
        MAMBA2 | {"norm_before_gate": True, "section_scales": (0.7, 1.4, 0.8, 1.2, 0.9)},
        MAMBA2 | {"groups": 4, "norm_group_size": 8},
        MAMBA2 | {"d_inner": 26, "d_ssm": 18, "groups": 3, "norm": False, "out_bias": True},
    ],
    "mamba1": [
        {"d_inner": 20, "d_state": 5, "dt_rank": 3, "inner_norm_eps": 1e-3} | MIXER,
        {"d_inner": 14, "d_state": 4},
    ],
    "delta": [
        {"heads": 8, "key_heads": keys, "head_dim": 3, "key_dim": 5, "conv_bias": True}
        for keys in (4, 2, 1)
    ],
    "attention": [
        {"heads": 8, "kv_heads": 4, "head_dim": 6, "qkv_bias": True, "out_bias": True},
        {"heads": 8, "kv_heads": 2, "head_dim": 6, "gate": True, "window": 4},
        {"heads": 4, "kv_heads": 1, "head_dim": 6, "qk_norm": LAYER_NORM},
        {"heads": 12, "kv_heads": 3, "head_dim": 4},
        {"heads": 4, "head_dim": 10, "latent": LATENT, "qkv_bias": True, "gate": True},
        {"heads": 4, "head_dim": 6, "latent": {"kv_rank": 30, "rope_dim": 2}},
    ],
    "mlp": [MLP, {"width": 10, "gated": False, "activation": "relu2"}],
    "moe": [
        {"experts": 8, "expert": MLP, "shared": MLP, "shared_gate": True},
        {"experts": 7, "expert": {"width": 9, "bias": True}, "shared": {"width": 9}},
        {"experts": 5, "expert": MLP, "shared": MLP},
        {"experts": 4, "expert": MLP, "shared": MLP, "latent": 6, "latent_bias": True},
        {"experts": 3, "expert": {"width": 9}, "shared": MLP},
        {"experts": 4, "expert": {"width": 9}, "router": {"capacity_factor": 0.8}},
    ],
}
MODELS = [
    {"tied_head": True, "head_bias": True, "mtp": {"pattern": "*-"}},
    {"head_bias": True, "learned_positions": True, "max_length": 32},
]


def model_of_kind(kind):
    """A layer for each of the kind's rows, over a vocabulary of 40."""
    layers = [{"branches": [row | {"kind": kind}]} for row in BRANCHES[kind]]
    options = MODELS[list(BRANCHES).index(kind) % len(MODELS)]
    return ModelConfig(hidden_size=16, vocab_size=40, layers=layers, **options)


def on_ranks(count, work):
    """The result of `work(group)` on each rank."""
    store = dist.HashStore()

    def run(rank):
        return work(dist.ProcessGroupGloo(store, rank, count, datetime.timedelta(seconds=60)))

    with (
        mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"),
        # These two would ask the default group, and a process has only one.
        mock.patch.object(dist, "get_rank", lambda group: group.rank()),
        mock.patch.object(dist, "get_world_size", lambda group: group.size()),
        concurrent.futures.ThreadPoolExecutor(count) as pool,
    ):
        return list(pool.map(run, range(count)))
