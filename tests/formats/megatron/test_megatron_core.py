"""Checkpoints against megatron-core itself, running on CPU processes at real layouts."""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import torch_bridge
from jaxmodel.formats import open_model, write_model
from jaxmodel.support.scratch import scratch_folder
from tests.formats.megatron.models import FLAGS, MODELS, assert_same_weights
from tests.helpers import assert_close, random_stored

pytestmark = pytest.mark.slow

RELEASE = "megatron-core==0.12.1"

# The models again, in upstream's own terms.
_COMMON = {
    "num_layers": 4,
    "hidden_size": 12,
    "ffn_hidden_size": 20,
    "num_attention_heads": 8,
    "kv_channels": 6,
    "num_query_groups": 4,
}
_MODERN = _COMMON | {
    "normalization": "RMSNorm",
    "add_bias_linear": False,
    "gated_linear_unit": True,
}
_EXPERTS = {
    "qk_layernorm": True,
    "add_qkv_bias": True,
    "num_moe_experts": 8,
    "moe_ffn_hidden_size": 4,
    "moe_shared_expert_intermediate_size": 28,
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_router_topk_scaling_factor": 1.5,
}
_MAMBA = {"mamba_head_dim": 3, "mamba_num_groups": 4, "mamba_state_dim": 5}
_LATENT = _MODERN | {
    "num_layers": 2,
    "num_query_groups": 8,
    "multi_latent_attention": True,
    "qk_layernorm": True,
    "mtp_loss_scaling_factor": 0.1,
    "kv_lora_rank": 10,
    "qk_head_dim": 5,
    "qk_pos_emb_head_dim": 4,
    "v_head_dim": 3,
}
_DEEPSEEK = {
    "q_lora_rank": 14,
    "rotary_scaling_factor": 4,
    "max_position_embeddings": 16,
    "mscale": 0.7,
    "mscale_all_dim": 0.7,
    "mtp_num_layers": 2,
    "num_moe_experts": 4,
    "moe_ffn_hidden_size": 4,
    "moe_layer_freq": [0, 1],
}
_LITE = {"q_lora_rank": None, "rope_type": "rope", "rotary_scaling_factor": 1, "mtp_num_layers": 1}
_ROPE = {"position_embedding_type": "rope"}
_TIED = {"share_embeddings_and_output_weights": True}
THEIRS = {
    "gpt2": (_COMMON, _TIED),
    "moe": (_MODERN | _EXPERTS, {"position_embedding_type": "rope", "rotary_percent": 0.67}),
    "hybrid": (_MODERN | _MAMBA, _TIED | {"hybrid_override_pattern": "M*-M"}),
    "latent": (_LATENT | _DEEPSEEK, _ROPE),
    "latent-lite": (_LATENT | _LITE, _ROPE | _TIED),
}
CASES = {
    "gpt2-virtual": ("gpt2", {"tp": 2, "pp": 2, "virtual_stages": 2}),
    "moe-sequential": ("moe", {"tp": 2, "pp": 2, "ep": 2}),
    "moe-grouped": ("moe", {"tp": 2, "ep": 2, "expert_form": "grouped"}),
    "hybrid": ("hybrid", {"tp": 2, "pp": 2}),
    "latent": ("latent", {"tp": 2, "pp": 2, "for_trainer": "megatron"}),
    "latent-lite": ("latent-lite", {"tp": 2}),
}
TOKENS = np.random.default_rng(0).integers(28, size=(3, 10))


@pytest.fixture(scope="module")
def megatron_core():
    """The package, in the user's cache folder: its dependencies would upset the environment."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "jaxmodel" / RELEASE.replace("==", "-")
    if not folder.exists():
        with scratch_folder(folder.parent) as scratch:
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
            subprocess.run([*pip, "--target", scratch / "new", RELEASE, "einops"], check=True)
            (scratch / "new").rename(folder)
    return folder


def _job(name, layout):
    config, model = THEIRS[name]
    axes = {"tp": "tensor", "pp": "pipeline", "ep": "expert", "virtual_stages": "virtual_pipeline"}
    sizes = {f"{axes[key]}_model_parallel_size": n for key, n in layout.items() if key in axes}
    grouped = dict.fromkeys(("moe_grouped_gemm", "moe_use_legacy_grouped_gemm"), True)
    return {
        "config": config | sizes | (grouped if "expert_form" in layout else {}),
        "model": model | {"vocab_size": 28, "max_sequence_length": 16},
        "ranks": math.prod(layout.get(axis, 1) for axis in ("tp", "pp", "ep")),
    }


@pytest.fixture(scope="module")
def ran(megatron_core, tmp_path_factory):
    root = tmp_path_factory.mktemp("core")
    for case, (name, layout) in CASES.items():
        ours = root / case / "ours"
        write_model(random_stored(MODELS[name]), ours, format="megatron", **layout)
        # Without Transformer Engine, upstream's norms are modules of their own.
        for path in ours.glob("release/*/*.pt"):
            torch.save(_unfused(torch.load(path, weights_only=False)), path)
        np.save(root / case / "tokens.npy", TOKENS)
        (root / case / "job.json").write_text(json.dumps(_job(name, layout)))
    script = Path(__file__).with_name("core_ranks.py")
    environment = os.environ | {"PYTHONPATH": str(megatron_core), "TORCHDYNAMO_DISABLE": "1"}
    command = [sys.executable, "-W", "ignore", script, *(root / case for case in CASES)]
    subprocess.run(command, env=environment, check=True, timeout=600)
    return root


def _unfused(saved):
    def key_of(key):
        key = key.replace("mixer.in_proj.layer_norm_", "norm.")
        key = key.replace("self_attention.linear_qkv.layer_norm_", "input_layernorm.")
        key = re.sub(r"linear_(q|kv)_up_proj\.layer_norm_", r"\1_layernorm.", key)
        return key.replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm.")

    models = [name for name in saved if name.startswith("model")]
    return saved | {name: {key_of(k): v for k, v in saved[name].items()} for name in models}


@pytest.mark.parametrize("case", CASES)
def test_upstream_computes_our_logits_from_our_shards(ran, case):
    twin = torch_bridge.Model.from_stored(random_stored(MODELS[CASES[case][0]]), device="cpu")
    with torch.no_grad():
        logits = twin(torch.from_numpy(TOKENS)).logits
    assert_close(logits, np.load(ran / case / "logits.npy")[-1], 1e-5)


@pytest.mark.parametrize("case", ["latent", "latent-lite"])
def test_upstream_computes_our_multi_token_prediction(ran, case):
    twin = torch_bridge.Model.from_stored(random_stored(MODELS[case]), device="cpu")
    *depths, _ = np.load(ran / case / "logits.npy")
    assert len(depths) == twin.config.mtp.depth
    with torch.no_grad():
        out = twin(torch.from_numpy(TOKENS))
        for depth, theirs in enumerate(depths, 1):
            out = twin.draft(out.aux["mtp_input"][:, :-1], TOKENS[:, depth:], depth=depth)
            assert_close(out.logits, theirs[:, :-depth], 1e-5)


@pytest.mark.parametrize("case", CASES)
def test_we_read_upstreams_rank_files(ran, case):
    name = CASES[case][0]
    stored = open_model(ran / case / "torch", megatron_flags=FLAGS[name], expert_placement="cut")
    assert_same_weights(stored, random_stored(MODELS[name]))


@pytest.mark.parametrize("case", CASES)
def test_we_read_upstreams_distributed_checkpoint(ran, case):
    stored = open_model(ran / case / "torch_dist")
    assert_same_weights(stored, random_stored(MODELS[CASES[case][0]]))
